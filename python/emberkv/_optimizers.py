"""How a table's rows are updated. Only the rows that a step names are touched.

`weight_decay` adds that share of a row to its gradient, except under AdamW.
"""

from dataclasses import dataclass, field
from typing import Any, get_args

from emberkv import _core


@dataclass(frozen=True)
class SGD:
    lr: float = 0.01
    weight_decay: float = 0.0

    def _native(self) -> _core.Sgd:
        return _core.Sgd(self.lr, self.weight_decay)


@dataclass(frozen=True)
class Adagrad:
    lr: float = 0.01
    eps: float = 1e-10
    initial_accumulator: float = 0.0
    weight_decay: float = 0.0

    def _native(self) -> _core.Adagrad:
        return _core.Adagrad(self.lr, self.eps, self.initial_accumulator, self.weight_decay)


@dataclass(frozen=True)
class RowwiseAdagrad(Adagrad):
    """Keeps one accumulator for a whole row."""

    def _native(self) -> _core.RowwiseAdagrad:
        return _core.RowwiseAdagrad(super()._native())


@dataclass(frozen=True)
class Adam:
    """As torch.optim.SparseAdam: the bias correction goes by the table's count of steps.

    `eps_after_correction` adds eps where torch.optim.Adam does.
    """

    lr: float = 0.001
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    eps_after_correction: bool = False

    def _native(self) -> _core.Adam:
        settings = self.lr, *self.betas, self.eps, self.weight_decay, self.eps_after_correction
        return _core.Adam(*settings)


@dataclass(frozen=True)
class AdamW(Adam):
    """As torch.optim.AdamW: shrinks a row by lr * weight_decay before Adam's update."""

    weight_decay: float = 0.01
    eps_after_correction: bool = field(default=False, init=False, repr=False)  # It always does.

    def _native(self) -> _core.AdamW:
        return _core.AdamW(super()._native())


@dataclass(frozen=True)
class Ftrl:
    """FTRL-Proximal."""

    lr: float = 0.01
    beta: float = 0.0
    l1: float = 0.0
    l2: float = 0.0
    initial_accumulator: float = 0.0

    def _native(self) -> _core.Ftrl:
        return _core.Ftrl(self.lr, self.beta, self.l1, self.l2, self.initial_accumulator)


Optimizer = SGD | Adagrad | RowwiseAdagrad | Adam | AdamW | Ftrl

OPTIMIZERS: dict[str, Any] = {kind.__name__.lower(): kind for kind in get_args(Optimizer)}


def state_dim(optimizer: Optimizer, dim: int) -> int:
    """Floats of state for each row."""
    return _core.state_dim(optimizer._native(), dim)
