"""Measures the machine's bandwidth and peak arithmetic, and derives a model's roofline."""

import json
import os
import subprocess
import tempfile
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Self

import huggingface_hub


@dataclass(frozen=True)
class Machine:
    """The machine's peak rates, all per second."""

    read_bytes: float
    float_multiply_adds: float
    int8_multiply_adds: float

    @classmethod
    def measure(cls, threads: str, only_avx2: bool = False) -> Self:
        isa = ["-mavx2", "-mfma"] if only_avx2 else ["-march=native"]
        flags = ["-std=c++20", "-O2", "-ffp-contract=fast", "-pthread", *isa]
        with tempfile.TemporaryDirectory() as folder:
            program, source = Path(folder, "machine"), Path(__file__).with_suffix(".cpp")
            compiler = os.environ.get("CXX", "c++")
            subprocess.run([compiler, *flags, source, "-o", program], check=True, timeout=300)
            return cls(
                *map(float, subprocess.check_output([program, threads], timeout=300).split())
            )

    def best(self, other: Self) -> Self:
        """The higher of each rate. On a shared host, two measurements can differ by half."""
        return type(self)(*map(max, astuple(self), astuple(other)))

    def __str__(self) -> str:
        return (
            f"reads {self.read_bytes / 1e9:.1f} GB/s; multiply-adds peak at "
            f"{self.float_multiply_adds / 1e9:.0f} G/s in float32 and "
            f"{self.int8_multiply_adds / 1e9:.0f} G/s in int8"
        )

    def limits(self, model: str, weight_bytes: int, int8: bool, prompt: int) -> dict[str, float]:
        """Tokens/s by workload, for a dense model of Llama's shape. Attention is in float32."""
        path = Path(model, "config.json")
        if not path.exists():
            path = Path(huggingface_hub.hf_hub_download(model, path.name))
        if (config := json.loads(path.read_bytes())).get("model_type") != "llama":
            return {}
        hidden, heads = config["hidden_size"], config["num_attention_heads"]
        head = config.get("head_dim") or hidden // heads
        kv_heads = config.get("num_key_value_heads") or heads
        columns = 2 * head * (heads + kv_heads) + 3 * config["intermediate_size"]
        peak = self.int8_multiply_adds if int8 else self.float_multiply_adds
        layer = hidden * columns / peak + prompt * heads * head / self.float_multiply_adds
        prefill = 1 / (config["num_hidden_layers"] * layer)
        return {"single": self.read_bytes / weight_bytes, "prefill": prefill}
