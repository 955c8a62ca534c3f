"""Loads a checkpoint into a module's tables, and keeps what Python knows of them in step."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, get_args

import numpy as np

from emberkv import _core
from emberkv._initializers import Initializer
from emberkv._optimizers import OPTIMIZERS, Optimizer
from emberkv.torch._config import TableConfig
from emberkv.torch._training.engine import Engine

Info = dict[str, Any]
Fill = Callable[[_core.Embeddings], Info]

_KINDS = OPTIMIZERS | {kind.__name__.lower(): kind for kind in get_args(Initializer)}


def load(
    engine: Engine,
    location: _core.Location,
    options: _core.LoadOptions,
    before_change: Callable[[], None] | None = None,
) -> None:
    """If `before_change` raises, as if anything before it does, the tables stay as they were."""
    info = _core.inspect(location).as_dict()
    only = _only_table(engine, options.table)
    wanted = _optimizers_to_take(engine, info, options, only)

    def fill(core: _core.Embeddings) -> Info:
        subject = _core.Subject(core, only)
        return notes_of(_core.load_into(subject, location, options, before_change).as_dict())

    replaces_all = not info["parent"] and not options.merge and only is None
    try:
        _load_as_configured(engine, fill, wanted, replaces_all)
    except _core.CheckpointError as error:
        larger = _configs_to_hold(engine, info) if replaces_all else engine.configs
        if "needs room for" not in str(error) or larger == engine.configs or engine.has_stores:
            raise
        _load_into_new_tables(engine, fill, wanted, larger)


def _load_as_configured(
    engine: Engine, fill: Fill, wanted: dict[int, Optimizer], replaces_all: bool
) -> None:
    rules = engine.rules
    others = {t: each for t, each in wanted.items() if not _alike(each, rules.optimizers[t])}
    lossless = {t: each for t, each in others.items() if rules.can_adopt(t, each)}
    if lossless != others and replaces_all:
        if engine.has_stores:  # New tables could not have them too.
            raise ValueError(
                "its optimizer's state is of another kind than this module's. A module with a "
                "store must drop its own first, with reset_optimizer_state()"
            )
        return _load_into_new_tables(engine, fill, wanted, engine.configs)
    notes = {}
    try:
        with _trying(engine, lossless):
            notes = fill(engine.core)
        engine.pending.drop()
    finally:  # A cancellation may be raised after the tables have changed.
        sync_seed_and_rates(engine, notes)
    for table, optimizer in wanted.items():
        if _alike(optimizer, rules.optimizers[table]):
            rules.adopt(table, optimizer)


def promised_in(info: Info) -> list[int]:
    """The capacities that the saved tables were asked to have."""
    promised: list[int] = notes_of(info).get("promised", [])
    return promised or [table["max_capacity"] for table in info["tables"]]


def note_on_capacities(engine: Engine) -> Info:
    as_made = engine.promised == [table.max_capacity for table in engine.tables]
    return {} if as_made and engine.ranks is None else {"promised": engine.promised}


def _configs_to_hold(engine: Engine, info: Info) -> dict[str, TableConfig]:
    """Each rank's table has a margin, so a full one holds more ids than it was asked to.

    A table that was asked for as many must still take them all, on any number of ranks.
    """
    if len(info["tables"]) != len(engine.configs):
        return engine.configs
    configs, ranks = dict(engine.configs), 1 if engine.ranks is None else engine.ranks.count
    for (name, config), table, theirs, own in zip(
        engine.configs.items(), info["tables"], promised_in(info), engine.promised, strict=True
    ):
        needed = _core.capacity_of_share(table["max_capacity"], ranks)
        if theirs <= own and needed > (config.max_capacity or config.capacity):
            changed = {"max_capacity" if config.max_capacity else "capacity": needed}
            configs[name] = replace(config, **changed)  # type: ignore[arg-type]
    return configs


def sync_seed_and_rates(engine: Engine, notes: Info) -> None:
    """Takes over the seed and the rates that a load has left in the tables.

    They hold float32, so a rate gets its other digits, which a scheduler needs, from elsewhere.
    """
    seed, rates = _core.seed_and_rates(engine.core, engine.stream())
    engine.shared = replace(engine.shared, seed=seed)
    known = [*engine.rules.rates(), *notes.get("rates", [])]
    exact = {float(np.float32(rate)): rate for rate in known}
    for number, rate in enumerate(rates):
        engine.rules.restore_rate(number, exact.get(rate, _shortest_decimal(rate)))


def notes_of(info: Info) -> Info:
    """Nothing, for a checkpoint that was imported or that C++ saved."""
    try:
        return dict(json.loads(info["metadata"])["emberkv.torch"])
    except (KeyError, TypeError, ValueError):
        return {}


def instance(kind: str, **numbers: float) -> Any:
    """Makes an optimizer or an initializer from what a manifest says of it."""
    fields: dict[str, Any] = {}
    if "beta1" in numbers:
        fields["betas"] = (numbers.pop("beta1"), numbers.pop("beta2"))
    if numbers.pop("eps_after_correction", None):
        fields["eps_after_correction"] = True
    if "deviation" in numbers:
        numbers["std"] = numbers.pop("deviation")
    fields |= {name: _shortest_decimal(number) for name, number in numbers.items()}
    return _KINDS[kind.replace("_", "")](**fields)


def _only_table(engine: Engine, name: str | None) -> int | None:
    """Which of several tables a load is for."""
    names = [*engine.configs]
    if name is None or len(names) == 1:
        return None
    if name not in names:
        raise ValueError(f"table is {name!r}, but this module has only {names}")
    return names.index(name)


def _optimizers_to_take(
    engine: Engine, info: Info, options: _core.LoadOptions, only: int | None
) -> dict[int, Optimizer]:
    """Tables that follow the user's optimizer take the saved state, of whatever kind."""
    own = range(len(engine.configs)) if only is None else [only]
    saved = [each for each in info["tables"] if options.table in (None, each["name"])]
    if not (options.optimizer_state and info["embeddings"] and len(saved) == len(own)):
        return {}
    pairs = zip(own, saved, strict=True)
    return {t: instance(**each["optimizer"]) for t, each in pairs if engine.rules.follows[t]}


