"""Each table's optimizer: its own, or the one that it follows."""

from __future__ import annotations

import weakref
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor

from emberkv._device import capturing
from emberkv._optimizers import SGD, Optimizer
from emberkv.torch._training.following import LACKING, translate
from emberkv.torch._training.holders import group_of
from emberkv.torch._training.table_set import TableSet

_SETTINGS = ("lr", "weight_decay", "betas", "eps", "beta", "l1", "l2")  # That a group can change.
OWN_RATE = -1.0

_SET_IN_TWO_PLACES = (
    "the settings of an EmberKV module's own optimizer were changed, but its tables follow the "
    "optimizer that holds its parameter. Change or schedule that one, or make the tables with "
    "optimizer= to give them an optimizer of their own"
)


class TableGroup(dict[str, Any]):
    """A param group that sends a new setting to its table at once, for CUDA graphs to follow."""

    def __init__(self, rules: Rules, table: int, **entries: Any) -> None:
        super().__init__(entries)
        self._rules = weakref.ref(rules)
        self._table = table

    def __setitem__(self, key: str, value: Any) -> None:
        value = float(value) if key == "lr" else value
        if (rules := self._rules()) and (key not in self or self[key] != value):
            rules.change(self._table, key, value)
        super().__setitem__(key, value)

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Rules:
    """`optimizers` has each table's kind and settings, and `groups` also its current rate."""

    def __init__(self, table_set: TableSet, optimizers: list[Optimizer]) -> None:
        self._table_set = weakref.proxy(table_set)
        self.optimizers = optimizers
        self.follows = [config.optimizer is None for config in table_set.configs.values()]
        self.frozen = [False] * len(optimizers)
        self.groups = [
            TableGroup(self, table, params=[] if table else [table_set.anchor.parameter], name=name)
            for table, name in enumerate(table_set.configs)
        ]
        for table, optimizer in enumerate(optimizers):
            self._sync_group(table, optimizer.lr)
        self._followed: Optimizer | None = None
        self._followed_rate: float | None = None
        self._holder: weakref.ref[torch.optim.Optimizer] | None = None
        self._tuned = False  # Whether the user has changed the group of a table that follows.
        self.settings_unknown: set[int] = set()  # Tables whose state came without its settings.
        self.send_roles()

    def rates(self) -> list[float]:
        return [group["lr"] for group in self.groups]

    def restore_rate(self, table: int, lr: float) -> None:
        self._table_set.core.set_lr(table, lr, self._table_set.stream())
        dict.__setitem__(self.groups[table], "lr", lr)
        self._followed_rate = None

    def restore_group(self, table: int, saved: dict[str, Any]) -> None:
        """A table that follows takes only what schedulers keep, and the rate."""
        group = self.groups[table]
        self.restore_rate(table, float(saved["lr"]))
        for key, value in saved.items():
            if key not in ("params", "lr") and not (key in _SETTINGS and self.follows[table]):
                group[key] = value

    def change(self, table: int, key: str, value: Any) -> None:
        optimizer = self.optimizers[table]
        if key not in self.groups[table] and key in (*_SETTINGS, *LACKING) and value:
            raise ValueError(f"this table's {type(optimizer).__name__} has no {key}")
        if key == "initial_accumulator":
            raise ValueError("initial_accumulator is part of the rows' state, and cannot change")
        if key not in _SETTINGS or key not in self.groups[table]:
            return
        if self.follows[table] and self._holder is not None and self._holder() is not None:
            raise RuntimeError(_SET_IN_TWO_PLACES)
        if key == "lr":
            self.restore_rate(table, value)
        else:
            self._set(table, replace(optimizer, **{key: value}))
        self._tuned |= self.follows[table]
        self._followed = None

    # Roles.

    def begin_following(self, table: int) -> None:
        configs, name = self._table_set.configs, self.groups[table]["name"]
        configs[name] = replace(configs[name], optimizer=None)
        self.follows[table] = True
        self.send_roles()

    def send_roles(self) -> None:
        for table, role in enumerate(zip(self.follows, self.frozen, strict=True)):
            self._table_set.core.set_role(table, *role, self._table_set.stream())
        self._followers = [
            table
            for table, follows in enumerate(self.follows)
            if follows and not self.frozen[table]
        ]
        self._followed = self._followed_rate = None

    # Following.

    def set_holder(self, optimizer: torch.optim.Optimizer) -> None:
        self._holder = weakref.ref(optimizer)

    def rate_of_own_step(self) -> float | Tensor:
        holder = self._holder() if self._holder is not None and self._followers else None
        group = holder and group_of(holder, self._table_set.anchor.parameter)
        return self.follow(holder, group) if holder and group else OWN_RATE

    def follow(self, optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> float | Tensor:
        """Gives the tables that follow it its settings, and returns its rate."""
        if not self._followers:
            return OWN_RATE
        if self._tuned:
            raise RuntimeError(_SET_IN_TWO_PLACES)
        self.set_holder(optimizer)
        wanted = translate(optimizer, group)
        if wanted != self._followed:
            self._switch_to(wanted)
        lr = group["lr"]
        if isinstance(lr, Tensor) and lr.is_cuda:  # A graph's replay follows it.
            return lr.detach().to(self._table_set.device, torch.float32)
        if not (lr := float(lr)) >= 0:
            raise ValueError(f"the optimizer's lr is {lr}")
        if lr != self._followed_rate:
            self._followed_rate = lr
            for table in self._followers:
                dict.__setitem__(self.groups[table], "lr", lr)
        return lr

    def _switch_to(self, wanted: Optimizer) -> None:
        for table in self._followers:
            if not self.can_adopt(table, wanted):
                raise RuntimeError(
                    f"the rows of table {self.groups[table]['name']!r} have the state of "
                    f"{self.optimizers[table]}, and {wanted} cannot go on from it. To start "
                    "afresh, call the module's reset_optimizer_state()"
                )
        for table in self._followers:
            try:
                self.adopt(table, wanted)
            except MemoryError as error:
                way_out = "A table that is made with optimizer= is not copied to add its state"
                raise MemoryError(f"{error}. {way_out}") from None
        self._followed = wanted

    def can_adopt(self, table: int, wanted: Optimizer) -> bool:
        """Whether no state would be lost."""
        if self._state_is_compatible(table, wanted) or type(self.optimizers[table]) is SGD:
            return True
        steps: int = self._table_set.core.progress(table, self._table_set.stream()).steps
        return steps == 0

    def adopt(self, table: int, wanted: Optimizer) -> None:
        if self._state_is_compatible(table, wanted):
            self._set(table, wanted)
        else:
            self.reset(table, wanted)
        self.settings_unknown.discard(table)

    def reset(self, table: int, optimizer: Optimizer) -> None:
        table_set = self._table_set
        if capturing(table_set.device):
            raise RuntimeError(
                "a table makes its optimizer's state in its first step, which a CUDA graph cannot "
                "capture: run one step first"
            )
        lr = self.groups[table]["lr"]
        table_set.core.reset_optimizer(table, optimizer._native(), table_set.stream())
        self.install(table, optimizer, lr)

    def _state_is_compatible(self, table: int, wanted: Optimizer) -> bool:
        own = self.optimizers[table]
        firsts = {getattr(each, "initial_accumulator", 0) for each in (own, wanted)}
        return type(own) is type(wanted) and (len(firsts) == 1 or table in self.settings_unknown)

    def _set(self, table: int, optimizer: Optimizer) -> None:
        if optimizer != self.optimizers[table]:
            self._table_set.core.set_optimizer(table, optimizer._native(), self._table_set.stream())
            self.install(table, optimizer, self.groups[table]["lr"])

    def install(self, table: int, optimizer: Optimizer, lr: float) -> None:
        self.optimizers[table] = optimizer
        self._followed = None
        self._sync_group(table, lr)
        self.restore_rate(table, lr)

    def _sync_group(self, table: int, lr: float) -> None:
        group, optimizer = self.groups[table], self.optimizers[table]
        for key in _SETTINGS:
            group.pop(key, None)
        own = {each.name: getattr(optimizer, each.name) for each in fields(optimizer)}
        dict.update(group, {key: own[key] for key in _SETTINGS if key in own}, lr=lr)
