"""A module as a checkpoint. What the C++ tables do not know of it is JSON in the metadata."""

import itertools
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar, TypeVar, get_args

import numpy as np
import torch

from emberkv import _core
from emberkv._checkpoint import Checkpointed, OnProgress, Path, Share, load_options, overrides
from emberkv._checks import name_of
from emberkv._device import current_stream, resolve_device
from emberkv._initializers import Initializer
from emberkv._optimizers import OPTIMIZERS, SGD, Optimizer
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
            optimizers = [config["optimizer"] for config in tables.values()]
            followed = [_followed(notes, *each) for each in zip(tables, optimizers, strict=True)]
            if not optimizer_state:
                for config in itertools.compress(tables.values(), followed):
                    config["optimizer"] = None
            shared = {name: info["embeddings"][name] for name in ("seed", "check_offsets")}
            shared["output_dtype"] = getattr(torch, notes.get("output_dtype", "float32"))
            arguments = cls._arguments(tables) | shared | layout | options
            if "Bag" in cls._KIND and "mode" not in arguments:
                raise TypeError(f"{path} does not say how this module pools: give mode=")
            made.append(cls(**arguments | {"device": device}))
            rules = made[0]._engine.rules
            # If there are more tables or fewer than were saved, the load says so.
            for number, optimizer in enumerate(optimizers[: len(rules.follows)]):
                if followed[number] and not options.keys() & {"optimizer", "tables"}:
                    rules.begin_following(number)  # It was made with room for the state.
                elif rules.follows[number] and optimizer_state:
                    rules.adopt(number, optimizer)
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

    def _load_from(self, path: str, options: _core.LoadOptions, merge: bool) -> None:
        engine, rules = self._engine, self._engine.rules
        info = _core.inspect(path).as_dict()
        if len(engine.configs) > 1:
            _check_names(path, info["tables"], [*engine.configs])
        wanted = self._optimizers_to_take(info, options)
        others = {t: each for t, each in wanted.items() if not _alike(each, rules.optimizers[t])}
        lossless = {t: each for t, each in others.items() if rules.can_adopt(t, each)}
        if lossless != others and not info["parent"] and not merge:
            return self._load_beside(path, options, wanted)
        notes = {}
        try:
            with self._trying(lossless):
                notes = _notes(_core.load_into(self._subject(), path, options).as_dict())
            engine.pending.drop()
        finally:  # A cancellation may be raised after the tables have changed.
            self._follow(notes)
        for table, optimizer in wanted.items():
            if _alike(optimizer, rules.optimizers[table]):
                rules.adopt(table, optimizer)

    def _optimizers_to_take(
        self, info: dict[str, Any], options: _core.LoadOptions
    ) -> dict[int, Optimizer]:
        """Tables that follow the user's optimizer take the saved state, of whatever kind."""
        follows = self._engine.rules.follows
        saved = [each for each in info["tables"] if options.table in (None, each["name"])]
        if not (options.optimizer_state and info["embeddings"] and len(saved) == len(follows)):
            return {}
        return {t: _instance(**each["optimizer"]) for t, each in enumerate(saved) if follows[t]}

    @contextmanager
    def _trying(self, optimizers: dict[int, Optimizer]) -> Iterator[None]:
        """Gives these to tables that have no state to lose, and takes them back on a failure."""
        engine, rules = self._engine, self._engine.rules
        before = {
            table: (rules.optimizers[table], engine.core.progress(table, engine.stream()))
            for table in optimizers
        }
        try:
            for table, optimizer in optimizers.items():
                rules.adopt(table, optimizer)
            yield
        except BaseException:
            for table, (optimizer, old) in before.items():
                now = engine.core.progress(table, engine.stream())
                if now.steps == 0:
                    rules.adopt(table, optimizer)
                    now.steps = old.steps
                    engine.core.restore_progress(table, now, engine.stream())
            raise

    def _load_beside(
        self, path: str, options: _core.LoadOptions, wanted: dict[int, Optimizer]
    ) -> None:
        """Fills new tables, so that a failure leaves the old ones their state."""
        engine, rules = self._engine, self._engine.rules
        optimizers = [wanted.get(table, own) for table, own in enumerate(rules.optimizers)]
        new = Engine(engine.configs, engine.shared, optimizers)
        for table, old in zip(new.tables, engine.tables, strict=True):
            table.reserve(old.capacity)
        notes = _notes(_core.load_into(_core.Subject(new.core), path, options).as_dict())
        engine.pending.drop()
        engine._adopt(new.core, new.shared)
        self._follow(notes)
        for number, optimizer in wanted.items():
            rules._install(number, optimizer, rules.rates()[number])
            rules._guessed.discard(number)
        rules.send_roles()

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


def _followed(notes: dict[str, Any], table: str, optimizer: Optimizer) -> bool:
    """Where the notes do not say, only the default optimizer was not asked for."""
    return table in notes["follows"] if "follows" in notes else optimizer == SGD()


def _alike(first: Optimizer, second: Optimizer) -> bool:
    """Whether their states mean the same."""
    starts = {np.float32(getattr(each, "initial_accumulator", 0)) for each in (first, second)}
    return type(first) is type(second) and len(starts) == 1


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
