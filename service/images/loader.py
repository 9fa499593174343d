"""Takes a request's images from their URLs to the tower's inputs, within stated limits.

Whatever can be refused from the headers is refused before any image is decoded.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tailrace.engine.errors import EngineError, one_line
from tailrace.engine.host import available_memory, usable_cores
from tailrace.service.images.errors import ImageError
from tailrace.service.images.families import Family
from tailrace.service.images.files import MAX_PIXELS, EncodedImage
from tailrace.service.images.memory import Budget, ImageCache
from tailrace.service.images.prompt import PreparedImage
from tailrace.service.images.urls import Fetcher, inline_bytes, is_inline
from tailrace.service.text.conversation import Image
from tailrace.telemetry.records import Phases

MAX_IMAGES = 100
MAX_FILE_BYTES = 64 << 20  # Of one request's images together.

_Offload = Callable[[Callable[[], list[EncodedImage]]], Awaitable[list[EncodedImage]]]


class ImageLoader:
    """Fetches, decodes and prepares the images of one model's requests."""

    def __init__(self, family: Family, hosts: Sequence[str], front_ends: int = 1) -> None:
        self.family, self.fetcher = family, Fetcher(hosts)
        memory = min(max(available_memory() // 8 // front_ends, 1 << 30), 16 << 30)
        self.prepared_bytes = Budget(memory, "other requests' images to leave memory")
        self.cache = ImageCache(memory // 2)
        self.decoding = Budget(MAX_PIXELS, "other images to be decoded")
        threads = min(max(usable_cores() // 2, 2), 8)
        # Every image counts as this many pixels at least, so one that may start finds a thread.
        self._least_pixels = MAX_PIXELS // threads
        self._threads = ThreadPoolExecutor(threads, "tailrace-image")

    def close(self) -> None:
        self._threads.shutdown(wait=False)
        self.cache = ImageCache(0)

    async def load(
        self,
        images: Sequence[Image],
        offload: _Offload,
        phases: Phases,
        held: contextlib.ExitStack,
        check_tokens: Callable[[int], None] | None = None,
    ) -> tuple[list[EncodedImage], list[PreparedImage]]:
        """Returns each image's file, and what the processor made of it.

        Their memory counts as taken until `held` closes. `check_tokens` is told how many tokens
        they need at least, and may raise to save the work of preparing them.
        """
        if len(images) > MAX_IMAGES:
            fault = f"is one too many: the request has {len(images)}, and the limit is {MAX_IMAGES}"
            raise ImageError(images[MAX_IMAGES].where, fault, "too_many_images")
        total, fetched = 0, dict[Image, bytes]()

        def count(where: str, size: int) -> None:
            nonlocal total
            if (total := total + size) > MAX_FILE_BYTES:
                fault = f"takes the request's images over the limit of {MAX_FILE_BYTES} bytes"
                raise ImageError(where, f"{fault}; send smaller files", "image_too_large")

        def read() -> list[EncodedImage]:
            files = []
            for image in images:
                if (data := fetched.get(image)) is None:
                    count(image.where, len(data := inline_bytes(image)))
                files.append(EncodedImage.of(image.where, data))
            return files

        if remote := [image for image in images if not is_inline(image)]:
            for image in remote:
                self.fetcher.address(image)
            with phases("image.fetch", **{"image.count": len(remote)}) as noted:
                downloads = await self.fetcher.fetch(remote, count, held)
                fetched, noted["image.bytes"] = dict(zip(remote, downloads, strict=True)), total
        return await self.prepare(partial(offload, read), phases, held, check_tokens)

    async def prepare(
        self,
        read: Callable[[], Awaitable[list[EncodedImage]]],
        phases: Phases,
        held: contextlib.ExitStack,
        check_tokens: Callable[[int], None] | None = None,
    ) -> tuple[list[EncodedImage], list[PreparedImage]]:
        """As `load`, for files that `read` has at hand."""
        with phases("image.preprocess") as noted:
            files = await read()
            noted["image.count"] = len(files)
            noted["image.bytes"] = sum(len(file.data) for file in files)
            held.callback(await self.prepared_bytes.take(self._measure(files, check_tokens)))
            # All are looked up first, so that preparing one doesn't evict the next.
            ready = {f.digest: image for f in files if (image := self.cache.get(f.digest))}
            noted["image.cached"] = sum(file.digest in ready for file in files)
            for file in files:
                if file.digest not in ready:
                    ready[file.digest] = await self._on_thread(file)
            prepared = [ready[file.digest] for file in files]
            noted["image.tokens"] = sum(image.tokens for image in prepared)
            return files, prepared

    def _measure(
        self, files: Sequence[EncodedImage], check_tokens: Callable[[int], None] | None
    ) -> int:
        """Returns the bytes that the files will take once they are prepared."""
        tokens, sizes, limit = 0, {}, self.prepared_bytes.size
        for file in files:
            with _refusing(file):
                estimate = self.family.estimate(*file.size)
            tokens, sizes[file.digest] = tokens + estimate.tokens, estimate.bytes
        if check_tokens:
            check_tokens(tokens)
        if (size := sum(sizes.values())) > limit:
            needs = f"the request's images take {size >> 20} MiB once prepared"
            fault = f"is too much: {needs}, and this server has {limit >> 20} MiB for them"
            raise ImageError(files[-1].where, f"{fault}; send fewer", "too_many_images")
        return size

    async def _on_thread(self, file: EncodedImage) -> PreparedImage:
        width, height = file.size
        give_back = await self.decoding.take(max(width * height, self._least_pixels))
        try:
            job = self._threads.submit(self._prepare, file)
        except RuntimeError as error:
            give_back()
            raise EngineError(f"no thread is available for the image: {error}") from None
        # Decoding can't be interrupted, so it keeps its share even if the client leaves.
        job.add_done_callback(lambda _: give_back())
        try:
            return await asyncio.wrap_future(job)
        finally:
            del job  # With an error's traceback it would be a cycle, which would keep the pixels.

    def _prepare(self, file: EncodedImage) -> PreparedImage:
        # Another request may have prepared it while this one waited.
        if not (image := self.cache.get(file.digest)):
            picture = file.decode()
            with _refusing(file):
                image = PreparedImage(file.digest, *self.family.prepare(picture))
            self.cache.put(image)
        return image


@contextlib.contextmanager
def _refusing(file: EncodedImage) -> Iterator[None]:
    try:
        yield
    except (ValueError, ZeroDivisionError) as error:
        shape = "is {} by {} pixels, which this model can't take".format(*file.size)
        raise ImageError(file.where, f"{shape}: {one_line(error)}") from None
