"""Validates one setting's value, and converts it from text."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from tailrace.engine.errors import StartupError
from tailrace.engine.settings import MOST_DRAFTS
from tailrace.kernels.cpu.sets import SET_NAMES
from tailrace.service.settings.schema import MOST_API_WORKERS, SECRETS, items_of, named

_TOKEN_COUNTS = ("max_model_len", "max_num_batched_tokens", "kv_cache_tokens")
_RANGES: dict[str, tuple[float, float]] = {
    "port": (0, 65535),
    "threads": (1, 1024),
    "max_model_len": (2, 2**24),
    "max_num_seqs": (1, 2**14),
    "max_num_batched_tokens": (1, 2**18),
    "kv_cache_tokens": (2, 2**30),
    "gpu_memory_utilization": (0.01, 1),
    "max_logprobs": (0, 4096),
    "draft_tokens": (1, MOST_DRAFTS),
    "tensor_parallel": (1, 1024),
    "expert_parallel": (1, 1024),
    "rank_timeout": (0.1, 86400),
    "kv_transfer_timeout": (1, 86400),
    "worker_timeout": (0.1, 86400),
    "api_workers": (1, MOST_API_WORKERS),
    "max_queue": (1, 2**30),
    "sse_keepalive": (0, 3600),
    "stall_timeout": (0.1, 86400),
    "update_timeout": (0.1, 86400),
    "drain_timeout": (0, 86400),
    "send_timeout": (0.1, 86400),
    "max_connections": (1, 2**20),
    "response_store_mb": (0, 2**20),
    "response_store_seconds": (1, 366 * 86400),
}
_CHOICES = {
    "device": "auto, cpu or cuda",
    "cpu_kernels": f"auto, {SET_NAMES}",
    "weights": "auto, int8, int4 or fp8",
    "package_activations": "auto, a16, a8 or split",
    "kv_cache_dtype": "auto, int8 or fp8",
    "engine_process": "true or false",
    "graphs": "auto or off",
    "images": "auto or off",
    "task": "auto or generate",
    "generation_config": "auto or none",
    "load_format": "auto or random",
    "speculate": "off, ngram, draft or mtp",
    "trace_detail": "request, step or kernel",
    "role": "prefill or decode",
    "kv_transceiver": "auto, nixl or http",
    "log_format": "text or json",
    "log_level": "info or warning",
    "metrics_names": "tailrace or vllm",
    "override_generation_config": "a JSON object",
}


@dataclass(frozen=True, slots=True)
class Given:
    """A setting's value before validation, and where it came from."""

    value: object
    origin: str  # Such as "--port" or "TAILRACE_PORT".
    as_written: str | None = None  # A path as it was written, before it was resolved.
    precedence: int = 0  # 0 for the config file, 1 for a variable, 2 for a flag.


def check_digest(given: Given) -> str:
    digest = str(given.value).strip().lower().removeprefix("sha256:")
    if not re.fullmatch("[0-9a-f]{64}", digest):
        raise StartupError(
            f"{given.origin} is {given.value!r}, but must be the 64 hexadecimal digits that "
            "`tailrace pack` printed"
        )
    return digest


def fault_in_adapter_name(name: str) -> str | None:
    """A metric lists adapters with commas between them."""
    if 0 < len(name) <= 256 and name.isprintable() and "," not in name:
        return None
    return f"an adapter's name is 1 to 256 printable characters and no comma, not {name[:300]!r}"


def check_adapters(given: Given) -> dict[str, str]:
    """Takes a table of names and paths, or NAME=PATH items."""
    value = given.value
    if isinstance(value, Mapping):
        pairs = [(n, os.fspath(p) if isinstance(p, os.PathLike) else p) for n, p in value.items()]
    elif isinstance(value, str | list | tuple) and all(isinstance(item, str) for item in value):
        pairs = [named(item) for item in items_of(value if isinstance(value, str) else list(value))]
    else:
        pairs = [(None, None)]
    adapters: dict[str, str] = {}
    for name, path in pairs:
        if not (isinstance(name, str) and isinstance(path, str) and path):
            raise StartupError(f"{given.origin} is {value!r}, but must give each as NAME=PATH")
        if (
            fault := f"{name!r} names two adapters"
            if name in adapters
            else fault_in_adapter_name(name)
        ):
            raise StartupError(f"{given.origin}: {fault}")
        adapters[name] = path
    return adapters


def _check_secret(given: Given, several: bool) -> str | list[str]:
    """With `several`, it may be a list or have one secret on each line. No error quotes one."""
    items = given.value if several and isinstance(given.value, list | tuple) else [given.value]
    if all(isinstance(item, str) and item.strip() for item in items):
        lines = (line.strip() for item in items for line in str(item).splitlines())
        secrets = [line for line in lines if line]
        if secrets and all(re.fullmatch("[!-~]+", each) for each in secrets):
            if len(secrets) == 1:
                return secrets[0]
            if several:
                return secrets
    raise StartupError(f"{given.origin} must be ASCII text without spaces, and not empty")


def check(name: str, given: Given, types: Mapping[str, Any]) -> Any:
    if name not in types:
        raise StartupError(f"{given.origin} is not a setting; these are: {', '.join(types)}")
    if name in SECRETS:
        return _check_secret(given, several=name == "api_key")
    if name == "lora" and given.value is not None:
        return check_adapters(given)
    if name == "package_digest" and given.value is not None:
        return check_digest(given)
    value = None if given.value == "auto" and types[name] == int | None else given.value
    if name in _TOKEN_COUNTS and (short := re.fullmatch(r"(\d+\.?\d*)([kKmM])", str(value))):
        value = round(float(short[1]) * {"k": 1e3, "K": 2**10, "m": 1e6, "M": 2**20}[short[2]])
    low, high = _RANGES.get(name, (0, 0))
    try:
        if name == "override_generation_config" and isinstance(value, str):
            value = msgspec.json.decode(value, type=dict)
        if name.startswith("ssl_") and isinstance(value, str):
            value = os.path.expanduser(value)
        value = msgspec.convert(value, types[name], strict=not isinstance(value, str))
        valid = low <= value <= high if high and value is not None else value != ""
    except msgspec.DecodeError:
        valid = False
    if not valid:
        expected = _CHOICES.get(name, "true or false" if types[name] is bool else "some text")
        if high:
            expected = f"a {'' if types[name] is float else 'whole '}number from {low} to {high}"
        raise StartupError(f"{given.origin} is {given.value!r}, but must be {expected}")
    return value
