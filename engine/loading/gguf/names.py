"""What a GGUF file's name says: its quantization, its place among parts, and if it is a model."""

import re

_PART = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE | re.DOTALL)


def parts_of(name: str) -> list[str]:
    """The names of all parts of a split file, given any of them. A whole file is its only part."""
    if not (match := _PART.fullmatch(name)) or not 1 <= int(match[2]) <= int(match[3]):
        return [name]
    stem, _, count, extension = match.groups()
    return [f"{stem}-{number:05}-of-{count}{extension}" for number in range(1, int(count) + 1)]
