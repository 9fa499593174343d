"""The parameters of DeepSeek-V4's attention kernels, and the rules that they obey.

A token attends to a window of recent tokens and to *entries*, each of which pools a group of
tokens. One vector is both key and value, for all heads. It is cached in `Kernels.cache_type`,
clamped to finite values as by `scatter`.

- A *ring* [rows, size, width] holds a row's recent vectors: position p is at ring[row, p % size].
  Its rows need not be adjacent. It is longer than its window by at least a step's drafts, so a
  rejected draft overwrites nothing that is still needed.
- A place in a ring or among `Entries` that its request has not written may hold any bits, NaN
  included, and must not affect an output.
- A step has at most one run of consecutive tokens for each row, at consecutive positions.
- These kernels read only the per-token fields of the batch, `batch.state.lengths` and
  `batch.state.block_table`, so their launches depend only on the number of tokens.
- Tokens of the padding row write no ring, entry or state. Their outputs are finite.
- A token's arithmetic depends on its position alone: not on its neighbours, on where its run
  starts, or on whether a key comes from the step or from the ring.
"""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, slots=True)
class Entries:
    """One layer's paged cache of a vector for every `stride` tokens.

    Entry e is stored with its group's last token, at position p = (e + 1) * stride - 1, so a block
    depends on no later token. It is memory[block_table[row, p // 32], p % 32 // stride], for blocks
    of 32 tokens. The token at position p sees the first (p + 1) // stride entries.
    """

    memory: Tensor  # [blocks, ceil(32 / stride), width]; only the blocks are not adjacent
    stride: int


@dataclass(frozen=True, slots=True)
class Compressor:
    """Pools each group of `stride` tokens into an entry, by a softmax for each channel.

    A token brings `span` values and then `span` scores, to which biases[position % stride] is
    added. Without overlap, `span` is the entry's width. With overlap it is twice that: the second
    half of each goes to the token's own group, and the first half to the next group.

    The softmax is a recurrence, so an unfinished group takes 3 * span floats of its row's state.
    Each channel takes its group's tokens in order of position, in float32:
        new = max(top, score); old = exp(top - new); own = exp(score - new)
        top = new; total = total * old + own; sum = sum * old + own * value
    The entry is sum / total, then an RMS norm, then `rotate_tail` at its group's first position.
    """

    stride: int
    biases: Tensor  # [stride, span] float32
    gain: Tensor  # [width] float32: the norm's weight
    eps: float
    rope: Tensor  # [positions, rotated] float32: cosines, then sines

    @property
    def overlaps(self) -> bool:
        return self.biases.shape[1] > len(self.gain)
