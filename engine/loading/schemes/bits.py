"""Unpacks codes of a few bits to one in each byte, with operations on whole words."""

from collections.abc import Iterator
from typing import Any

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

_SLICE = 1 << 18  # Codes that are unpacked at a time, so that temporaries stay in the caches.
_BAND = 64  # Rows that are transposed at a time.


def unpack(packed: Tensor, bits: int, width: int) -> Tensor:
    """[rows, width] uint8, from rows that are streams of codes with the lowest bits first."""
    stream = packed.contiguous().flatten().view(torch.uint8).numpy().reshape(len(packed), -1)
    if bits == 8:
        return torch.from_numpy(stream[:, :width])
    # The fewest bytes that hold a whole number of codes spread to one word.
    count = {2: 4, 4: 2}.get(bits, 8)
    size = count * bits // 8
    if padding := -stream.shape[1] % size:
        stream = numpy.pad(stream, ((0, 0), (0, padding)))
    words = numpy.empty((len(stream), stream.shape[1] // size), f"<u{count}")
    for rows in _slices(len(words), width):
        own = words[rows]
        own[:] = _widened(stream[rows], size)
        _spread(own, bits, count)
    return torch.from_numpy(words.view(numpy.uint8)[:, :width])


def unpack_awq(words: Tensor) -> Tensor:
    """[8 * n, rows] uint8, from [rows, n] words that each hold eight 4-bit codes.

    From a word's lowest bits up, the codes are numbers 0, 2, 4, 6, 1, 3, 5 and 7.
    """
    columns = transposed(words).numpy()
    codes = numpy.empty((len(columns), 8, len(words)), numpy.uint8)
    for rows in _slices(len(columns), 8 * len(words)):
        for byte, low in enumerate((0, 4, 1, 5)):
            pair = (columns[rows] >> 8 * byte).astype(numpy.uint8)
            numpy.bitwise_and(pair, 15, out=codes[rows, low])
            numpy.right_shift(pair, 4, out=codes[rows, low + 2])
    return torch.from_numpy(codes.reshape(-1, len(words)))


def transposed(words: Tensor) -> Tensor:
    """`words.T.contiguous()`, several times faster than torch computes it."""
    source, (rows, columns) = words.numpy(), words.shape
    result = numpy.empty((columns, rows), source.dtype)
    # The padding keeps a column's words from competing for one set of the cache.
    padded = numpy.empty((_BAND, columns + 16), source.dtype)
    for first in range(0, rows, _BAND):
        band = padded[: rows - first, :columns]
        band[:] = source[first : first + _BAND]
        result[:, first : first + _BAND] = band.T
    return torch.from_numpy(result)


def reordered(codes: Tensor, order: Tensor) -> Tensor:
    """`codes[:, order]`"""
    return torch.from_numpy(numpy.take(codes.numpy(), order.numpy(), axis=1, mode="wrap"))


def _slices(rows: int, width: int) -> Iterator[slice]:
    step = max(1, _SLICE // width)
    return (slice(first, first + step) for first in range(0, rows, step))


def _widened(stream: NDArray[Any], size: int) -> NDArray[Any]:
    """Each `size` bytes of each row, as one number."""
    if size == 1:
        return stream
    padded = numpy.concatenate([stream.ravel(), numpy.zeros(8, numpy.uint8)])
    shape = len(stream), stream.shape[1] // size
    overlapping = numpy.ndarray(shape, "<u8", padded, strides=(stream.shape[1], size))
    numbers: NDArray[Any] = overlapping & (1 << 8 * size) - 1
    return numbers


def _spread(words: NDArray[Any], bits: int, count: int) -> None:
    """Moves the upper half of a word's `count` codes to its upper half, and so on within halves."""
    while count := count // 2:
        low = sum((1 << count * bits) - 1 << at for at in range(0, 8 * words.itemsize, 16 * count))
        moved = words << count * (8 - bits)
        if bits > 4:  # The moved copy would overlap the codes that stay.
            moved &= low << 8 * count
            words &= low
        words |= moved
        words &= low | low << 8 * count
