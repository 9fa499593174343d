"""What a GGUF file's name says, and the choice among a folder's or a repository's files by tag."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from tailrace.engine.errors import StartupError

_PART = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
_TOKEN = r"(?<![a-z0-9]){}(?![a-z0-9_])"  # So Q4_K is not in Q4_K_M, nor F16 in BF16.
_QUANTIZATION = re.compile(
    _TOKEN.format(r"(?:UD-)?(?:[IT]?Q[0-9]_\w+|BF16|FP?16|FP?32|(?:MX|NV)FP4\w*)"), re.IGNORECASE
)
# Projectors and draft heads, which llama.cpp also tells by these marks.
_SIDE_FILE = re.compile("(?i:mmproj)|mtp-|dflash-|eagle3-|dspark-")
_MOST_LISTED = 40


def has_extension(name: str) -> bool:
    return name.lower().endswith(".gguf")


def parts_of(name: str) -> list[str]:
    """The names of all parts of a split file, given any of them. A whole file is its only part."""
    if not (match := _PART.fullmatch(name)) or not 1 <= int(match[2]) <= int(match[3]):
        return [name]
    stem, _, count, extension = match.groups()
    return [f"{stem}-{number:05}-of-{count}{extension}" for number in range(1, int(count) + 1)]


def quantization_of(name: str) -> str:
    """The quantization in a file's name, such as "UD-Q4_K_XL". Empty if there is none."""
    found: list[str] = _QUANTIZATION.findall(name)
    return found[-1].upper() if found else ""


def models_among(names: Iterable[str]) -> list[str]:
    """One file of each GGUF model. A model that is there both whole and split is given whole."""
    models: dict[str, str] = {}
    for name in sorted(filter(_is_model, names)):
        whole = _PART.sub(r"\1\4", name)
        if name == whole or whole not in models:
            models[whole] = name
    return list(models.values())


def choose(names: list[str], tag: str | None, where: str) -> str:
    """The file that `tag` names, by its quantization or its own name. `where` holds the `names`."""
    models = models_among(names)
    if len(matches := _matching(names, models, tag) if tag else models) == 1:
        return matches[0]
    if not models:
        raise StartupError(f"{where} has no GGUF model for the tag {tag!r} to choose; drop the tag")
    if not tag:
        problem = f"has {len(models)} GGUF models"
    else:
        problem = f"has {len(matches) or 'no'} GGUF models that match {tag!r}"
    raise StartupError(f"{where} {problem}; {advice(names, where, matches)}")


def advice(names: list[str], where: str, among: list[str] | None = None) -> str:
    """Lists the tags of the models in `names`, or of those `among` them."""
    models = models_among(names)
    tags = []
    for model in (listed := among or models)[:_MOST_LISTED]:
        short = quantization_of(model)
        tags.append(short if short and _matching(names, models, short) == [model] else model)
    example = "Q4_K_M" if "Q4_K_M" in tags else tags[0]
    more = f" and {len(listed) - len(tags)} more" if len(listed) > len(tags) else ""
    return f"choose one as in {where}:{example}, from {', '.join(tags)}{more}"


def _is_model(path: str) -> bool:
    name = PurePosixPath(path).name
    # A model that was quantized with an importance matrix may say so in its name.
    imatrix = "imatrix" in name.lower() and not quantization_of(name)
    return has_extension(name) and not (name.startswith(".") or imatrix or _SIDE_FILE.search(name))


def _matching(names: list[str], models: list[str], tag: str) -> list[str]:
    if has_extension(tag):
        ending = f"/{tag.lower()}"
        return [tag] if tag in names else [n for n in names if f"/{n.lower()}".endswith(ending)]
    token = re.compile(_TOKEN.format(re.escape(tag)), re.IGNORECASE)
    exact = [model for model in models if quantization_of(model) == tag.upper()]
    return exact or [model for model in models if token.search(model)]
