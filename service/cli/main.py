"""The `tailrace` command. Slow imports wait until the settings are valid and the port is bound."""

import contextlib
import io
import json
import os
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from tailrace.engine.errors import EngineError, StartupError, printable
from tailrace.engine.loading.imports import quick_imports
from tailrace.service.cli.flags import (
    MultiValueCommand,
    from_flags,
    gather_settings,
    launch_flags,
    listen,
    router_flags,
)
from tailrace.service.cli.spellings import NOTES, LaunchCommand
from tailrace.service.logs import log_at_once, logging_to_stderr
from tailrace.service.processes.children import FrontEnd, first_front_end, with_engine_placed
from tailrace.service.ranks.processes import launched_rank, on_signals
from tailrace.service.settings import (
    ROUTER_TYPES,
    Given,
    Settings,
    build_router_settings,
    build_settings,
    check_digest,
    from_environment,
)

_BAR_STEPS = 1000


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (StartupError, EngineError) as error:
            raise click.ClickException(str(error)) from None


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="tailrace")
def main() -> None:
    """Serve language models over OpenAI's and Anthropic's APIs."""
    # The locale's encoding may lack characters that occur in names and replies.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")


def _launch_settings(config: str | None, flags: Mapping[str, object]) -> Settings:
    """Also says which of another server's flags were not needed."""
    settings = with_engine_placed(build_settings(gather_settings(config, flags)))
    for note in click.get_current_context().meta[NOTES]:
        log_at_once(note, settings.log_format)
    if settings.log_format == "json":
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    return settings


@main.command(cls=LaunchCommand)
@launch_flags
def serve(config: str | None, **flags: object) -> None:
    """Serve MODEL: a folder, a GGUF file, a package or a name on the Hugging Face hub.

    A tag chooses among GGUF files, as in OWNER/REPO:Q4_K_M.

    Flags win over TAILRACE_* variables (such as TAILRACE_PORT), and those over --config.
    Sizes default to what fits the machine. Most flags of vLLM and llama-server work too.
    """
    on_signals(lambda *_: sys.exit(0))  # A signal exits at once until the model is loaded.
    settings = _launch_settings(config, flags)
    if launched_rank(settings):
        from tailrace.service.ranks.follower import follow_under_torchrun

        follow_under_torchrun(settings)
    with listen(settings) as listener:
        from tailrace.service.cli.progress import StartupProgress

        def serve_beside(front_end: FrontEnd) -> None:
            with quick_imports():
                from tailrace.service.cli.serve import run_front_end

            run_front_end(settings, listener, front_end)

        progress = StartupProgress(settings)
        with (
            first_front_end(settings, progress, listener, serve_beside) as front_end,
            contextlib.ExitStack() as stack,
        ):
            with progress.importing():
                # The hub's answer may come with a warning, before the server sets up its own log.
                stack.enter_context(logging_to_stderr(settings.log_format, settings.log_level))
                from tailrace.engine.loading.hub import ask_early

                if not (front_end or settings.package_digest):
                    ask_early(settings.model, settings.revision)
                from tailrace.service.cli.serve import run, run_front_end

            if front_end:
                run_front_end(settings, listener, front_end)
            else:
                run(settings, listener, progress)


@main.command(cls=LaunchCommand)
@click.option("-i", "--input-file", metavar="FILE", required=True, help="A request on each line.")
@click.option("-o", "--output-file", metavar="FILE", required=True, help="A result on each line.")
@launch_flags
def batch(config: str | None, input_file: str, output_file: str, **flags: object) -> None:
    """Answer a file of requests in OpenAI's batch format with MODEL.

    If it is stopped, the same command resumes. It takes the flags of `serve`, and opens no port.
    """
    on_signals(signal.default_int_handler)
    settings = _launch_settings(config, flags)
    from tailrace.service.batch.run import run
    from tailrace.service.cli.progress import StartupProgress

    paths = (Path(os.path.expanduser(name)) for name in (input_file, output_file))
    level = settings.log_level if "log_level" in settings.origins else "warning"
    settings = replace(settings, log_level=level)
    with logging_to_stderr(settings.log_format, level):
        click.echo(run(settings, next(paths), next(paths), StartupProgress(settings)))


@main.command(cls=MultiValueCommand)
@router_flags
def route(config: str | None, **flags: object) -> None:
    """Serve the same API in front of workers that `serve --role` has started.

    The router and all workers need the same TAILRACE_CLUSTER_SECRET.
    """
    on_signals(lambda *_: sys.exit(0))  # A signal exits at once until the router is ready.
    settings = build_router_settings(gather_settings(config, flags, ROUTER_TYPES))
    with listen(settings) as listener:
        from tailrace.service.cluster.router import run

        run(settings, listener)


@main.command(cls=LaunchCommand)
@launch_flags
def doctor(config: str | None, **flags: object) -> None:
    """Check that `serve` could launch with the same settings."""
    from tailrace.service.cli.doctor import Doctor

    given, failed = gather_settings(config, flags), False
    settings = build_settings({"model": Given("(none)", "MODEL")} | given)
    for note in click.get_current_context().meta[NOTES]:
        click.echo(f"{'skip':6}{'flag':11}{note}")
    for verdict, check, text in Doctor(settings, "model" in given).findings():
        click.echo(f"{verdict:6}{check:11}{printable(text)}")
        failed |= verdict == "FAIL"
    sys.exit(int(failed))


