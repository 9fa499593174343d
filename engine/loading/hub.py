"""Fetches a model's files from the Hugging Face hub, or finds them in its cache."""

import contextlib
import glob
import logging
import os
import re
import shutil
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any
from urllib.parse import quote

import huggingface_hub
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from tqdm import tqdm

from tailrace.engine.errors import StartupError, one_line
from tailrace.engine.loading.gguf.names import has_extension
from tailrace.telemetry.records import Phases

_log = logging.getLogger(__name__)
_HUB_SECONDS = 10
_ADDRESS = r"(?:https?://)?(?:hf|huggingface)\.co/([^/]+/[^/]+).*"  # As a browser or Ollama has it.
# Other programs cache a model without these, since they have alternatives. If the alternative is
# missing too, its reader says so.
_SPARE = ("vocab.json", "merges.txt", "tokenizer.model", "model.safetensors.index.json")
# By name and revision, the answers that `ask_early` has asked for and no listing has taken yet.
_asked_early: dict[tuple[str, str | None], Future[Any]] = {}


def ask_early(model: str, revision: str | None) -> None:
    """If `model` is a plain hub name, starts the request for its first listing on a thread."""
    if ":" in model or has_extension(model) or os.path.exists(os.path.expanduser(model)):
        return
    answer = _asked_early[model, revision or None] = Future()

    def ask() -> None:
        try:
            answer.set_result(_describe(model, revision))
        except Exception as error:  # The listing raises it again.
            answer.set_exception(error)

    # A daemon, or a silent hub would delay the exit after a signal.
    threading.Thread(target=ask, name="tailrace-hub", daemon=True).start()


def _describe(name: str, revision: str | None) -> Any:
    at: dict[str, Any] = {"revision": revision} if revision else {}
    return huggingface_hub.model_info(name, timeout=_HUB_SECONDS, **at)


class DownloadError(StartupError):
    """The hub did not provide the model."""


