"""Answers a batch's lines through the server's own routes, without a socket."""

import asyncio
import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from starlette.types import ASGIApp, Message
from tqdm import tqdm

from tailrace.engine.errors import EngineError, StartupError, printable
from tailrace.engine.loading.imports import quick_imports
from tailrace.service.batch.input_file import InputFile, Line
from tailrace.service.batch.output_file import LineError, OutputFile, Response, Result
from tailrace.service.generation.request_log import RequestLog
from tailrace.service.http.endpoints import ENDPOINTS
from tailrace.service.http.lifecycle import tune_interpreter
from tailrace.service.processes.children import first_front_end
from tailrace.service.settings import Settings
from tailrace.telemetry.records import Phases

if TYPE_CHECKING:
    from tailrace.service.http.state import ServerState

_OPEN_LINES = 1024  # Enough to fill any batch.
_BUSY_SECONDS = 0.2


async def _post(app: ASGIApp, path: str, body: bytes) -> Response:
    sent: list[Message] = []
    incoming = asyncio.Queue[Message]()
    incoming.put_nowait({"type": "http.request", "body": body})

    async def send(message: Message) -> None:
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": path, "scheme": "http", "headers": []}
    with contextlib.suppress(Exception):  # The app raises an unexpected error after its 500.
        await app(scope | {"http_version": "1.1", "query_string": b""}, incoming.get, send)
    request_id = dict(sent[0]["headers"])[b"x-request-id"].decode()
    return Response(sent[0]["status"], request_id, msgspec.Raw(sent[1]["body"]))


def _result(line: Line, response: Response | None) -> Result:
    error = None
    if line.error:
        error = LineError(line.error.code or "invalid_request", str(line.error), line.number)
    elif response and response.status_code != 200:
        detail = msgspec.json.decode(response.body)["error"]
        error = LineError(detail.get("code") or detail["type"], detail["message"], line.number)
    return Result(line.id, line.custom_id, response, error)


@contextlib.contextmanager
def _loaded(settings: Settings, phases: Phases) -> Iterator["ServerState"]:
    with contextlib.ExitStack() as stack:
        front_end = stack.enter_context(first_front_end(settings, phases))
        with quick_imports():  # A bad file or a finished batch should not wait for torch.
            from tailrace.service.http.state import ServerState
            from tailrace.service.models import ServedModels
            from tailrace.service.processes.connection import EngineConnection

        if front_end:
            engine = stack.enter_context(contextlib.closing(EngineConnection(settings, front_end)))
            stack.callback(engine.load().close)
            state: ServerState = engine.state
        else:
            log = stack.enter_context(contextlib.closing(RequestLog(settings.name)))
            stack.callback((models := ServedModels(settings, log, phases=phases)).close)
            state = ServerState(settings, log, models)
        stack.callback(state.work.close, "the batch has ended")
        yield state


def _answer_all(state: "ServerState", source: InputFile, out: OutputFile) -> None:
    from tailrace.service.http.app import create_app

    async def work(lines: Iterator[Line]) -> None:
        for line in lines:
            response = None
            while not (line.error or (response and response.status_code != 429)):
                await asyncio.sleep(_BUSY_SECONDS if response else 0)
                response = await _post(app, *source.request(line))
            # If these raise, the line gets no result, so the next run tries it again.
            state.check_live()
            if state.draining:  # A signal has reached the engine's process.
                raise KeyboardInterrupt
            out.write(_result(line, response))
            bar.update()

    async def work_together() -> None:
        lines = iter(remaining)
        rows = state.model.facts.limits.rows if state.model else _OPEN_LINES
        await asyncio.gather(*(work(lines) for _ in range(min(2 * rows, _OPEN_LINES))))

    remaining, every = out.remaining, 0.2 if sys.stderr.isatty() else 30
    app, total = create_app(state), len(source.lines)
    tune_interpreter()
    with tqdm(total=total, initial=total - len(remaining), unit=" lines", mininterval=every) as bar:
        asyncio.run(work_together())


def run(settings: Settings, source_path: Path, out_path: Path, phases: Phases) -> str:
    """Returns a summary. Raises StartupError, or EngineError if it fails or is interrupted."""
    settings = dataclasses.replace(settings, api_key=None, response_store_mb=0, api_workers=1)
    with contextlib.closing(InputFile(source_path, settings.name, ENDPOINTS)) as source:
        if out_path.exists() and out_path.samefile(source_path):
            raise StartupError(f"-i and -o are both {source_path}; choose another -o")
        with contextlib.closing(OutputFile(out_path, source.lines)) as out:
            try:
                if out.remaining:
                    with _loaded(settings, phases) as state:
                        _answer_all(state, source, out)
                out.put_in_order()
            except OSError as error:
                raise StartupError(
                    f"the batch stopped at an error of its files: {error.strerror}; once that is "
                    "mended, the same command resumes"
                ) from None
            except KeyboardInterrupt:
                raise EngineError(
                    f"the batch was stopped with {len(out.remaining):,} of {len(source.lines):,} "
                    "lines unanswered; the same command resumes"
                ) from None
    total = f"{out_path} has all {len(source.lines):,} results, of which {out.errors:,} are errors."
    if first := out.first_error:
        return f"The first error is on line {first.line}: {printable(first.message)}\n{total}"
    return total