@main.command()
@click.option("--url", default="http://127.0.0.1:8000", show_default=True, help="The server.")
@click.option(
    "--api-key", metavar="KEY", envvar="TAILRACE_API_KEY", help="If the server requires one."
)
@click.option("--system", metavar="TEXT", help="A system message.")
@click.option("--temperature", type=float, help="0 is greedy.  [default: the model's]")
@click.option("--max-tokens", type=int, help="Most tokens in each reply.")
def chat(url: str, api_key: str | None, system: str | None, **fields: object) -> None:
    """Talk to a running server."""
    from tailrace.service.cli.chat import TerminalChat

    messages = [{"role": "system", "content": system}] if system else []
    TerminalChat(url, api_key and api_key.strip(), fields, messages).run()


@main.command()
@click.argument("model")
@click.argument("out")
@click.option("--bits", type=click.Choice(["4", "3"]), default="4", show_default=True)
@click.option(
    "--calibration",
    metavar="FILE",
    help="Lower the error on text like this: UTF-8, up to a million characters.",
)
@click.option("--threads", metavar="N", help="Threads for quantizing.  [default: the usable cores]")
@click.option("--revision", metavar="REF", help="A hub model's branch, tag or commit.")
def pack(out: str, bits: str, calibration: str | None, **flags: object) -> None:
    """Write MODEL as a sealed package in the folder OUT, and print its digest.

    If it is stopped, the same command resumes.
    """
    settings = build_settings(from_flags(flags))
    if not out:
        raise StartupError("OUT is empty; name a new or empty folder")
    if calibration == "":
        raise StartupError("--calibration is empty; name a text file")
    from tailrace.service.cli.pack import write_package

    folder = Path(os.path.expanduser(out))
    text = Path(os.path.expanduser(calibration)) if calibration else None
    with _progress("Packing") as progress:
        digest = write_package(settings, folder, int(bits), text, progress)
    click.echo(digest)


@main.command()
@click.argument("folder", metavar="DIR")
@click.option(
    "--package-digest", metavar="SHA256", help="Require this digest. Also TAILRACE_PACKAGE_DIGEST."
)
def verify(folder: str, package_digest: str | None) -> None:
    """Check every byte of the package in DIR, and print its digest."""
    given = from_environment(os.environ) | from_flags({"package_digest": package_digest})
    package_digest = check_digest(given["package_digest"]) if "package_digest" in given else None
    from tailrace.engine.pack import verify_folder

    click.echo(verify_folder(Path(os.path.expanduser(folder)), package_digest))
    intact = "The package is intact. Only a digest that you trust shows whose it is."
    click.echo("The package has the pinned digest." if package_digest else intact, err=True)


@main.command()
@click.argument("reference")
@click.argument("candidate")
@click.option("--text", metavar="FILE", required=True, help="UTF-8, up to a million characters.")
@click.option(
    "--context", type=click.IntRange(2), default=512, show_default=True, help="Tokens in a chunk."
)
@click.option(
    "--skip", type=click.IntRange(0), default=0, help="Unscored positions at each chunk's start."
)
@click.option(
    "--package-activations",
    type=click.Choice(["auto", "a16", "a8"]),
    help="Activations for CANDIDATE, if it is a package.",
)
@click.option(
    "--weights",
    metavar="auto|int8|int4|fp8",
    help="Weights for CANDIDATE, unless `tailrace pack` made it.",
)
@click.option("--kv-cache-dtype", metavar="auto|int8|fp8", help="The KV cache for CANDIDATE.")
@click.option("--device", metavar="auto|cpu|cuda", help="Where the models run.")
@click.option("--threads", metavar="N", help="CPU kernel threads.  [default: the usable cores]")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def fidelity(
    reference: str, candidate: str, text: str, context: int, skip: int, as_json: bool, **flags: Any
) -> None:
    """Measure how far CANDIDATE's predictions lie from REFERENCE's."""
    settings = build_settings(from_flags(flags | {"model": candidate}))
    from tailrace.service.cli.fidelity import measure, render

    with _progress("Scoring") as progress:
        path = Path(os.path.expanduser(text))
        report = measure((reference, candidate), path, context, skip, settings, progress)
    click.echo(json.dumps(report, indent=2) if as_json else render(report))


@contextlib.contextmanager
def _progress(label: str) -> Iterator[Callable[[float], None]]:
    """Yields a callback that takes the fraction done. The bar appears at its first call."""
    from tqdm import tqdm

    bars: list[Any] = []

    def advance(share: float) -> None:
        if not bars:
            layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}, {remaining} to go"
            every = 0.2 if sys.stderr.isatty() else 30  # Every redraw would stay in a log file.
            bars.append(tqdm(desc=label, total=_BAR_STEPS, bar_format=layout, mininterval=every))
        bars[0].update(int(share * _BAR_STEPS) - bars[0].n)

    try:
        yield advance
    finally:
        for bar in bars:
            bar.close()
