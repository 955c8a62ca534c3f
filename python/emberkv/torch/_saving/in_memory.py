"""A module's tables for state_dict, pickles, copies and moves: a checkpoint in memory."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from emberkv import _core
from emberkv._checkpoint import Share, checkpoint_call, load_options
from emberkv.torch._saving import loading, state_format_1
from emberkv.torch._saving.archive import Part, pack, unpack
from emberkv.torch._training.engine import Engine
from emberkv.torch._training.gradient import RowGradient


def save(engine: Engine, share: Share | None = None) -> Tensor:
    """One moment's whole state. `share` says whose keys the engine has, if not its own rank's."""
    share = share or _share_of(engine)
    notes = loading.note_on_capacities(engine)
    metadata = json.dumps({"emberkv.torch": notes}) if notes else ""
    options = _core.SaveOptions(metadata, [*engine.configs], engine.stream())
    return pack(Part(share, *_save_to_memory(_core.Subject(engine.core), share, options)))


def _save_to_memory(subject: _core.Subject, share: Share, options: _core.SaveOptions) -> Any:
    try:
        with checkpoint_call():
            return _core.save_to_memory(subject, share._native(), options)
    except MemoryError as error:
        raise MemoryError(
            f"the tables are too large for a state_dict, a pickle or a copy: {error}. The module's "
            "save() streams them to a folder, and its load() or load_from() reads that"
        ) from None


def restore(engine: Engine, state: Any, share: Share | None = None) -> None:
    """Replaces all but the learning rates, or else raises and changes nothing."""
    share, parts = share or _share_of(engine), unpack(state)
    _check_coverage([part.share for part in parts], share)
    files = {name: file for part in parts for name, file in part.files.items()}
    checkpoint = _core.CheckpointInMemory("state", [part.manifest for part in parts], files)
    _check_settings(engine, _core.inspect(checkpoint.location()).as_dict()["tables"])

    rates, has_begun = engine.rules.rates(), []
    options = load_options(engine.stream(), share=share)
    try:
        with checkpoint_call():
            loading.load(engine, checkpoint.location(), options, lambda: has_begun.append(True))
    finally:  # Ctrl-C is raised once the tables have changed.
        if has_begun:
            _core.end_chain(engine.core)
        for table, rate in enumerate(rates):
            engine.rules.restore_rate(table, rate)


def restore_format_1(engine: Engine, entries: Mapping[str, Tensor]) -> None:
    before = [*map(type, engine.rules.optimizers)]
    restore(engine, save(*state_format_1.rebuild(engine, entries)))
    for table, optimizer in enumerate(engine.rules.optimizers):
        if type(optimizer) is not before[table]:
            engine.rules.settings_unknown.add(table)


def restore_pickled(engine: Engine, state: Tensor | Mapping[str, Tensor]) -> None:
    if isinstance(state, Tensor):
        return restore(engine, state)
    restore_format_1(engine, state)
    for table, name in enumerate(engine.configs):
        engine.rules.restore_rate(table, float(state[f"tables.{name}.lr"]))


def move(engine: Engine, device: str) -> None:
    """The old tables stay in use unless the new ones are complete."""
    configs = {
        name: config._using_store(origin=table._core.hand_over(engine.stream()))
        if config.store is not None
        else config
        for (name, config), table in zip(engine.configs.items(), engine.tables, strict=True)
    }
    moved = Engine(configs, replace(engine.shared, device=device), engine.rules.optimizers)
    moved.take_calendars(engine)
    if engine.has_stores:
        for number in range(len(configs)):
            _move_table(engine, moved, number)
    else:
        restore(moved, save(engine), _share_of(engine))
    gradient = engine.pending.gradient()
    engine.pending.drop("the module has moved to another device")
    engine.adopt(moved.core, moved.shared)
    engine.anchor.move(device)
    for table, rate in enumerate(engine.rules.rates()):
        engine.rules.restore_rate(table, rate)
    engine.rules.send_roles()
    if gradient is not None:
        engine.anchor.parameter.grad = RowGradient(gradient.scale, engine.torch_device)


def _move_table(old: Engine, new: Engine, number: int) -> None:
    """If it has a store, its ids are there already, and only its counters are left to move."""
    if old.tables[number]._has_store:
        new.core.restore_progress(number, old.core.progress(number, old.stream()), new.stream())
        new.core.set_table_seed(number, _core.table_seed(old.core, number), new.stream())
        return
    options = _core.SaveOptions("", [], old.stream())
    manifest, files = _save_to_memory(_core.Subject(old.core, number), Share(0, 1), options)
    checkpoint = _core.CheckpointInMemory("state", [manifest], files)
    subject = _core.Subject(new.core, number)
    with checkpoint_call():
        _core.load_into(subject, checkpoint.location(), load_options(new.stream()))


def fingerprint_of(state: Any) -> int:
    """Tells one state from another, and is the same for all ranks' parts of it."""
    part = unpack(state)[0]
    if part.share.count == 1:
        return zlib.crc32(part.manifest.encode())
    return zlib.crc32("".join(re.findall(r'"steps": \d+', part.manifest)).encode())


def overlap(first: Share, second: Share) -> bool:
    """Whether they may have a key in common."""
    return (
        first.index * second.count < (second.index + 1) * first.count
        and second.index * first.count < (first.index + 1) * second.count
    )


def _share_of(engine: Engine) -> Share:
    return Share(0, 1) if engine.ranks is None else engine.ranks.share


def _check_coverage(saved: list[Share], own: Share) -> None:
    """Rank 0's state, loaded on every rank, would lose all other keys without a word."""
    count = saved[0].count
    every = (Share(index, count) for index in range(count))
    if any(overlap(each, own) and each not in saved for each in every):
        raise ValueError(
            f"it is that of rank {saved[0].index} of {count}, but this is rank {own.index} of "
            f"{own.count}. To save all ranks together, use the module's save() or "
            "torch.distributed.checkpoint"
        )


def _check_settings(engine: Engine, saved: list[dict[str, Any]]) -> None:
    """A state must fit more exactly than a checkpoint."""
    names = [table["name"] for table in saved]
    if names != [*engine.configs]:
        raise ValueError(f"its tables are {names}, not {[*engine.configs]}")
    for number, table in enumerate(saved):
        theirs, own = table["admission_counters"], engine.core.admission_counters(number)
        resharded = engine.ranks is not None and (theirs > 0) == (own > 0)
        if theirs != own and not resharded:
            raise ValueError(
                f"its table {names[number]!r} has {theirs} admission counters, and this one {own}"
            )
