"""Which of a layer's heads, channels, experts and token ids one rank holds."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NoReturn, Self

from tailrace.engine.errors import StartupError
from tailrace.kernels.trellis import ATOM


def spans(count: int, parts: int) -> list[range]:
    """Splits `range(count)` into `parts` ranges as evenly as possible. The first is a longest."""
    return [range(*ends) for ends in pairwise(-(-count * i // parts) for i in range(parts + 1))]


def scaled(span: range, size: int = 1) -> slice:
    return slice(span.start * size, span.stop * size)


@dataclass(frozen=True, slots=True)
class Shard:
    """One rank's place under tensor and expert parallelism. The default holds everything.

    Its methods raise StartupError for a size that the ranks can't divide.
    """

    rank: int = 0
    tensor: int = 1  # This and `expert` are each 1 or the number of ranks.
    expert: int = 1
    coded: bool = False  # The model is one of our own packages.

    @property
    def by_tensor(self) -> bool:
        return self.tensor > 1

    @property
    def by_expert(self) -> bool:
        return self.expert > 1

    def of_every_rank(self) -> list[Self]:
        return [replace(self, rank=rank) for rank in range(max(self.tensor, self.expert))]

    def part(self, count: int) -> range:
        return spans(count, self.tensor)[self.rank % self.tensor]

    def heads(self, heads: int, groups: int) -> tuple[range, range]:
        """Returns this rank's heads and their groups, such as query heads and KV heads.

        A group is never split. Where ranks outnumber the groups, several ranks hold the same group
        and divide its heads.
        """
        if self.tensor > heads:
            self._refuse(f"only {heads} attention heads")
        each, index = heads // groups, self.rank % self.tensor
        if self.tensor <= groups:
            own = self.part(groups)
            return range(own.start * each, own.stop * each), own
        group, sharing = next(
            (g, r) for g, r in enumerate(spans(self.tensor, groups)) if index in r
        )
        own = spans(each, len(sharing))[index - sharing.start]
        return range(group * each + own.start, group * each + own.stop), range(group, group + 1)

    def channels(self, width: int, codable: bool) -> range:
        """This rank's part of an MLP. A coded one splits only between its atoms of channels."""
        in_atoms = codable and self.coded
        unit = ATOM if in_atoms or width >= ATOM * self.tensor else 1
        if 0 < (units := -(-width // unit)) < self.tensor:
            self._refuse(f"an MLP of only {units} {'atoms' if in_atoms else 'channels'}")
        own = self.part(units)
        return range(own.start * unit, min(own.stop * unit, width))

    def expert_channels(self, width: int, indivisible: int | None = None) -> range:
        """Expert parallelism keeps each expert whole, and a shared expert too.

        Tensor parallelism keeps each run of `indivisible` channels on one rank.
        """
        if self.by_expert:
            return range(width)
        if not indivisible:
            return self.channels(width, codable=True)
        if (runs := width // indivisible) < self.tensor:
            self._refuse(
                f"experts of {width} channels, which are coded {indivisible} at a time and so fill "
                f"at most {runs} of the ranks; add --expert-parallel {self.tensor}"
            )
        own = self.part(runs)
        return range(own.start * indivisible, own.stop * indivisible)

    def experts(self, count: int) -> range:
        if self.expert > max(count, 1):
            has = f"only {count} experts" if count else "no experts; use --tensor-parallel"
            raise StartupError(f"--expert-parallel is {self.expert}, but the model has {has}")
        return spans(count, self.expert)[self.rank % self.expert]

    def _refuse(self, what: str) -> NoReturn:
        raise StartupError(f"--tensor-parallel is {self.tensor}, but the model has {what}")
