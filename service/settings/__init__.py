"""The settings, filled from flags, then TAILRACE_* variables, then a TOML file, then defaults."""

from tailrace.service.settings.build import build_router_settings, build_settings
from tailrace.service.settings.schema import (
    MOST_API_WORKERS,
    ROUTER_TYPES,
    SECRETS,
    TYPES,
    HttpSettings,
    RouterSettings,
    ServerSettings,
    Settings,
)
from tailrace.service.settings.sources import from_environment, from_file, read_text
from tailrace.service.settings.values import Given, check_digest, fault_in_adapter_name

__all__ = [
    "MOST_API_WORKERS",
    "ROUTER_TYPES",
    "SECRETS",
    "TYPES",
    "Given",
    "HttpSettings",
    "RouterSettings",
    "ServerSettings",
    "Settings",
    "build_router_settings",
    "build_settings",
    "check_digest",
    "fault_in_adapter_name",
    "from_environment",
    "from_file",
    "read_text",
]
