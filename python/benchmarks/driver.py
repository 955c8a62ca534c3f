"""What the training benchmark asks of a system."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from workload import Workload

# Adam's first step is the sign of a sum, which rounding can change.
_TOLERATED_SHARE = 1e-4


class WrongResultError(Exception):
    pass


class Driver(ABC):
    """One way to call one system's tables. Several drivers may share them."""

    name: str
    capturable = True

    def __init__(self, work: Workload, module: nn.Module, pooled: bool) -> None:
        self.work, self.module, self.pooled = work, module, pooled
        self.gradient: Any = work.joined(work.gradient) if pooled else work.gradient

    @abstractmethod
    def ids(self, rows: Tensor) -> Tensor:
        """What the system calls these rows."""

    def batch(self, ids: Tensor) -> Any:
        """The input of `forward`, which refers to `ids` and does not copy them."""
        return ids

    def forward(self, batch: Any) -> Any:
        return self.module(batch)

    def update(self) -> None:  # noqa: B027  Some systems do it in backward.
        pass

    def step(self, batch: Any) -> Any:
        output = self.forward(batch)
        torch.autograd.backward(output, self.gradient)
        self.update()
        return output

    def by_bag(self, output: Any) -> Tensor:
        return self.work.by_bag(output) if self.pooled else output.flatten(0, -2)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.module.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self.module.train()

    def read(self, rows: Tensor) -> Tensor:
        with self.evaluating():
            return self.by_bag(self.forward(self.batch(self.ids(rows))))

    def check_first_step(self, rows: Tensor, before: Tensor, after: Tensor) -> None:
        # Nothing is read beforehand, because FBGEMM's Adam counts every forward as a step.
        output = self.step(self.batch(self.ids(rows)))
        check_close("the first step's output", self.by_bag(output).detach(), before)
        check_close("the output after the first step", self.read(rows), after)


def check_close(what: str, actual: Tensor, expected: Tensor) -> None:
    wrong = actual.isclose(expected, rtol=1e-4, atol=1e-4).logical_not().count_nonzero().item()
    if wrong > _TOLERATED_SHARE * expected.numel():
        raise WrongResultError(f"{wrong} of {expected.numel()} elements are wrong in {what}")