class Repository:
    """One model on the hub. If the hub does not answer, its files are taken from the cache."""

    def __init__(self, name: str, phases: Phases, revision: str | None = None) -> None:
        self._name, self._phases, self._offline = name, phases, False
        self._revision, self._at = revision, f" at --revision {revision}" if revision else ""
        self._refusal: Exception | None = None  # Why a hub that answers gave no `listing`.
        self._commit: str | None = None  # The one that `listing` described, and its files.
        self._listed: list[str] = []

    @property
    def name(self) -> str:
        return self._name

    def listing(self) -> list[str] | None:
        """The names of all files at the revision, or None if the hub does not give them."""
        if self._offline:
            return None
        try:
            early = _asked_early.pop((self._name, self._revision), None)
            described = early.result() if early else _describe(self._name, self._revision)
        except Exception as error:  # The hub client's transports raise many kinds.
            self._offline = not _is_an_answer(error)
            self._refusal = None if self._offline else error
            return None
        self._commit = getattr(described, "sha", None)
        self._listed = [file.rfilename for file in getattr(described, "siblings", None) or ()]
        return self._listed

    def not_cached(self, tag: str | None, detail: str) -> StartupError:
        """The error for a model that the cache lacks, when there was no `listing`."""
        if self._refusal:
            return self._explained(self._refusal, self._revision)
        model = f"{self._name}:{tag}" if tag else self._name
        return DownloadError(
            f"{model}{self._at} is not a folder or in the cache, and the hub {_absence()}{detail}"
        )

    def cached(self) -> Path | None:
        """The cache's snapshot of the revision, however few files it has."""
        return self._cached(self._revision)

    def cached_as_served(self, tag: str | None) -> Path | None:
        """The snapshot that was last served with this tag."""
        return self._cached(self._served_ref(tag))

    def snapshot(
        self, files: list[str], has_weights: Callable[[Path], bool], optional: Sequence[str] = ()
    ) -> Path:
        """Fetches `files` at the revision. The folder is named for the commit.

        Looking at a newer commit moves the cache's branch before any weights have come. So without
        the hub, a commit that lacks them gives way to the one that was last served. The
        cache need not have the `optional` files.
        """
        try:
            folder = self.download([*files, *(() if self._offline else optional)], self._revision)
        except DownloadError:
            if self._offline and (served := self._last_served(files)):
                return served
            raise
        if self._offline and not has_weights(folder):
            return self._last_served(files) or folder
        return folder

    def download_weights(self, files: list[str], snapshot: Path) -> None:
        self.download(files, snapshot.name)
        self._note_served(snapshot, None)

    def download_tagged(self, files: list[str], tag: str | None) -> Path:
        """Fetches the files that a tag chose, at the revision. Returns their snapshot."""
        self._note_served(snapshot := self.download(files, self._revision), tag)
        return snapshot

    def download(
        self, files: list[str], revision: str | None = None, into: Path | None = None
    ) -> Path:
        with self._phases("download") as noted:
            cached = None if into else self._up_to_date(files, revision)
            folder = cached or self._fetch(files, revision, into)
            sizes = [path.stat().st_size for file in files if (path := folder / file).exists()]
            noted |= {"files": len(sizes), "bytes": sum(sizes)}
        return folder

    def download_without_links(self, files: list[str], snapshot: Path) -> Path:
        """Returns a folder of only these files. A cached `snapshot` may have unlisted ones."""
        try:
            into = huggingface_hub.cached_assets_path("tailrace", self._name, snapshot.name)
            for file in files if self._offline else ():
                if (snapshot / file).exists() and not (into / file).exists():
                    (partial := into / ".cache" / str(os.getpid())).parent.mkdir(exist_ok=True)
                    shutil.copyfile(snapshot / file, partial).replace(into / file)
        except OSError as error:
            raise DownloadError(f"{self._name} could not be stored: {one_line(error)}") from None
        return into if self._offline else self.download(files, snapshot.name, into)

    def warn_of_older(self, snapshot: Path) -> None:
        _log.warning(
            "the hub is out of reach, and only part of the newest %s is cached; using commit %s",
            self._name,
            snapshot.name,
        )

    def _served_ref(self, tag: str | None) -> str:
        """A ref of our own in the cache, to the last commit whose weights were fetched."""
        tagged = f"@{quote(tag.lower(), safe='')}" if tag else ""
        return f"tailrace/{self._revision or 'main'}{tagged}"

    def _note_served(self, snapshot: Path, tag: str | None) -> None:
        ref = snapshot.parent.parent / "refs" / self._served_ref(tag)
        if snapshot.parent.name == "snapshots":
            with contextlib.suppress(OSError):  # The cache may be read-only.
                ref.parent.mkdir(parents=True, exist_ok=True)
                ref.write_text(snapshot.name)

    def _last_served(self, files: list[str]) -> Path | None:
        try:
            folder = self.download(files, self._served_ref(None))
        except DownloadError:
            return None
        self.warn_of_older(folder)
        return folder

    def _cached(self, revision: str | None) -> Path | None:
        try:
            return Path(
                huggingface_hub.snapshot_download(
                    self._name, revision=revision, allow_patterns=[], local_files_only=True
                )
            )
        except HFValidationError as error:
            raise self._explained(error, revision) from None
        except OSError:
            return None

    def _up_to_date(self, files: list[str], revision: str | None) -> Path | None:
        """The cache's snapshot, if the listing shows that the hub has nothing to add to it."""
        if self._offline or not self._listed or revision not in (self._revision, self._commit):
            return None
        if not (snapshot := self._cached(revision)) or snapshot.name != self._commit:
            return None
        whole = all((snapshot / file).exists() for file in {*files} & {*self._listed})
        return snapshot if whole else None

    def _fetch(self, files: list[str], revision: str | None, into: Path | None) -> Path:
        try:
            self._offline = self._offline or not _hub_answers(self._name)
            needed = (file for file in files if not (self._offline and file in _SPARE))
            folder = huggingface_hub.snapshot_download(
                self._name,
                revision=revision,
                allow_patterns=[glob.escape(file) for file in needed],
                local_files_only=self._offline,
                local_dir=into,
                tqdm_class=_reporting_to(self._phases) if self._phases.shows_progress else None,
            )
        except Exception as error:  # The hub client's transports raise many kinds.
            raise self._explained(error, revision) from None
        return Path(folder)

    def _explained(self, error: Exception, revision: str | None) -> StartupError:
        name = self._name
        match error:
            case HFValidationError():
                address = re.fullmatch(_ADDRESS, name)
                way_out = f"; write {address[1]}, without the site" if address else ""
                return StartupError(f"{name} is neither a folder nor a hub name{way_out}")
            case LocalEntryNotFoundError():
                answer = f"failed: {one_line(error.__cause__ or error)}"
                hub = _absence() if self._offline else answer
                # The client gives the snapshot's path if the cache has a part of it.
                whole = " whole" if hasattr(error, "snapshot_path") else ""
                return DownloadError(
                    f"{name}{self._at} is not a folder or{whole} in the cache, and the hub {hub}"
                )
            case RevisionNotFoundError():
                return DownloadError(
                    f"{name} has no branch, tag or commit {revision!r}; mend or drop --revision"
                )
            case GatedRepoError():
                token = "set HF_TOKEN to a token of that account"
                if huggingface_hub.get_token():
                    token = "check that HF_TOKEN belongs to that account and may read gated models"
                return DownloadError(
                    f"{name} is gated: accept its licence at "
                    f"{huggingface_hub.constants.ENDPOINT}/{name}, and {token}"
                )
            case RepositoryNotFoundError():
                return DownloadError(
                    f"{name} is not a folder, and the hub has no such model that you may read; "
                    "for a private one, set HF_TOKEN"
                )
        return DownloadError(
            f"{name} is not a folder, and it could not be downloaded: {one_line(error)}"
        )


def _reporting_to(phases: Phases) -> Any:
    """A progress bar class for the hub's client. It draws nothing, and tells `phases` of bytes."""
    counters: list[Any] = []  # The client counts bytes both as they arrive and as they are written.

    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **options: Any) -> None:
            options["disable"] = True
            super().__init__(*args, **options)
            counters.extend([self] * (options.get("unit") == "B"))

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            total = max((bar.total or 0 for bar in counters), default=0)
            phases.advance(min(max((int(bar.n) for bar in counters), default=0), total), total)

    return Bar


def _hub_answers(name: str) -> bool:
    """A download's first call has no deadline, so a silent hub would hang a cached model too."""
    try:
        huggingface_hub.model_info(name, timeout=_HUB_SECONDS)
    except Exception as error:
        return _is_an_answer(error)
    return True


def _is_an_answer(error: Exception) -> bool:
    """Whether it is a working hub's refusal."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status is not None and status < 500 and status != 429


def _absence() -> str:
    unasked = huggingface_hub.constants.HF_HUB_OFFLINE
    return "is not asked, since HF_HUB_OFFLINE is set" if unasked else "is out of reach"
