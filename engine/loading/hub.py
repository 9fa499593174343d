"""Fetches a model's files from the Hugging Face hub, or finds them in its cache."""

import os
import shutil
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import (
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
)
from tqdm import tqdm

from tailrace.engine.errors import StartupError, one_line
from tailrace.telemetry.records import Phases

_HUB_SECONDS = 10


class DownloadError(StartupError):
    """The hub did not provide the model."""


class Repository:
    """One model on the hub. If the hub does not answer, its files are taken from the cache."""

    def __init__(self, name: str, phases: Phases) -> None:
        self._name, self._phases, self._offline = name, phases, False

    def download(
        self, files: list[str], revision: str | None = None, into: Path | None = None
    ) -> Path:
        with self._phases("download") as noted:
            folder = self._fetch(files, revision, into)
            sizes = [path.stat().st_size for file in files if (path := folder / file).exists()]
            noted |= {"files": len(sizes), "bytes": sum(sizes)}
        return folder

    def download_without_links(self, files: list[str], snapshot: Path) -> Path:
        """Returns a folder of plain files. A cached `snapshot` has links, which a seal refuses."""
        try:
            into = huggingface_hub.cached_assets_path("tailrace", self._name, snapshot.name)
            for file in files if self._offline else ():
                if (snapshot / file).exists() and not (into / file).exists():
                    (partial := into / ".cache" / str(os.getpid())).parent.mkdir(exist_ok=True)
                    shutil.copyfile(snapshot / file, partial).replace(into / file)
        except OSError as error:
            raise DownloadError(f"{self._name} could not be stored: {one_line(error)}") from None
        return into if self._offline else self.download(files, snapshot.name, into)

    def _fetch(self, files: list[str], revision: str | None, into: Path | None) -> Path:
        name = self._name
        try:
            self._offline = self._offline or not _hub_answers(name)
            folder = huggingface_hub.snapshot_download(
                name,
                revision=revision,
                allow_patterns=files,
                local_files_only=self._offline,
                local_dir=into,
                tqdm_class=_reporting_to(self._phases) if self._phases.shows_progress else None,
            )
        except HFValidationError:
            raise StartupError(f"{name} is neither a folder nor a hub name") from None
        except LocalEntryNotFoundError as error:
            answer = f"failed: {one_line(error.__cause__ or error)}"
            hub = "is out of reach" if self._offline else answer
            raise DownloadError(
                f"{name} is not a folder or in the cache, and the hub {hub}"
            ) from None
        except RepositoryNotFoundError:
            raise DownloadError(
                f"{name} is not a folder, and the hub has no such model that you may read; "
                "for a private or gated one, set HF_TOKEN"
            ) from None
        except Exception as error:  # The hub client's transports raise many kinds.
            raise DownloadError(
                f"{name} is not a folder, and it could not be downloaded: {one_line(error)}"
            ) from None
        return Path(folder)


def _reporting_to(phases: Phases) -> Any:
    """A progress bar class for the hub's client. It draws nothing, and tells `phases` of bytes."""
    counters: list[Any] = []  # The client counts bytes both as they arrive and as they are written.

    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})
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
        return getattr(error, "response", None) is not None
    return True
