"""The flags of `serve`, `doctor` and `route`, and the listening socket for --host and --port."""

import os
import socket
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import click

from tailrace.engine.errors import StartupError
from tailrace.kernels.cpu.sets import SET_NAMES
from tailrace.service.http.tls import check_certificate
from tailrace.service.settings import TYPES, Given, HttpSettings, from_environment, from_file

_HTTP_FLAGS = [
    click.option("--host", metavar="ADDRESS", help="Address to listen on.  [default: 127.0.0.1]"),
    click.option("--port", metavar="N", help="Port to listen on; 0 picks one.  [default: 8000]"),
    click.option(
        "--api-key",
        metavar="KEY",
        multiple=True,
        help="Required on all but the health routes. Repeatable.",
    ),
    click.option("--ssl-certfile", metavar="FILE", help="Serve HTTPS with this PEM certificate."),
    click.option("--ssl-keyfile", metavar="FILE", help="Its private key, if that is elsewhere."),
    click.option("--cluster-secret", metavar="TEXT", help="Shared by a router and its workers."),
    click.option(
        "--cors-origins", metavar="A,B", help="Web origins that may call.  [default: none]"
    ),
    click.option(
        "--sse-keepalive",
        metavar="SECONDS",
        help="Silence before a stream gets a keep-alive; 0 sends none.  [default: 15]",
    ),
    click.option(
        "--drain-timeout",
        metavar="SECONDS",
        help="Time for open requests to finish on SIGTERM.  [default: 25]",
    ),
    click.option(
        "--send-timeout",
        metavar="SECONDS",
        help="Abort a reply that its client leaves unread this long.  [default: 600]",
    ),
    click.option(
        "--max-connections",
        metavar="N",
        help="Answer 503 beyond this many, except to probes.  [default: 8192]",
    ),
    click.option(
        "--response-store-mb",
        metavar="N",
        help="MiB for stored responses of /v1/responses; 0 keeps none.  [default: 256]",
    ),
    click.option(
        "--response-store-seconds",
        metavar="SECONDS",
        help="How long a stored response is kept.  [default: 86400]",
    ),
    click.option(
        "--log-format", metavar="text|json", help="Both formats write one line per event."
    ),
    click.option("--log-level", metavar="info|warning", help="info has a line for each request."),
    click.option(
        "--metrics-names", metavar="tailrace|vllm", help="vllm adds vLLM's series to /metrics."
    ),
    click.option(
        "--config", metavar="FILE", envvar="TAILRACE_CONFIG", help="TOML file of settings."
    ),
]
_ROUTER_FLAGS = [
    click.option(
        "--prefill", metavar="URL...", multiple=True, help="Prefill workers, which compute prompts."
    ),
    click.option(
        "--decode", metavar="URL...", multiple=True, help="Decode workers, which generate replies."
    ),
    click.option(
        "--worker-timeout",
        metavar="SECONDS",
        help="Drop a worker that answers no probe for this long.  [default: 10]",
    ),
]
_SERVER_FLAGS = [
    click.argument("model", required=False),
    click.option(
        "--also",
        metavar="[NAME=]MODEL",
        multiple=True,
        help="Another model to serve, such as an embedder or a reranker. Repeatable.",
    ),
    click.option(
        "--lora",
        metavar="NAME=PATH",
        multiple=True,
        help="A LoRA adapter of MODEL, as a folder or hub name, to serve as NAME. Repeatable.",
    ),
    click.option(
        "--admin-key",
        metavar="KEY",
        help="Adds the routes that load weights and adapters and that sleep, which need this key.",
    ),
    click.option(
        "--update-timeout",
        metavar="SECONDS",
        help="How long a weight update or a sleep waits for open requests.  [default: 300]",
    ),
    click.option(
        "--task",
        metavar="auto|generate",
        help="generate serves a decoder for text even if it is published as an embedder.",
    ),
    click.option("--device", metavar="auto|cpu|cuda", help="Where the model runs."),
    click.option("--cpu-kernels", metavar="auto|SET", help=f"{SET_NAMES}."),
    click.option("--threads", metavar="N", help="CPU kernel threads.  [default: the usable cores]"),
    click.option(
        "--weights",
        metavar="auto|int8|int4|fp8",
        help="Quantizes what the checkpoint has in 16 or 32 bits. auto keeps it.",
    ),
    click.option(
        "--package-digest", metavar="SHA256", help="Serve only a package with this digest."
    ),
    click.option(
        "--package-activations",
        metavar="auto|a16|a8|split",
        help="Activations in a package's MLPs. split is a16 for prompts and a8 after.",
    ),
    click.option("--max-model-len", metavar="N", help="Most tokens in a prompt and its reply."),
    click.option("--max-num-seqs", metavar="N", help="Most requests running at once."),
    click.option("--max-num-batched-tokens", metavar="N", help="Most tokens in one step."),
    click.option("--kv-cache-tokens", metavar="N", help="Tokens that the KV cache holds."),
    click.option(
        "--kv-cache-dtype",
        metavar="auto|int8|fp8",
        help="int8 about halves the KV cache, as does fp8 on a GPU. auto is 16 bits.",
    ),
    click.option(
        "--images",
        metavar="auto|off",
        help="With off, a multimodal model's vision tower is not loaded, and images are refused.",
    ),
    click.option("--graphs", metavar="auto|off", help="Replay captured steps."),
    click.option(
        "--prefix-cache/--no-prefix-cache",
        default=None,
        help="Reuse shared prefixes.  [default: on]",
    ),
    click.option(
        "--deterministic/--no-deterministic",
        default=None,
        help="On a GPU, make a request's tokens independent of the batch, as on a CPU.",
    ),
    click.option(
        "--gpu-memory-utilization",
        metavar="SHARE",
        help="Fraction of the GPU's free memory to use.  [default: 0.9]",
    ),
    click.option(
        "--load-format", metavar="auto|random", help="random makes up weights, for timing."
    ),
    click.option(
        "--speculate",
        metavar="off|ngram|draft|mtp",
        help="Speculative decoding method. Replies stay the same.",
    ),
    click.option("--draft-model", metavar="MODEL", help="A smaller model, for --speculate draft."),
    click.option(
        "--draft-tokens", metavar="N", help="Most draft tokens per request in a step.  [default: 7]"
    ),
    click.option("--tensor-parallel", metavar="N", help="Ranks that divide every matrix."),
    click.option("--expert-parallel", metavar="N", help="Ranks that divide the experts."),
    click.option(
        "--rank-timeout", metavar="SECONDS", help="Longest wait for another rank.  [default: 60]"
    ),
    click.option(
        "--role", metavar="prefill|decode", help="Run as a worker behind `tailrace route`."
    ),
    click.option(
        "--kv-transceiver", metavar="auto|nixl|http", help="How KV blocks move between workers."
    ),
    click.option(
        "--kv-transfer-timeout",
        metavar="SECONDS",
        help="End a KV transfer whose peer is silent for this long.  [default: 30]",
    ),
    click.option("--served-model-name", metavar="NAME", help="Name in the API.  [default: MODEL]"),
    click.option("--revision", metavar="REF", help="A hub model's branch, tag or commit."),
    click.option("--chat-template", metavar="FILE", help="Jinja template to use for chats."),
    click.option(
        "--trust-control-tokens/--no-trust-control-tokens",
        default=None,
        help="Let text in a chat's messages spell control tokens, such as <|im_end|>.",
    ),
    click.option(
        "--allowed-media-domains",
        metavar="A,B",
        help="Hosts that images may be fetched from.  [default: none]",
    ),
    click.option(
        "--generation-config",
        metavar="auto|none",
        help="Whether generation_config.json sets the default sampling parameters.",
    ),
    click.option(
        "--override-generation-config",
        metavar="JSON",
        help='Default sampling parameters, such as {"temperature": 0.6}.',
    ),
    click.option(
        "--max-logprobs", metavar="N", help="Most top logprobs for a token.  [default: 20]"
    ),
    click.option("--max-queue", metavar="N", help="Most requests waiting.  [default: 4096]"),
    click.option(
        "--engine-process/--no-engine-process",
        default=None,
        help="Run the engine in a process of its own.  [default: on a GPU]",
    ),
    click.option(
        "--api-workers", metavar="N", help="Processes that answer HTTP on the port.  [default: 1]"
    ),
    click.option(
        "--stall-timeout",
        metavar="SECONDS",
        help="Fail /health if a busy engine finishes no step for this long.  [default: 120]",
    ),
    click.option(
        "--trace-detail",
        metavar="request|step|kernel",
        help="Record spans for some steps, for every step, or for kernels too.",
    ),
]


