"""A module as a checkpoint. What the C++ tables do not know of it is JSON in the metadata."""

import itertools
import json
import os
from dataclasses import replace
from typing import Any, ClassVar, TypeVar, get_args

import numpy as np
import torch

from emberkv import _core
from emberkv._checkpoint import Checkpointed, OnProgress, Path, Share, load_options, overrides
from emberkv._checks import name_of
from emberkv._device import current_stream, resolve_device
from emberkv._initializers import Initializer
from emberkv._optimizers import OPTIMIZERS, SGD
from emberkv.torch._engine import Engine

Module = TypeVar("Module", bound="CheckpointedModule")

_KINDS = OPTIMIZERS | {kind.__name__.lower(): kind for kind in get_args(Initializer)}


class CheckpointedModule(Checkpointed):
    _KIND: ClassVar[str]
    _engine: Engine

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

        The arguments are load_from's and the constructor's, which replace what was saved. `device`,
        `allocator` and `accumulate` are never taken from the checkpoint, and `seed` always is.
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
            shared = {name: info["embeddings"][name] for name in ("seed", "check_offsets")}
            shared["output_dtype"] = getattr(torch, notes.get("output_dtype", "float32"))
            arguments = cls._arguments(tables) | shared | layout | options
            if "Bag" in cls._KIND and "mode" not in arguments:
                raise TypeError(f"{path} does not say how this module pools: give mode=")
            made.append(cls(**arguments | {"device": device}))
            rules = made[0]._engine.rules
            for number, (name, config) in enumerate(tables.items()):
                # Where the notes do not say, only the default optimizer was not asked for.
                default = config["optimizer"] == SGD()
                followed = name in notes["follows"] if "follows" in notes else default
                if followed and not options.keys() & {"optimizer", "tables"}:
                    rules.begin_following(number)
                elif rules.follows[number] and optimizer_state:
                    rules.adopt(number, config["optimizer"])
            return made[0]._engine.core

        stream = current_stream(device)
        how = load_options(stream, False, share, keep_highest, optimizer_state, table, progress)
        changes = overrides(capacity, max_capacity, hbm_budget, track_changes)
        _core.load_embeddings(path, make, how, changes)
        module = made[0]
        module._follow(notes)
        for number, config in enumerate(module._engine.configs.values()):
            asked, lr = config.optimizer, saved[number]["optimizer"]["lr"]
            if asked is not None and np.float32(asked.lr) != np.float32(lr):
                module._engine.rules.restore_rate(number, asked.lr)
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
        engine = self._engine
        saved = _core.inspect(path).as_dict()["tables"]
        if len(engine.configs) > 1:
            _check_names(path, saved, [*engine.configs])
        if options.optimizer_state:
            self._make_room_for_state(
                [t for t in saved if options.table in (None, t["name"])], options
            )
        notes = {}
        try:
            notes = _notes(_core.load_into(self._subject(), path, options).as_dict())
            engine.pending.drop()
        finally:  # A cancellation may be raised after the tables have changed.
            self._follow(notes)

    def _make_room_for_state(self, saved: list[dict[str, Any]], options: _core.LoadOptions) -> None:
        """Tables that follow an optimizer take the saved kind, where that loses nothing.

        The load may still fail, so those that have the state of another kind are left to refuse it.
        """
        rules = self._engine.rules
        if len(saved) != len(rules.follows) or not all(each.get("optimizer") for each in saved):
            return
        optimizers = [_instance(**each["optimizer"]) for each in saved]
        if all(rules.follows) and {*map(type, optimizers)} == {SGD} != {
            *map(type, rules.optimizers)
        }:
            options.optimizer_state = False  # They were saved before they had any.
            return
        for number, optimizer in enumerate(optimizers):
            if rules.follows[number] and rules.can_adopt(number, optimizer):
                rules.adopt(number, optimizer)

    def _follow(self, notes: dict[str, Any]) -> None:
        """Takes over the seed and the rates that a load has left in the tables.

        They hold float32, so a rate gets its other digits, which a scheduler needs, from elsewhere.
        """
        engine = self._engine
        seed, rates = _core.seed_and_rates(engine.core, engine.stream())
        engine.shared = replace(engine.shared, seed=seed)
        known = [*engine.rules.rates(), *notes.get("rates", [])]
        exact = {float(np.float32(rate)): rate for rate in known}
        for number, rate in enumerate(rates):
            engine.rules.restore_rate(number, exact.get(rate, _as_typed(rate)))

    def _saving(
        self, path: Path, kind: _core.Kind
    ) -> tuple[_core.Subject, str, _core.Kind, _core.SaveOptions]:
        self._engine.check_before_saving()
        return super()._saving(path, kind)

    def _labels(self) -> tuple[str, list[str]]:
        engine = self._engine
        notes = {
            "module": self._KIND,
            "layout": self._layout(),
            "rates": engine.rules.rates(),
            "follows": [*itertools.compress(engine.configs, engine.rules.follows)],
            "output_dtype": name_of(engine.shared.output_dtype),
        }
        return json.dumps({"emberkv.torch": notes}), [*engine.configs]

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
    if numbers.pop("eps_after_correction", None):
        fields["eps_after_correction"] = True
    if "deviation" in numbers:
        numbers["std"] = numbers.pop("deviation")
    fields |= {name: _as_typed(number) for name, number in numbers.items()}
    return _KINDS[kind.replace("_", "")](**fields)


def _as_typed(single: float) -> float:
    """The shortest decimal with the same float32: 0.1, and not 0.10000000149."""
    return float(str(np.float32(single)))
