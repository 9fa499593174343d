"""Finds the GGUF file that a model's name means: a file, FOLDER[:TAG] or OWNER/REPO[:TAG]."""

import os
import re
from pathlib import Path

from tailrace.engine.errors import StartupError, one_line
from tailrace.engine.loading.gguf import blocks, names
from tailrace.engine.loading.gguf.files import MAGIC
from tailrace.engine.loading.hub import Repository
from tailrace.engine.packages.manifest import MANIFEST, MARKER

_ANY_DEPTH = 64
# Tags of types that are not served. They are refused before a download, which may take hours.
_UNSERVED = re.compile("(UD-)?(IQ[123]|TQ[12]|Q1)_")


def split_tag(model: str) -> tuple[str, str | None]:
    """Splits NAME:TAG. A path that exists has no tag, even if it has a colon."""
    name, _, tag = model.rpartition(":")
    tagged = name and not (tag.startswith("//") or os.path.exists(os.path.expanduser(model)))
    return (name, tag) if tagged else (model, None)


def on_this_machine(local: Path, name: str, tag: str | None) -> Path | None:
    """The GGUF file that is or is in `local`. None for a checkpoint of another kind."""
    if os.path.isfile(local):
        _check_file(local, name, tag)
        return local
    if tag is None and _has_other_weights(_listed(local, 1)):
        return None
    files = _listed(local)
    if tag is None and not names.models_among(files):
        return None
    return local / names.choose(files, tag, name)


def _check_file(path: Path, name: str, tag: str | None) -> None:
    """Refuses a file that has neither GGUF's extension nor its first bytes."""
    if tag is not None:
        raise StartupError(f"the tag :{tag} chooses among files, but {name} is one; drop the tag")
    try:
        with path.open("rb") as file:
            start = file.read(len(MAGIC))
    except OSError as error:
        raise StartupError(f"{name} could not be read: {one_line(error)}") from None
    if start != MAGIC and not names.has_extension(name):
        raise StartupError(
            f"{name} is a file, but not a GGUF file; give the folder that holds config.json"
        )


def on_hub(hub: Repository, tag: str | None) -> tuple[Path, str] | None:
    """Fetches the chosen file or its parts. Returns the snapshot, and the file's name in it.

    None if there is no tag, and the repository has safetensors or no GGUF model.
    """
    if tag is None and names.has_extension(hub.name):
        raise StartupError(
            f"{hub.name} is not a file; for one on the hub, write OWNER/REPO:FILE.gguf or a tag, "
            "as in OWNER/REPO:Q4_K_M"
        )
    if (files := hub.listing()) is None:
        return _in_cache(hub, tag)
    if tag is None and (_has_other_weights(files) or not names.models_among(files)):
        return None
    chosen = names.choose(files, tag, hub.name)
    if _UNSERVED.match(kind := names.quantization_of(chosen)) and not names.has_extension(
        tag or ""
    ):
        raise StartupError(
            f"{chosen} in {hub.name} is {kind}, which is not served; choose a file that has only "
            f"{', '.join(blocks.TYPES)} tensors, such as a Q4_K_M or Q8_0 one"
        )
    if missing := _missing_part(chosen, files):
        raise StartupError(f"{hub.name} has {chosen}, but its part {missing} is missing")
    return hub.download_tagged(names.parts_of(chosen), tag), chosen


def _in_cache(hub: Repository, tag: str | None) -> tuple[Path, str] | None:
    """The cache has only some of a repository's files, so it can't show that no tag is needed."""
    newest, served = hub.cached(), hub.cached_as_served(tag)
    cause = ""
    for snapshot in filter(None, (served,) if tag is None else (newest, served)):
        files = _listed(snapshot, _ANY_DEPTH)
        if tag is None and _has_other_weights(files):
            return None
        try:
            chosen = names.choose(files, tag, hub.name)
        except StartupError:
            continue
        if missing := _missing_part(chosen, files):
            cause = f"; the cache lacks {missing}"
            continue
        if snapshot != newest:
            hub.warn_of_older(snapshot)
        return snapshot, chosen
    files = _listed(newest, _ANY_DEPTH) if newest else []
    if not cause and names.models_among(files) and not (tag is None and "config.json" in files):
        cause = f"; of the cached files, {names.advice(files, hub.name)}"
    if tag is None and not cause:
        return None
    raise hub.not_cached(tag, cause)


def _missing_part(chosen: str, files: list[str]) -> str | None:
    return min(set(names.parts_of(chosen)).difference(files), default=None)


def _has_other_weights(files: list[str]) -> bool:
    top = (file for file in files if "/" not in file)
    endings = ".safetensors", ".safetensors.index.json"
    return any(file.endswith(endings) or file in (MANIFEST, MARKER) for file in top)


def _listed(folder: Path, depth: int = 2) -> list[str]:
    """The relative paths of files down to that depth. It skips hidden and unreadable folders."""
    files = []
    for parent, folders, own in os.walk(folder):
        within = Path(parent).relative_to(folder)
        folders[:] = [f for f in folders if len(within.parts) + 1 < depth and not f.startswith(".")]
        files += [(within / name).as_posix() for name in own]
    return files
