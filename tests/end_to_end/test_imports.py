"""What a plain start leaves out. Each of these modules would slow every start."""

import re

from tailrace.engine.loading.checkpoint import Checkpoint
from tests.support.servers import at_startup, serving

HEAVY = [
    "aiohttp",
    "gguf",
    "grpc",
    "latex2mathml",
    "markdown_it",
    "opentelemetry.exporter.otlp",
    "pydantic",
    "sympy",
    "tailrace.kernels.gpu.backend",
    "torch._dynamo",
    "torch.distributed.tensor",
    "transformers.modeling_utils",
    "transformers.models",
    "triton",
]
# `-X importtime` would miss what transformers imports through importlib.
NOTE_IMPORTS = """
import sys

class Noting:
    def find_spec(name, *_):
        caller = sys._getframe(2).f_code.co_name
        if caller == "_find_and_load_unlocked":  # Libraries also look for what they never import.
            print("importing module", name, file=sys.stderr)

sys.meta_path.insert(0, Noting)
"""


def test_a_plain_start_and_its_first_chat_import_nothing_heavy(tiny, tmp_path, monkeypatch):
    assets = str(tmp_path / "assets")
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", assets)
    Checkpoint(str(tiny()))  # An earlier start has remembered the config.
    env = at_startup(tmp_path, NOTE_IMPORTS) | {"HF_ASSETS_CACHE": assets}
    with serving(tiny(), "--device", "cpu", env=env) as server:
        chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
        server.http.post("/v1/chat/completions", json=chat).raise_for_status()
        imported = set(re.findall(r"importing module (\S+)", server.log.read_text()))
    assert {"torch", "transformers"} <= imported
    assert imported.intersection(HEAVY) == set()
