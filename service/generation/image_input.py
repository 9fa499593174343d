"""Decides whether a loaded model takes images, and opens its image processor."""

import contextlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tailrace.engine.errors import one_line
from tailrace.engine.loading.checkpoint import Checkpoint
from tailrace.engine.request import Vision
from tailrace.engine.settings import Resolved
from tailrace.engine.startup import LoadedEngine
from tailrace.service.generation.prompts import ChatImages
from tailrace.service.generation.work_pool import Offload
from tailrace.service.images.errors import ImageError
from tailrace.service.images.families import FAMILIES
from tailrace.service.settings import Settings
from tailrace.service.text.conversation import Image, ImageMarkup
from tailrace.service.text.tokenizer import Tokenizer
from tailrace.telemetry.records import Phases

if TYPE_CHECKING:  # A text model imports no image library.
    from tailrace.service.images.loader import ImageLoader


@dataclass(frozen=True, slots=True)
class ImageInput:
    """How a model takes images."""

    loader: "ImageLoader"
    marker: str
    placeholder: int
    description: str  # All that decides what becomes of a file, for workers to compare.

    async def load(
        self,
        images: Sequence[Image],
        offload: Offload,
        phases: Phases,
        held: contextlib.ExitStack,
        check_tokens: Callable[[int], None] | None = None,
    ) -> ChatImages:
        """See `ImageLoader.load`."""
        files, prepared = await self.loader.load(images, offload, phases, held, check_tokens)
        by_image = dict(zip(images, prepared, strict=True))
        return ChatImages(
            by_image, {f.digest: f.data for f in files}, self.marker, self.placeholder
        )


@dataclass(frozen=True, slots=True)
class ImageProcessing:
    """A model's image processor, as plain data."""

    family: str
    config: dict[str, Any]
    vision: Vision

    def open(self, settings: Settings) -> ImageInput:
        from tailrace.service.images.loader import ImageLoader

        kind, vision = FAMILIES[self.family], self.vision
        loader = ImageLoader(kind(self.config, vision), settings.media_hosts, settings.api_workers)
        description = json.dumps([self.config, vision.run_tokens], sort_keys=True)
        return ImageInput(loader, kind.markup.marker, vision.placeholder, description)


def markup_of(checkpoint: Checkpoint) -> ImageMarkup | None:
    family = FAMILIES.get(checkpoint.family)
    return family.markup if family else None


def image_processing(
    checkpoint: Checkpoint, engine: LoadedEngine, tokenizer: Tokenizer
) -> ImageProcessing | None:
    """A model whose processor can't be used serves text, and `engine.resolved` says why."""
    if not (vision := engine.vision):
        return None
    kind = FAMILIES[checkpoint.family]
    given = checkpoint.metadata("processor_config.json").get("image_processor")
    given = given or checkpoint.metadata("preprocessor_config.json")
    try:
        if tokenizer.encode(kind.placeholder, "prompt", False) != [vision.placeholder]:
            raise ValueError(
                f"the tokenizer's {kind.placeholder} is not token {vision.placeholder}"
            )
        kind(given, vision).estimate(64, 64)
    except Exception as error:  # transformers raises many kinds.
        reason = f"its image processor can't be used: {one_line(error)}"
        engine.resolved["images"] = Resolved("off", reason)
        return None
    return ImageProcessing(checkpoint.family, given, vision)


def unwanted(image: Image, explained: bool, settings: Settings) -> ImageError:
    """The error for an image that is sent to a model that takes none."""
    fault = f"can't be used, because {settings.name!r} takes only text"
    if settings.images == "off":
        fault += " (the server has --images off)"
    elif explained:
        fault += " here; `images` in /v1/runtime says why"
    return ImageError(image.where, fault, "images_not_supported")