@contextmanager
def _trying(engine: Engine, optimizers: dict[int, Optimizer]) -> Iterator[None]:
    """Gives these to tables that have no state to lose, and takes them back on a failure."""
    rules = engine.rules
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


def _load_into_new_tables(
    engine: Engine, fill: Fill, wanted: dict[int, Optimizer], configs: dict[str, TableConfig]
) -> None:
    """Fills new tables, so that a failure leaves the old ones their state."""
    rules = engine.rules
    optimizers = [wanted.get(table, own) for table, own in enumerate(rules.optimizers)]
    new = Engine(configs, engine.shared, optimizers)
    new.take_calendars(engine)
    for table, old in zip(new.tables, engine.tables, strict=True):
        table.reserve(old.capacity)
    notes = fill(new.core)
    engine.pending.drop()
    engine.configs = configs
    engine.adopt(new.core, new.shared)
    sync_seed_and_rates(engine, notes)
    for number, optimizer in wanted.items():
        rules.install(number, optimizer, rules.rates()[number])
        rules.settings_unknown.discard(number)
    rules.send_roles()


def _alike(first: Optimizer, second: Optimizer) -> bool:
    """Whether their states mean the same."""
    starts = {np.float32(getattr(each, "initial_accumulator", 0)) for each in (first, second)}
    return type(first) is type(second) and len(starts) == 1


def _shortest_decimal(single: float) -> float:
    """The shortest decimal with the same float32: 0.1, and not 0.10000000149."""
    return float(str(np.float32(single)))
