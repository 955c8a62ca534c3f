"""A module as a checkpoint. What the C++ tables do not know of it is JSON in the metadata."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, TypeVar, get_args

import numpy as np
import torch

from emberkv import _core
from emberkv._checkpoint import Checkpointed, OnProgress, Path, Share, load_options, overrides
from emberkv._device import current_stream, resolve_device
from emberkv._initializers import Initializer
from emberkv._optimizers import OPTIMIZERS
from emberkv.torch._engine import Engine
from emberkv.torch._optimizer import EmbeddingOptimizer

Module = TypeVar("Module", bound="CheckpointedModule")

_KINDS = OPTIMIZERS | {kind.__name__.lower(): kind for kind in get_args(Initializer)}


class CheckpointedModule(Checkpointed):
    _KIND: ClassVar[str]
    _engine: Engine
    optimizer: EmbeddingOptimizer

    @classmethod
    def load(
        cls: type[Module],
        path: Path,
        *,
        capacity: int | None = None,
        max_capacity: int | None = None,
        hbm_budget: int | None = None,
        track_changes: bool | None = None,
        share: Share | None = None,
        keep_highest: bool = False,
        optimizer_state: bool = True,
        table: str | None = None,
        progress: OnProgress | None = None,
        **options: Any,
    ) -> Module:
        """Makes a module that goes on exactly as the saved one would have.

        The arguments are load_from's and the constructor's, which replace what was saved. `device`
        and `allocator` are never taken from the checkpoint, and `seed` always is.
        """
        if "seed" in options:
            raise TypeError("load() takes no seed: the checkpoint has its own")
        if "tables" in options and {capacity, max_capacity, hbm_budget, track_changes} != {None}:
            raise TypeError("with tables=, give each table's sizes and options in its TableConfig")
        path = os.fspath(path)
        info = _core.inspect(path).as_dict()
        device = resolve_device(options.pop("device", torch.get_default_device()))
        saved = [each for each in info["tables"] if table in (None, each["name"])]
        notes = _notes(info)
        layout = cls._layout_from(notes, table)
        if len(options.get("tables", {})) > 1:
            _check_names(path, saved, [*options["tables"]])
        made: list[Module] = []

        def make(settings: list[dict[str, Any]]) -> _core.Embeddings:
            tables = {
                each["name"]: _table_config(own, each["dtype"])
                for each, own in zip(saved, settings, strict=True)
            }
            arguments = cls._arguments(tables) | info["embeddings"] | layout | options
            if "Bag" in cls._KIND and "mode" not in arguments:
                raise TypeError(f"{path} does not say how this module pools: give mode=")
            made.append(cls(**arguments | {"device": device}))
            return made[0]._engine.core

        stream = current_stream(device)
        how = load_options(stream, False, share, keep_highest, optimizer_state, table, progress)
        changes = overrides(capacity, max_capacity, hbm_budget, track_changes)
        _core.load_embeddings(path, make, how, changes)
        module = made[0]
        module._follow(notes)
        rates = [*module._engine.rates]
        for i, config in enumerate(module._engine.configs.values()):
            if np.float32(config.optimizer.lr) != np.float32(saved[i]["optimizer"]["lr"]):
                rates[i] = config.optimizer.lr  # The caller has asked for another.
        module._set_rates(rates)
        return module

    @classmethod
    def _layout_from(cls, notes: dict[str, Any], table: str | None) -> dict[str, Any]:
        """What the saved module's layout says of this one's."""
        layout: dict[str, Any] = notes.get("layout", {})
        if notes.get("module") != cls._KIND:
            shared = "Bag" in cls._KIND and "include_last_offset" in layout
            return {"include_last_offset": layout["include_last_offset"]} if shared else {}
        if table is None or "features" not in layout:
            return layout
        features = {name: its for name, its in layout["features"].items() if its == table}
        return layout | {"features": features}

    def _load_from(self, path: str, options: _core.LoadOptions) -> None:
        own = [*self._engine.configs]
        if len(own) > 1:
            _check_names(path, _core.inspect(path).as_dict()["tables"], own)
        notes = {}
        try:
            notes = _notes(_core.load_into(self._subject(), path, options).as_dict())
            self._engine.drop_gradients()
        finally:  # A cancellation may be raised after the tables have changed.
            self._follow(notes)

    def _follow(self, notes: dict[str, Any]) -> None:
        """Takes over the seed and the rates that a load has left in the tables.

        They hold float32, so a rate gets its other digits, which a scheduler needs, from elsewhere.
        """
        engine = self._engine
        seed, rates = _core.seed_and_rates(engine.core, engine.stream())
        engine.shared = replace(engine.shared, seed=seed)
        known = [*engine.rates, *notes.get("rates", [])]
        exact = {float(np.float32(rate)): rate for rate in known}
        self._set_rates([exact.get(rate, _as_typed(rate)) for rate in rates])

    def _set_rates(self, rates: Sequence[float]) -> None:
        for group, lr in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = lr

    def _labels(self) -> tuple[str, list[str]]:
        notes = {"module": self._KIND, "layout": self._layout(), "rates": self._engine.rates}
        return json.dumps({"emberkv.torch": notes}), [*self._engine.configs]

    def _subject(self) -> _core.Subject:
        return _core.Subject(self._engine.core)

    def _stream(self) -> int:
        return self._engine.stream()

    def _layout(self) -> dict[str, Any]:
        """The constructor's arguments that are not about tables."""
        return {}

    @classmethod
    def _arguments(cls, tables: dict[str, dict[str, Any]]) -> dict[str, Any]:
        """The constructor's arguments for these tables, each given as TableConfig's."""
        raise NotImplementedError


def _check_names(path: str, saved: list[dict[str, Any]], own: list[str]) -> None:
    """Tables go by position, on which their initial values depend. C++ names them so too."""
    names = [table["name"] for table in saved]
    if names not in (own, [*map(str, range(len(own)))]):
        raise _core.CheckpointError(f"{path}: its tables are {names}, not {own}")


def _notes(info: dict[str, Any]) -> dict[str, Any]:
    """Nothing, for a checkpoint that was imported or that C++ saved."""
    try:
        return dict(json.loads(info["metadata"])["emberkv.torch"])
    except (KeyError, TypeError, ValueError):
        return {}


def _table_config(settings: dict[str, Any], dtype: str) -> dict[str, Any]:
    grows = settings["max_capacity"] != settings["capacity"]
    return settings | {
        "max_capacity": settings["max_capacity"] if grows else None,
        "dtype": getattr(torch, dtype),
        "optimizer": _instance(**settings["optimizer"]),
        "initializer": _instance(**settings["initializer"]),
    }


def _instance(kind: str, **numbers: float) -> Any:
    """Makes an optimizer or an initializer from what a manifest says of it."""
    fields: dict[str, Any] = {}
    if "beta1" in numbers:
        fields["betas"] = (numbers.pop("beta1"), numbers.pop("beta2"))
    if "deviation" in numbers:
        numbers["std"] = numbers.pop("deviation")
    fields |= {name: _as_typed(number) for name, number in numbers.items()}
    return _KINDS[kind.replace("_", "")](**fields)


def _as_typed(single: float) -> float:
    """The shortest decimal with the same float32: 0.1, and not 0.10000000149."""
    return float(str(np.float32(single)))
