"""The cases of the training benchmark, their batches, and what a first step must compute."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Literal

import torch
from torch import Tensor

LR = 0.01
EPS = 1e-8
SKEW = 1.05

# How many distinct ids each feature of Criteo's Kaggle set has.
CRITEO = (
    *(1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194),
    *(27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572),
)


@dataclass(frozen=True)
class Case:
    """Tables that are full, with one feature each.

    Attributes:
        sizes: The ids in each table.
        batch: The bags of each feature.
        bag: The fewest and the most ids in a bag.
        extras: What is measured besides the training step.
        fbgemm_kernels: Those that may be faster here than FBGEMM's default ones.
    """

    sizes: tuple[int, ...]
    dim: int
    batch: int
    optimizer: Literal["sgd", "adam", "rowwise"]
    bag: tuple[int, int] = (1, 1)
    pooled: bool = True
    extras: tuple[str, ...] = ()
    fbgemm_kernels: tuple[str, ...] = ()

    def shrunk(self, factor: int) -> "Case":
        sizes = tuple(max(size // factor, 3) for size in self.sizes)
        return replace(self, sizes=sizes, batch=max(self.batch // factor, 8))


_A = Case((1677721,) * 10, dim=128, batch=104857, optimizer="sgd", pooled=False)
_B = Case((1 << 25,), dim=64, batch=1 << 16, optimizer="sgd", bag=(16, 16))
_C = Case(CRITEO, dim=128, batch=8192, optimizer="rowwise")

CASES = {
    "A_sgd": replace(_A, extras=("scaler", "new ids", "store")),
    "A_adam": replace(_A, optimizer="adam"),
    "B_sgd": replace(_B, extras=("evaluation", "store"), fbgemm_kernels=("v2",)),
    "B_rowwise": replace(_B, optimizer="rowwise"),
    "C_2048": replace(_C, batch=2048, extras=("evaluation",)),
    "C_8192": replace(
        _C, extras=("scaler", "dictionary", "store"), fbgemm_kernels=("v2", "unpooled")
    ),
    "C_65536": replace(_C, batch=65536, extras=("store",)),
    "C_200": Case(
        (100000,) * 200, dim=32, batch=4096, optimizer="rowwise", bag=(1, 20), extras=("memory",)
    ),
}


def scattered(numbers: Tensor) -> Tensor:
    """A 63-bit key for each number, by splitmix64."""

    def folded(bits: Tensor, shift: int) -> Tensor:
        return bits ^ ((bits >> shift) & ((1 << (64 - shift)) - 1))  # PyTorch's shift is signed.

    bits = numbers + (0x9E3779B97F4A7C15 - 2**64)
    bits = folded(bits, 30) * (0xBF58476D1CE4E5B9 - 2**64)
    bits = folded(bits, 27) * (0x94D049BB133111EB - 2**64)
    return folded(bits, 31) & (2**63 - 1)


def zipf_ranks(universes: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """For each element, a rank below it."""
    uniform = torch.empty_like(universes, dtype=torch.float64).uniform_(generator=generator)
    top = (universes + 1).double() ** (1 - SKEW)
    ranks = ((top - 1) * uniform + 1) ** (1 / (1 - SKEW))
    return ranks.long().clamp(min=1).minimum(universes) - 1


class Workload:
    """A batch is a row number for each id, feature by feature. The numbers run through all tables.

    All batches have the same offsets and the same gradient, which has a row for each bag.
    """

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.device = case, device
        self.features = len(case.sizes)
        self.first_rows = [*accumulate(case.sizes, initial=0)]
        self._generator = torch.Generator(device).manual_seed(0)
        random = {"generator": self._generator, "device": device}

        bags = self.features * case.batch
        lengths = torch.randint(case.bag[0], case.bag[1] + 1, (bags,), **random)
        self.offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
        self.gradient = torch.randn(bags, case.dim, **random)
        self._bags = torch.repeat_interleave(lengths)
        tables = self._bags // case.batch
        self._firsts = torch.tensor(self.first_rows, device=device)[tables]
        self._universes = torch.tensor(case.sizes, device=device)[tables]
        self._by_rank = torch.cat([torch.randperm(size, **random) for size in case.sizes])
        self._unseen = self.first_rows[-1]

    def draw(self) -> Tensor:
        ranks = zipf_ranks(self._universes, self._generator)
        return self._firsts + self._by_rank[self._firsts + ranks]

    def with_new_ids(self, rows: Tensor) -> Tensor:
        """Every tenth id becomes one that has never occurred, not even in this batch."""
        rows = rows.clone()
        first, self._unseen = self._unseen, self._unseen + len(rows[::10])
        rows[::10] = torch.arange(first, self._unseen, device=self.device)
        return rows

    def within_tables(self, rows: Tensor) -> Tensor:
        return rows - self._firsts

    def first_values(self, rows: Tensor) -> Tensor:
        columns = torch.arange(self.case.dim, device=self.device)
        return ((rows % 997)[:, None] - columns * 37 % 499 * 2) / 2e4

    def pages(self) -> Iterator[tuple[int, int, Tensor]]:
        """Yields a table, a place in it, and the row numbers from there on."""
        for table, size in enumerate(self.case.sizes):
            for place in range(0, size, 1 << 20):
                rows = torch.arange(place, min(place + (1 << 20), size), device=self.device)
                yield table, place, rows + self.first_rows[table]

    def joined(self, by_bag: Tensor) -> Tensor:
        """From (features * batch, dim) to (batch, features * dim)."""
        return torch.cat(by_bag.split(self.case.batch), dim=1)

    def by_bag(self, joined: Tensor) -> Tensor:
        return torch.cat(joined.split(self.case.dim, dim=1))

    def around_first_step(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The batch's output before and after a step on it, in tables that have had no other."""
        distinct, places = rows.unique(return_inverse=True)
        sums = torch.zeros(len(distinct), self.case.dim, dtype=torch.float64, device=self.device)
        sums.index_add_(0, places, self.gradient.double()[self._bags])
        if self.case.optimizer == "adam":
            sums /= sums.abs() + EPS
        elif self.case.optimizer == "rowwise":
            sums /= sums.square().mean(dim=1, keepdim=True).sqrt() + EPS

        def pooled(values: Tensor) -> Tensor:
            return torch.zeros_like(self.gradient).index_add_(0, self._bags, values[places])

        values = self.first_values(distinct)
        return pooled(values), pooled(values - LR * sums.float())
