"""Reads format 1 of state_dict, which had a tensor for each thing that a table holds."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from emberkv import _core
from emberkv._arrays import as_buffer
from emberkv._checkpoint import Share
from emberkv._checks import check_dtype, check_flat, check_shape, name_of
from emberkv._entries import rows_in_page
from emberkv._optimizers import OPTIMIZERS, Optimizer, state_dim
from emberkv.torch._training.engine import Engine

_COUNTS = ("steps", "clock", "uses_since_decay", "epoch", "counted_since_halving")
_BY_KEY = ("keys", "rows", "scores", "optimizer_state")
_OF_TABLE = (*_BY_KEY, *_COUNTS, "admission_counts", "capacity", "lr", "optimizer", "policy")


def entry_names(engine: Engine) -> list[str]:
    """Only a sharded module's state has the last."""
    of_tables = [f"tables.{table}.{entry}" for table in engine.configs for entry in _OF_TABLE]
    return ["format", "seed", *of_tables, "share"]


def rebuild(like: Engine, state: Mapping[str, Tensor]) -> tuple[Engine, Share]:
    """Returns tables on the CPU that hold the state, and whose share that is."""
    _check(like, state)
    saved = [_entries_of(state, name) for name in like.configs]
    configs = {
        name: replace(config, hbm_budget=None, track_changes=False, track_age=False)
        for name, config in like.configs_for_copy().items()
    }
    optimizers = [_optimizer_for(like, number, entries) for number, entries in enumerate(saved)]
    shared = replace(like.shared, device="cpu", seed=_value(state["seed"]))
    engine = Engine(configs, shared, optimizers)
    for number, entries in enumerate(saved):
        _restore_rows(engine, number, entries)
        progress = _core.Progress()
        for name in _COUNTS:
            setattr(progress, name, _value(entries[name]))
        progress.admission_counts = entries["admission_counts"].numpy(force=True).view("uint16")
        engine.core.restore_progress(number, progress, 0)
    return engine, Share(*state["share"].tolist()) if "share" in state else Share(0, 1)


def _restore_rows(engine: Engine, number: int, entries: Mapping[str, Tensor]) -> None:
    table = engine.tables[number]

    def pages(*names: str) -> Iterator[list[Tensor]]:
        split = [entries[name].split(rows_in_page(table.dim)) for name in names]
        for page in zip(*split, strict=True):
            yield [part.cpu().contiguous() for part in page]

    table.reserve(min(_value(entries["capacity"]), table.max_capacity))
    for keys, rows, scores in pages("keys", "rows", "scores"):
        table.insert_or_assign(keys, rows, scores if table.policy == "custom" else None)
    # Only now, because an insert may halve the counts that are there.
    for keys, scores, state in pages("keys", "scores", "optimizer_state"):
        engine.core.restore_state(number, as_buffer(keys), as_buffer(scores), as_buffer(state), 0)


def _optimizer_for(engine: Engine, number: int, entries: Mapping[str, Tensor]) -> Optimizer:
    """A table that follows the user's optimizer takes the state of any kind."""
    own = engine.rules.optimizers[number]
    kind = OPTIMIZERS.get(_text(entries["optimizer"]).lower(), type(own))
    return kind() if engine.rules.follows[number] and kind is not type(own) else own


def _check(engine: Engine, state: Mapping[str, Tensor]) -> None:
    if missing := [name for name in entry_names(engine)[:-1] if name not in state]:
        raise ValueError(f"the tables cannot be loaded without {', '.join(missing)}")
    for name, tensor in state.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if int(state["format"]) != 1:
        raise ValueError(f"format is {int(state['format'])}, but only format 1 has that entry")
    _check_entry("seed", state["seed"], torch.int64, ())
    for number, name in enumerate(engine.configs):
        try:
            _check_table(engine, number, _entries_of(state, name))
        except (TypeError, ValueError) as error:
            raise ValueError(f"tables.{name}.{error}") from None


def _check_table(engine: Engine, number: int, entries: Mapping[str, Tensor]) -> None:
    table, optimizer = engine.tables[number], _optimizer_for(engine, number, entries)
    for name, own in {"optimizer": type(optimizer).__name__, "policy": table.policy}.items():
        if _text(entries[name]) != own:
            raise ValueError(f"{name} is {_text(entries[name])}, but this table's is {own}")

    keys = entries["keys"]
    check_flat("keys", keys)
    layout: dict[str, tuple[torch.dtype, tuple[int, ...]]] = {
        "keys": (torch.int64, (len(keys),)),
        "rows": (table.dtype, (len(keys), table.dim)),
        "scores": (torch.int64, (len(keys),)),
        "optimizer_state": (torch.float32, (len(keys), state_dim(optimizer, table.dim))),
        "admission_counts": (torch.int16, (engine.core.admission_counters(number),)),
    }
    layout |= dict.fromkeys((*_COUNTS, "capacity"), (torch.int64, ()))
    for name, (dtype, shape) in layout.items():
        _check_entry(name, entries[name], dtype, shape)

    if not table._has_room_for(len(keys)):
        room = table.max_capacity
        raise ValueError(f"keys has {len(keys)} ids, but this table holds at most {room}")
    if len(keys.unique()) != len(keys):
        raise ValueError("keys has an id more than once")
    if _value(entries["epoch"]) >= 2**32:
        raise ValueError(f"epoch must be below 2**32, not {_value(entries['epoch'])}")


def _check_entry(name: str, tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    check_dtype(name, tensor, [name_of(dtype)])
    check_shape(name, tensor, shape)


def _entries_of(state: Mapping[str, Tensor], table: str) -> dict[str, Tensor]:
    return {entry: state[f"tables.{table}.{entry}"] for entry in _OF_TABLE}


def _text(spelled: Tensor) -> str:
    return bytes(spelled.tolist()).decode()


def _value(unsigned: Tensor) -> int:
    """It was stored as the same bits in a signed type."""
    return int(unsigned) % 2**64
