"""Builds the settings from what was given, and refuses those that contradict each other."""

import re
from collections.abc import Mapping

from tailrace.engine.errors import StartupError
from tailrace.service.settings.schema import (
    ROUTER_TYPES,
    TYPES,
    HttpSettings,
    RouterSettings,
    Settings,
)
from tailrace.service.settings.values import Given, check

_WORKER_URL = r"https?://([\w.-]+|\[[\da-fA-F:.]+\])(:(?P<port>\d{1,5}))?(/[\w./~-]*)?"


def build_settings(given: Mapping[str, Given]) -> Settings:
    values = {name: check(name, setting, TYPES) for name, setting in given.items()}
    if not values.get("model"):
        raise StartupError("no model was given; name a folder, a GGUF file or a model on the hub")
    values.setdefault("served_model_name", given["model"].as_written)
    settings = Settings(**values, origins={name: value.origin for name, value in given.items()})
    if settings.speculate == "draft" and not settings.draft_model:
        raise StartupError(f"{given['speculate'].origin} is 'draft', which needs --draft-model")
    for name in ("draft_model", "draft_tokens"):
        if values.get(name) and "speculate" not in given:
            raise StartupError(f"{given[name].origin} does nothing without --speculate")
    if settings.draft_model and settings.speculate in ("ngram", "mtp"):
        drafter, model = given["speculate"], given["draft_model"]
        # A --speculate from a source of higher precedence overrides the draft model too.
        if drafter.precedence <= model.precedence:
            raise StartupError(f"{model.origin} does nothing unless {drafter.origin} is 'draft'")
    if 1 < min(settings.tensor_parallel, settings.expert_parallel) < settings.ranks:
        raise StartupError(
            f"{given['tensor_parallel'].origin} is {settings.tensor_parallel} and "
            f"{given['expert_parallel'].origin} is {settings.expert_parallel}, but they divide "
            "the same ranks, so they must be equal"
        )
    if settings.api_workers > 1 and settings.engine_process is False:
        raise StartupError(
            f"{given['api_workers'].origin} is {settings.api_workers}, but several front ends need "
            "the engine in a process of its own; drop --no-engine-process, or its variable or key"
        )
    for host in (host for host in settings.media_hosts if set(host) & set("/*@")):
        raise StartupError(
            f"{given['allowed_media_domains'].origin} has {host.rpartition('@')[2]!r}, but takes "
            "hosts such as example.com or example.com:8443, with no scheme or wildcard"
        )
    names = [settings.name, *(other.name for other in settings.other_models)]
    for name in (name for name in names if names.count(name) > 1):
        raise StartupError(
            f"two models would be served as {name!r}; name one with {given['also'].origin} "
            "NAME=MODEL"
        )
    for name in (settings.lora or {}).keys() & names:
        raise StartupError(
            f"{given['lora'].origin} names an adapter {name!r}, as a model is; choose another name"
        )
    if settings.admin_key and settings.admin_key in (*settings.api_keys, settings.cluster_secret):
        raise StartupError(
            f"{given['admin_key'].origin} is also an API key or the cluster's secret, which others "
            "know; choose another"
        )
    _check_http(settings, given, given["role"].origin if settings.role else None)
    return settings


def build_router_settings(given: Mapping[str, Given]) -> RouterSettings:
    settings = RouterSettings(**{n: check(n, value, ROUTER_TYPES) for n, value in given.items()})
    for role in ("prefill", "decode"):
        if not settings.urls(role):
            raise StartupError(f"no {role} worker was given; name each with --{role} URL")
        for url in settings.urls(role):
            parts = re.fullmatch(_WORKER_URL, url, re.ASCII)
            if not parts or int(parts["port"] or 0) > 65535:
                raise StartupError(
                    f"{given[role].origin} has {url.rpartition('@')[2]!r}, but a worker's URL "
                    "looks like http://10.0.0.5:8001, with no password"
                )
    _check_http(settings, given, "a router")
    return settings


def _check_http(
    settings: HttpSettings, given: Mapping[str, Given], cluster_role: str | None
) -> None:
    """`cluster_role` is what errors call this worker or router. It is None outside a cluster."""
    if cluster_role and not settings.cluster_secret:
        raise StartupError(
            f"{cluster_role} needs TAILRACE_CLUSTER_SECRET; give the router and every worker the "
            "same long random text"
        )
    if cluster_role and settings.cluster_secret in settings.api_keys:
        raise StartupError(
            "the cluster's secret is the API key, which clients know; choose another"
        )
    if settings.ssl_keyfile and not settings.ssl_certfile:
        raise StartupError(f"{given['ssl_keyfile'].origin} does nothing without --ssl-certfile")
    for origin in settings.origins_allowed:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
            raise StartupError(
                f"{given['cors_origins'].origin} has {origin!r}, but an origin is * or looks like "
                "https://example.com:8443"
            )
