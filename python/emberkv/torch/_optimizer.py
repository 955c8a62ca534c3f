"""Shows a module's tables to learning-rate schedulers, GradScaler and training loops."""

from collections.abc import Callable
from typing import Any

import torch

from emberkv.torch._engine import Engine


class _TableGroup(dict[str, Any]):
    """A param group that sends a new rate to its table at once, so that CUDA graphs follow it."""

    def __init__(self, engine: Engine, table: int, name: str) -> None:
        super().__init__(params=[] if table else [engine.scale], name=name, lr=engine.rates[table])
        self._engine = engine
        self._table = table

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "lr":
            value = float(value)
            self._engine.set_lr(self._table, value)
        super().__setitem__(key, value)

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value


class EmbeddingOptimizer(torch.optim.Optimizer):
    """A module's `optimizer`, with a param group for each table. Only a group's "lr" can change.

    By default backward has already updated the rows, so step() and zero_grad() have nothing to do.
    Under `accumulate=True`, step() makes one update from all backwards since the last.
    """

    # Has GradScaler call step() every time. The tables skip an overflow without the host waiting.
    _step_supports_amp_scaling = True

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        groups = [_TableGroup(engine, table, name) for table, name in enumerate(engine.configs)]
        super().__init__(groups, {"lr": engine.rates[0]})
        if not engine.shared.accumulate:
            self._opt_called = True  # Or a scheduler would warn of a missing step().

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if self._engine.shared.accumulate:
            self._engine.step(getattr(self, "grad_scale", None))
        elif hasattr(self, "grad_scale"):
            raise RuntimeError(
                "a GradScaler needs accumulate=True: backward has applied the scaled gradients"
            )
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._engine.drop_gradients()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not isinstance(param_group, _TableGroup):
            raise ValueError("this optimizer updates only its tables: give others their own")
        self.param_groups.append(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the rates, and what schedulers keep beside them. The rest is the module's."""
        saved = {group["name"]: group for group in state_dict["param_groups"]}
        if saved.keys() != self._engine.configs.keys():
            raise ValueError(f"state_dict is for tables {[*saved]}, not {[*self._engine.configs]}")
        for group in self.param_groups:
            group.update(saved[group["name"]], params=group["params"])

    def __reduce__(self) -> tuple[Any, ...]:
        return EmbeddingOptimizer, (self._engine,), self.state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.load_state_dict(state)
