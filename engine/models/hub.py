"""Fetches a model's files from the Hugging Face hub, or finds them in its cache."""

from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import (
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
)

from tailrace.engine.errors import StartupError, one_line
from tailrace.telemetry.records import Phases

_HUB_SECONDS = 10


class DownloadError(StartupError):
    """The hub did not provide the model."""


class Repository:
    def __init__(self, name: str, phases: Phases) -> None:
        self._name, self._phases, self._offline = name, phases, False

    def download(self, files: list[str], revision: str | None = None, plain: bool = False) -> Path:
        """The cache's folders hold links. A `plain` one, for one revision, holds the files."""
        with self._phases("download") as noted:
            folder = self._fetch(files, revision, plain)
            sizes = [path.stat().st_size for file in files if (path := folder / file).exists()]
            noted |= {"files": len(sizes), "bytes": sum(sizes)}
        return folder

    def _fetch(self, files: list[str], revision: str | None, plain: bool) -> Path:
        name, into = self._name, None
        try:
            self._offline = self._offline or not _hub_answers(name)
            if plain:
                into = huggingface_hub.cached_assets_path("tailrace", name, str(revision))
                if self._offline and any(into.iterdir()):
                    return into
            folder = huggingface_hub.snapshot_download(
                name,
                revision=revision,
                allow_patterns=files,
                local_files_only=self._offline,
                local_dir=into,
            )
        except HFValidationError:
            raise StartupError(f"{name} is neither a folder nor a hub name") from None
        except LocalEntryNotFoundError:
            raise DownloadError(
                f"{name} is not a folder or in the cache, and the hub is out of reach"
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


def _hub_answers(name: str) -> bool:
    """A download's first call has no deadline, so a silent hub would hang a cached model too."""
    try:
        huggingface_hub.model_info(name, timeout=_HUB_SECONDS)
    except Exception as error:
        return getattr(error, "response", None) is not None
    return True