def _add_flags(flags: list[Any], command: Callable[..., None]) -> Callable[..., None]:
    for flag in reversed(flags + _HTTP_FLAGS):
        command = flag(command)
    return command


launch_flags = partial(_add_flags, _SERVER_FLAGS)
router_flags = partial(_add_flags, _ROUTER_FLAGS)


class MultiValueCommand(click.Command):
    """A command whose repeatable options also take several values, as in `--decode A B`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        lists = {name for option in self.params if option.multiple for name in option.opts}
        spelled: list[str] = []
        option = None
        for word in args:
            if word.startswith("-"):
                option = word.partition("=")[0]
            elif option in lists and spelled[-1] != option:
                spelled.append(option)
            spelled.append(word)
        return super().parse_args(ctx, spelled)


def from_flags(flags: Mapping[str, object]) -> dict[str, Given]:
    return {
        name: Given(
            value, "MODEL" if name == "model" else "--" + name.replace("_", "-"), precedence=2
        )
        for name, value in flags.items()
        if value not in (None, ())
    }


def gather_settings(
    config: str | None, flags: Mapping[str, object], types: Mapping[str, Any] = TYPES
) -> dict[str, Given]:
    """Merges the given settings. Flags override variables, which override the config file."""
    stored = from_file(Path(os.path.expanduser(config))) if config else {}
    return stored | from_environment(os.environ, types) | from_flags(flags)


def listen(settings: HttpSettings) -> socket.socket:
    check_certificate(settings)
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except (OSError, TypeError) as error:  # TypeError means that the host is not valid IDNA.
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise StartupError(
            f"can't listen on {settings.host} port {settings.port}: {cause}; "
            "choose another --port or --host"
        ) from None
