"""The settings of a server, a router and an embedded engine, with their defaults."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from tailrace.engine.settings import EngineSettings

MOST_API_WORKERS = 64


@dataclass(frozen=True, kw_only=True)
class HttpSettings:
    """Settings that both a server and a router have."""

    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | list[str] | None = field(default=None, repr=False)
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    cluster_secret: str | None = field(default=None, repr=False)
    cors_origins: str | list[str] | None = None
    sse_keepalive: float = 15
    drain_timeout: float = 25
    send_timeout: float = 600
    max_connections: int = 8192
    response_store_mb: int = 256
    response_store_seconds: float = 86400
    log_format: Literal["text", "json"] = "text"
    log_level: Literal["info", "warning"] = "info"
    metrics_names: Literal["tailrace", "vllm"] = "tailrace"

    @property
    def api_keys(self) -> list[str]:
        return [self.api_key] if isinstance(self.api_key, str) else self.api_key or []

    @property
    def origins_allowed(self) -> list[str]:
        return [origin.rstrip("/").lower() for origin in listed(self.cors_origins)]


@dataclass(frozen=True, kw_only=True)
class RouterSettings(HttpSettings):
    """The settings of `tailrace route`."""

    prefill: str | list[str] | None = None
    decode: str | list[str] | None = None
    worker_timeout: float = 10

    def urls(self, role: str) -> list[str]:
        given = (url.rstrip("/").removesuffix("/v1") for url in listed(getattr(self, role)))
        return list(dict.fromkeys(url if "://" in url else f"http://{url}" for url in given))


@dataclass(frozen=True, kw_only=True)
class ServerSettings(HttpSettings):
    """Settings of `tailrace serve` that an embedded engine does not have."""

    task: Literal["auto", "generate"] = "auto"
    also: str | list[str] | None = None
    admin_key: str | None = field(default=None, repr=False)
    stall_timeout: float = 120
    engine_process: bool | None = None
    api_workers: int = 1
    role: Literal["prefill", "decode"] | None = None
    kv_transceiver: Literal["auto", "nixl", "http"] = "auto"
    kv_transfer_timeout: float = 30


@dataclass(frozen=True, kw_only=True)
class Settings(ServerSettings, EngineSettings):
    """All the settings of `tailrace serve`: the server's, the engine's and the model's."""

    model: str
    served_model_name: str | None = None
    revision: str | None = None
    chat_template: str | None = None
    trust_control_tokens: bool = False
    allowed_media_domains: str | list[str] | None = None
    generation_config: Literal["auto", "none"] = "auto"
    override_generation_config: dict[str, Any] | None = None
    max_queue: int = 4096
    update_timeout: float = 300
    origins: Mapping[str, str] = field(default_factory=dict)  # Where each given value came from.

    @property
    def name(self) -> str:
        return self.served_model_name or self.model

    @property
    def must_generate(self) -> bool:
        """Whether MODEL is taken for a generative model, whatever its files say."""
        return self.task == "generate" or bool(self.role) or self.ranks > 1

    @property
    def takes_adapters(self) -> bool:
        """An admin may load one later, unless there are ranks or workers to keep alike."""
        return bool(self.lora or (self.admin_key and self.ranks == 1 and not self.role))

    @property
    def media_hosts(self) -> list[str]:
        return [host.lower() for host in listed(self.allowed_media_domains)]

    @property
    def other_models(self) -> list["Settings"]:
        """The settings of each model of --also, without those that describe MODEL alone."""
        defaults = {f.name: f.default for f in fields(self) if f.name in _OF_MODEL_ALONE}
        origins = {name: origin for name, origin in self.origins.items() if name not in defaults}
        shared = replace(self, **defaults, origins=origins | {"model": "--also"})  # type: ignore[arg-type]
        return [
            replace(shared, model=model, served_model_name=name)
            for name, model in map(named, items_of(self.also))
        ]


TYPES: dict[str, Any] = {f.name: f.type for f in fields(Settings) if f.name != "origins"}
ROUTER_TYPES: dict[str, Any] = {f.name: f.type for f in fields(RouterSettings)}
SECRETS = ("api_key", "admin_key", "cluster_secret")

_OF_MODEL_ALONE = (
    *("also", "served_model_name", "revision", "chat_template", "package_digest", "role"),
    *("task", "override_generation_config", "lora", "admin_key"),
    *("max_model_len", "kv_cache_tokens", "speculate", "draft_model", "draft_tokens"),
    *("tensor_parallel", "expert_parallel"),
)


def listed(given: str | list[str] | None) -> list[str]:
    return " ".join([given] if isinstance(given, str) else given or []).replace(",", " ").split()


def items_of(given: str | list[str] | None) -> list[str]:
    """Only commas separate the items of one text, since a path may have spaces."""
    items = given.split(",") if isinstance(given, str) else given or []
    return [item.strip() for item in items if item.strip()]


def named(given: str) -> tuple[str, str]:
    """Splits NAME=MODEL. A model without a name is served under its own."""
    name, _, model = given.partition("=")
    return (given, given) if not model or os.path.exists(given) else (name or model, model)
