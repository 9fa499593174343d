"""Runs locust's users against a server, and writes an HTML report for each scenario."""

import argparse
import contextlib
import math
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

# Locust must patch the standard library before anything imports ssl, as http.client does.
from locust.html import get_html_report
from locust.runners import Runner
from locust.stats import stats_history

from loadtest.goodput import Figures, Objectives, Stage, overload, saturation
from loadtest.report import Summary
from loadtest.servers import running, tailrace
from loadtest.streams import Endpoint, StreamError
from loadtest.users import (
    Chat,
    Eager,
    Impatient,
    Load,
    Long,
    ScenarioEnvironment,
    Short,
    StreamingUser,
)

UserMix = dict[type[StreamingUser], int]

_SCENARIOS = ["chat", "long", "impatient", "ramp"]
_FAILURES_SHOWN = 5


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


def _amount(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text} is not a number above 0")


def _url(text: str) -> str:
    url = urlsplit(text)
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0 or url.username:
        raise argparse.ArgumentTypeError(f"{text} is not like http://127.0.0.1:8000")
    return text.rstrip("/").removesuffix("/v1")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make loadtest", description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--url", type=_url, help="a server of your own; omit to start one on loopback")
    add("--api-key", default=os.environ.get("TAILRACE_API_KEY"), help="or set TAILRACE_API_KEY")
    add("--scenario", nargs="+", choices=_SCENARIOS, default=_SCENARIOS, help="default: all")
    add("--out", type=Path, default=Path("build/loadtest"), help="folder for the reports")
    for flag, kind, default, meaning in [
        ("--users", _count, 8, "users at once, except in the ramp"),
        ("--max-users", _count, 256, "where the ramp gives up"),
        ("--seconds", _amount, 30, "length of a scenario, and of each stage of the ramp"),
        ("--think-seconds", _amount, 1, "mean pause between a user's requests"),
        ("--reply-tokens", _count, 64, "mean length of a reply"),
        ("--long-words", _count, 1000, "length of a long prompt"),
        ("--first-token-ms", _amount, 2000, "objective for the time to a reply's first token"),
        ("--gap-ms", _amount, 100, "objective for a reply's mean gap between tokens"),
        ("--timeout", _amount, 120, "seconds after which an unfinished reply has failed"),
    ]:
        add(flag, type=kind, default=default, help=f"{meaning} (default: {default})")
    add("flags", nargs="*", help="after --, flags for `tailrace serve`")
    given = parser.parse_args()
    if given.url and given.flags:
        parser.error(f"--url starts no server, so nothing takes {' '.join(given.flags)}")
    if given.users < 2 and {"long", "impatient"} & set(given.scenario):
        parser.error("long and impatient mix two kinds of user, so --users must be at least 2")
    return given


def _user_mixes(scenario: str, users: int, max_users: int) -> list[UserMix]:
    """The number of users of each kind, for each stage of a scenario."""
    if scenario == "chat":
        return [{Chat: users}]
    if scenario == "long":
        long = math.ceil(users / 8)
        return [{Short: users - long, Long: long}]
    if scenario == "impatient":
        return [{Short: users - users // 2, Impatient: users // 2}]
    doublings = range((max_users - 1).bit_length() + 1)
    return [{Eager: min(2**n, max_users)} for n in doublings]


def _run_stage(environment: ScenarioEnvironment, runner: Runner, mix: UserMix) -> list[Figures]:
    counts = {kind.__name__: users for kind, users in mix.items()}
    environment.replies.clear()
    stage = Stage(time.perf_counter(), environment.load.seconds)
    runner.spawn_users(counts)
    time.sleep(stage.seconds)
    runner.stop_users(counts)  # Waits for the open replies, since those are the slowest.
    return [
        stage.figures(kind, users, environment.replies[kind], environment.load.objectives)
        for kind, users in counts.items()
    ]


def _run(scenario: str, mixes: list[UserMix], load: Load, report: Path) -> bool:
    """Runs one scenario and writes its report. Returns whether nothing failed."""
    environment = ScenarioEnvironment(scenario, load, list(mixes[0]))
    runner = environment.create_local_runner()
    runner.greenlet.spawn(stats_history, runner)
    rows: list[Figures] = []
    try:
        for mix in mixes:
            print(f"{scenario}: {sum(mix.values())} at once ...", file=sys.stderr)
            rows += _run_stage(environment, runner, mix)
            if scenario == "ramp" and overload(rows):
                break
    finally:
        runner.user_greenlets.kill()
        runner.quit()
    # Locust's report computes its user ratios from this.
    runner.final_user_classes_count = {row.kind: row.users for row in rows}

    notes = [f"Objectives: {load.objectives}."]
    if scenario == "ramp":
        notes.append(saturation(rows))
    if runner.cpu_warning_emitted:
        notes.append("Locust itself used a whole core, so the server may be faster than this.")
    failures = sorted(environment.stats.errors.values(), key=lambda failure: -failure.occurrences)
    notes += [f"FAILED, {f.occurrences} x {f.error}" for f in failures[:_FAILURES_SHOWN]]
    summary = Summary(f"{scenario}: {load.model}, {load.seconds:g} s a stage", rows, notes)
    locust_report = get_html_report(environment, show_download_link=False)  # type: ignore[no-untyped-call]
    report.write_text(summary.above(locust_report), encoding="utf-8")
    print(f"{summary.text()}\nReport: {report}\n", flush=True)
    return not (failures or runner.exceptions)


@contextlib.contextmanager
def _server(given: argparse.Namespace) -> Iterator[str]:
    if given.url:
        yield given.url
        return
    with running(tailrace(given.model, *given.flags)) as server:
        yield f"http://127.0.0.1:{server.port}"


def _load(given: argparse.Namespace, url: str) -> Load:
    endpoint = Endpoint(url, given.api_key, given.timeout)
    try:
        models = endpoint.models()
        model = given.model if given.model in models else models[0]
    except (OSError, StreamError, ValueError, LookupError) as error:
        sys.exit(f"{url}/v1/models named no model: {error}")
    return Load(
        endpoint,
        model,
        Objectives(given.first_token_ms, given.gap_ms),
        given.seconds,
        given.think_seconds,
        given.reply_tokens,
        given.long_words,
    )


def main() -> int:
    """Exits with 1 if a request fails. A missed objective only lowers the goodput."""
    given = _arguments()
    given.out.mkdir(parents=True, exist_ok=True)
    with _server(given) as url:
        load = _load(given, url)
        passed = [
            _run(
                name,
                _user_mixes(name, given.users, given.max_users),
                load,
                given.out / f"{name}.html",
            )
            for name in given.scenario
        ]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
