"""What a new id's row starts as. It depends only on the seed, the table, the id and the column."""

from dataclasses import dataclass

from emberkv import _core


@dataclass(frozen=True)
class Uniform:
    low: float = -0.05
    high: float = 0.05

    def _native(self) -> _core.Uniform:
        return _core.Uniform(self.low, self.high)


@dataclass(frozen=True)
class Normal:
    mean: float = 0.0
    std: float = 1.0

    def _native(self) -> _core.Normal:
        return _core.Normal(self.mean, self.std)


@dataclass(frozen=True)
class TruncatedNormal:
    """A Normal without what lies outside [low, high]."""

    mean: float = 0.0
    std: float = 1.0
    low: float = -2.0
    high: float = 2.0

    def _native(self) -> _core.TruncatedNormal:
        return _core.TruncatedNormal(self.mean, self.std, self.low, self.high)


@dataclass(frozen=True)
class Constant:
    value: float = 0.0

    def _native(self) -> _core.Constant:
        return _core.Constant(self.value)


Initializer = Uniform | Normal | TruncatedNormal | Constant
