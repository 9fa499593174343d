"""Times a made-up DeepSeek-V4's decode step at two contexts, against the memory's bandwidth."""

import argparse
import json
import math
import random
import statistics
import tempfile
from pathlib import Path

from safetensors import safe_open

from loadtest import random_model
from loadtest.client import get
from loadtest.machine import Machine
from loadtest.servers import running, tailrace
from loadtest.workloads import random_prompt, stream

_REPLY = 128
_STRIDES = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}


def _weight_bytes(folder: Path, active: float) -> float:
    """What a step reads: all but the tables of tokens, and the `active` share of the experts."""
    total = 0.0
    with safe_open(folder / "model.safetensors", "np") as file:
        for name in file.keys():  # noqa: SIM118 (it is not iterable)
            tensor = file.get_slice(name)
            # Hyper-connections are kept in float32.
            size = math.prod(tensor.get_shape()) * (4 if "hc_" in name else 2)
            if "embed" not in name and "tid2eid" not in name:
                total += size * (active if ".experts." in name else 1)
    return total


def _step_bytes(folder: Path, context: int) -> float:
    """The weights and the 16-bit cache that one token must read."""
    config = json.loads((folder / "config.json").read_text())
    cached = 0
    for kind in config["layer_types"]:
        entries = context // _STRIDES[kind] if kind in _STRIDES else 0
        if kind == "compressed_sparse_attention":
            cached += entries * config["index_head_dim"]
            entries = min(entries, config["index_topk"])
        cached += (config["sliding_window"] + entries) * config["head_dim"]
    active: float = config["num_experts_per_tok"] / config["n_routed_experts"]
    return _weight_bytes(folder, active) + 2 * cached


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench-long-context", description=__doc__)
    parser.add_argument("--contexts", type=int, nargs="+", default=[1000, 32_000])
    parser.add_argument("--threads", default="2")
    parser.add_argument("--turns", type=int, default=5)
    given = parser.parse_args()
    print(machine := Machine.measure(given.threads), flush=True)
    flags = ["--threads", given.threads, "--max-num-seqs", "1"]
    flags += ["--max-model-len", str(max(given.contexts) + _REPLY)]
    with tempfile.TemporaryDirectory() as name:
        parameters = random_model.save("DeepSeek-V4-300M", folder := Path(name))
        with running(tailrace(name, *flags)) as server:
            kernels = get(server.port, "/v1/runtime")["kernels"]
            print(f"{parameters / 1e6:.0f}M parameters in bfloat16, on {kernels}", flush=True)
            for context in given.contexts:
                # The reply is centred on the context. Later turns find the prompt in the cache.
                prompt = random_prompt(random.Random(context), context - _REPLY // 2)
                turns = [stream(server.port, prompt, _REPLY) for _ in range(given.turns)]
                steps = [(turn.last_token - turn.first_token) / (_REPLY - 1) for turn in turns]
                step, read = statistics.median(steps), _step_bytes(folder, context)
                prefill = len(prompt) / (turns[0].first_token - turns[0].sent)
                print(
                    f"at {context:,} tokens: a decode step takes {step * 1e3:.2f} ms "
                    f"({min(steps) * 1e3:.2f} to {max(steps) * 1e3:.2f}) and reads "
                    f"{read / 1e6:.0f} MB, {read / step / machine.read_bytes:.0%} of the "
                    f"bandwidth; prefill ran at {prefill:,.0f} tokens/s",
                    flush=True,
                )


if __name__ == "__main__":
    main()
