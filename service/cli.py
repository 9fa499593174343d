"""The `tailrace` command. It imports little until the settings and the port have proved good."""

import io
import os
import signal
import socket
import sys
from pathlib import Path

import click

from tailrace.engine.errors import EngineError, StartupError
from tailrace.service.settings import Given, Settings, build_settings, from_environment, from_file


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="tailrace")
def main() -> None:
    """Serve language models over the OpenAI API."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Names and replies may be beyond the locale.
        sys.stdout.reconfigure(errors="backslashreplace")


@main.command()
@click.argument("model", required=False)
@click.option("--host", metavar="ADDRESS", help="Address to listen on.  [default: 127.0.0.1]")
@click.option("--port", metavar="N", help="Port to listen on; 0 picks one.  [default: 8000]")
@click.option("--device", metavar="auto|cpu|cuda", help="Where the model runs.")
@click.option("--threads", metavar="N", help="CPU kernel threads.  [default: the usable cores]")
@click.option("--weights", metavar="auto|int8", help="auto keeps the checkpoint's precision.")
@click.option("--max-model-len", metavar="N", help="Most tokens in a prompt and its reply.")
@click.option("--max-num-seqs", metavar="N", help="Most requests running at once.")
@click.option("--max-num-batched-tokens", metavar="N", help="Most tokens in one step.")
@click.option("--kv-cache-tokens", metavar="N", help="Tokens that the KV cache holds.")
@click.option("--graphs", metavar="auto|off", help="Replay captured steps.")
@click.option(
    "--prefix-cache/--no-prefix-cache", default=None, help="Reuse shared prefixes.  [default: on]"
)
@click.option(
    "--deterministic/--no-deterministic",
    default=None,
    help="On a GPU, make a request's tokens independent of the batch. On a CPU they always are.",
)
@click.option(
    "--gpu-memory-utilization", metavar="SHARE", help="Of the GPU's free memory.  [default: 0.9]"
)
@click.option("--load-format", metavar="auto|random", help="random makes up weights, for timing.")
@click.option(
    "--speculate",
    metavar="off|ngram|draft|mtp",
    help="Where drafts come from. Replies stay the same.",
)
@click.option("--draft-model", metavar="MODEL", help="A smaller model, for --speculate draft.")
@click.option("--draft-tokens", metavar="N", help="Most drafts for a request's step.  [default: 7]")
@click.option("--served-model-name", metavar="NAME", help="Name in the API.  [default: MODEL]")
@click.option("--chat-template", metavar="FILE", help="Jinja template to use for chats.")
@click.option("--max-logprobs", metavar="N", help="Most alternatives for a token.  [default: 20]")
@click.option("--max-queue", metavar="N", help="Most requests waiting.  [default: 4096]")
@click.option("--api-key", metavar="KEY", help="Demand it on all but the health routes.")
@click.option("--cors-origins", metavar="A,B", help="Web origins that may call.  [default: none]")
@click.option(
    "--sse-keepalive", metavar="SECONDS", help="Comment in a silent stream; 0 never.  [default: 15]"
)
@click.option(
    "--stall-timeout", metavar="SECONDS", help="Without a step, /health fails.  [default: 120]"
)
@click.option(
    "--drain-timeout", metavar="SECONDS", help="For open requests on SIGTERM.  [default: 25]"
)
@click.option(
    "--trace-detail",
    metavar="request|step|kernel",
    help="Spans for some steps, all, or kernels too.",
)
@click.option("--log-format", metavar="text|json", help="One line for each event in either.")
@click.option("--log-level", metavar="info|warning", help="info has a line for each request.")
@click.option("--config", metavar="FILE", envvar="TAILRACE_CONFIG", help="TOML file of settings.")
def serve(config: str | None, **flags: object) -> None:
    """Serve MODEL, a folder or a name on the Hugging Face hub.

    Flags win over TAILRACE_* variables (such as TAILRACE_PORT), and those over --config.
    Sizes default to what fits the machine.
    """
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    for stop in (signal.SIGTERM, signal.SIGINT):  # Until the model is loaded.
        signal.signal(stop, lambda *_: sys.exit(0))
    try:
        given = from_file(Path(os.path.expanduser(config))) if config else {}
        given |= from_environment(os.environ)
        for name, value in flags.items():
            if value is not None:
                flag = "MODEL" if name == "model" else "--" + name.replace("_", "-")
                given[name] = Given(value, flag, rank=2)
        settings = build_settings(given)
        if settings.log_format == "json":
            os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
        with _listen(settings) as listener:
            from tailrace.service.server import run

            run(settings, listener)
    except (StartupError, EngineError) as error:
        raise click.ClickException(str(error)) from None


@main.command()
@click.option("--url", default="http://127.0.0.1:8000", show_default=True, help="The server.")
@click.option("--api-key", metavar="KEY", envvar="TAILRACE_API_KEY", help="If it demands one.")
@click.option("--system", metavar="TEXT", help="A system message.")
@click.option("--temperature", type=float, help="0 is greedy.  [default: 1]")
@click.option("--max-tokens", type=int, help="In each reply.")
def chat(url: str, api_key: str | None, system: str | None, **fields: object) -> None:
    """Talk to a running server."""
    from tailrace.service.terminal import Conversation

    messages = [{"role": "system", "content": system}] if system else []
    Conversation(url, api_key and api_key.strip(), fields, messages).run()


def _listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except (OSError, TypeError) as error:  # TypeError is for a name that is not valid IDNA.
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise StartupError(
            f"can't listen on {settings.host} port {settings.port}: {cause}; "
            "choose another --port or --host"
        ) from None
