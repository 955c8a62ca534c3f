"""A module's tables as a flat dict of CPU tensors. docs/pytorch.md specifies the entries.

Users store these. Change FORMAT with any change to them, and keep reading the older ones.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from emberkv import _core
from emberkv._arrays import lend
from emberkv._checks import check_dtype, check_flat, check_shape, name_of
from emberkv._hash_table import HashTable, rows_in_page
from emberkv._optimizers import OPTIMIZERS, Optimizer, state_dim

if TYPE_CHECKING:
    from emberkv.torch._engine import Engine

FORMAT = 1

_COUNTS = ("steps", "clock", "uses_since_decay", "epoch", "counted_since_halving")
_BY_KEY = ("keys", "rows", "scores", "optimizer_state")
_OF_TABLE = (*_BY_KEY, *_COUNTS, "admission_counts", "capacity", "lr", "optimizer", "policy")


def entry_names(engine: Engine) -> list[str]:
    return ["format", "seed"] + [
        f"tables.{table}.{entry}" for table in engine.configs for entry in _OF_TABLE
    ]


def save(engine: Engine) -> dict[str, Tensor]:
    state = {"format": _unsigned(FORMAT), "seed": _unsigned(engine.shared.seed)}
    for number, name in enumerate(engine.configs):
        entries = _save_rows(engine, number) | _save_progress(engine, number)
        entries |= _labels(engine, number, engine.rules.optimizers[number])
        state |= {f"tables.{name}.{entry}": tensor for entry, tensor in entries.items()}
    return state


def check_format(state: Mapping[str, Tensor]) -> None:
    if "format" in state and int(state["format"]) != FORMAT:
        raise ValueError(f"format is {int(state['format'])}, and this emberkv reads {FORMAT}")


def check(engine: Engine, state: Mapping[str, Tensor]) -> None:
    """Raises unless restore() can take this state, which has every entry."""
    for name, tensor in state.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    _check_entry("seed", state["seed"], torch.int64, ())
    for number, name in enumerate(engine.configs):
        try:
            _check_table(engine, number, _entries_of(state, name))
        except (TypeError, ValueError) as error:
            raise ValueError(f"tables.{name}.{error}") from None


def restore(engine: Engine, state: Mapping[str, Tensor]) -> None:
    for table, name in zip(engine.tables, engine.configs, strict=True):  # Before any changes.
        table.reserve(min(_value(state[f"tables.{name}.capacity"]), table.max_capacity))
    for number, name in enumerate(engine.configs):  # This too may run out of memory.
        optimizer = _optimizer_for(engine, number, _entries_of(state, name))
        engine.rules.expect_state_of(number, optimizer)
    engine.set_seed(_value(state["seed"]))
    engine.pending.drop()
    for number, name in enumerate(engine.configs):
        entries = _entries_of(state, name)
        _restore_rows(engine, number, entries)
        _restore_progress(engine, number, entries)


# Keys, and what each of them has. These pass through the device a page at a time.


def _save_rows(engine: Engine, number: int) -> dict[str, Tensor]:
    table = engine.tables[number]
    saved = {
        name: torch.empty(shape, dtype=dtype, device="cpu")
        for name, (dtype, shape) in _row_layout(
            table, len(table), engine.core.state_dim(number)
        ).items()
    }
    first = 0
    for keys, rows, scores in table.export_pages():
        state = keys.new_empty((len(keys), engine.core.state_dim(number)), dtype=torch.float32)
        engine.core.find_state(number, lend(keys), lend(state), engine.stream())
        for name, page in zip(_BY_KEY, (keys, rows, scores, state), strict=True):
            saved[name][first : first + len(keys)] = page
        first += len(keys)
    return saved | {"capacity": _unsigned(table.capacity)}


def _restore_rows(engine: Engine, number: int, entries: Mapping[str, Tensor]) -> None:
    table = engine.tables[number]

    def pages(*names: str) -> Iterator[list[Tensor]]:
        split = [entries[name].split(rows_in_page(table.dim)) for name in names]
        for page in zip(*split, strict=True):
            yield [part.to(engine.device).contiguous() for part in page]

    table.clear()
    for keys, rows, scores in pages("keys", "rows", "scores"):
        table.insert_or_assign(keys, rows, scores if table.policy == "custom" else None)
    # Only now, because an insert may halve the counts that are there.
    for keys, scores, state in pages("keys", "scores", "optimizer_state"):
        engine.core.restore_state(number, lend(keys), lend(scores), lend(state), engine.stream())


def _row_layout(
    table: HashTable, size: int, floats_of_state: int
) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
    return {
        "keys": (torch.int64, (size,)),
        "rows": (table.dtype, (size, table.dim)),
        "scores": (torch.int64, (size,)),
        "optimizer_state": (torch.float32, (size, floats_of_state)),
    }


# What the table has as a whole.


def _save_progress(engine: Engine, number: int) -> dict[str, Tensor]:
    progress = engine.core.progress(number, engine.stream())
    return {name: _unsigned(getattr(progress, name)) for name in _COUNTS} | {
        "admission_counts": torch.tensor(progress.admission_counts.view("int16"), device="cpu"),
        "lr": torch.tensor(engine.rules.rates()[number], dtype=torch.float64, device="cpu"),
    }


def _restore_progress(engine: Engine, number: int, entries: Mapping[str, Tensor]) -> None:
    progress = _core.Progress()
    for name in _COUNTS:
        setattr(progress, name, _value(entries[name]))
    progress.admission_counts = entries["admission_counts"].numpy(force=True).view("uint16")
    engine.core.restore_progress(number, progress, engine.stream())
    engine.rules.restore_rate(number, float(entries["lr"]))


def _optimizer_for(engine: Engine, number: int, entries: Mapping[str, Tensor]) -> Optimizer:
    """A table that follows the user's optimizer takes the state of any kind."""
    own = engine.rules.optimizers[number]
    kind = OPTIMIZERS.get(bytes(entries["optimizer"].tolist()).decode().lower(), type(own))
    return kind() if engine.rules.follows[number] and kind is not type(own) else own


def _labels(engine: Engine, number: int, optimizer: Optimizer) -> dict[str, Tensor]:
    """What the optimizer state and the scores mean, spelled in bytes."""
    labels = {"optimizer": type(optimizer).__name__, "policy": engine.tables[number].policy}
    return {
        name: torch.tensor([*text.encode()], dtype=torch.uint8, device="cpu")
        for name, text in labels.items()
    }


# Checks.


def _check_table(engine: Engine, number: int, entries: Mapping[str, Tensor]) -> None:
    table, optimizer = engine.tables[number], _optimizer_for(engine, number, entries)
    for name, label in _labels(engine, number, optimizer).items():
        saved, own = bytes(entries[name].tolist()).decode(), bytes(label.tolist()).decode()
        if saved != own:
            raise ValueError(f"{name} is {saved}, but this table's is {own}")

    keys = entries["keys"]
    check_flat("keys", keys)
    counters = engine.core.progress(number, engine.stream()).admission_counts.size
    layout = _row_layout(table, len(keys), state_dim(optimizer, table.dim))
    layout |= dict.fromkeys((*_COUNTS, "capacity"), (torch.int64, ()))
    layout |= {"admission_counts": (torch.int16, (counters,)), "lr": (torch.float64, ())}
    for name, (dtype, shape) in layout.items():
        _check_entry(name, entries[name], dtype, shape)

    room = table.max_capacity
    if len(keys) > room:
        raise ValueError(f"keys has {len(keys)} ids, but this table holds at most {room}")
    if len(keys.unique()) != len(keys):
        raise ValueError("keys has an id more than once")
    if not 0 <= entries["lr"] <= torch.finfo(torch.float32).max:
        raise ValueError(f"lr must be finite and not negative, not {float(entries['lr'])}")
    if entries["clock"] == 0:
        raise ValueError("clock is 0, but a clock starts at 1")
    if _value(entries["epoch"]) >= 2**32:
        raise ValueError(f"epoch must be below 2**32, not {_value(entries['epoch'])}")


def _check_entry(name: str, tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    check_dtype(name, tensor, [name_of(dtype)])
    check_shape(name, tensor, shape)


def _entries_of(state: Mapping[str, Tensor], table: str) -> dict[str, Tensor]:
    return {entry: state[f"tables.{table}.{entry}"] for entry in _OF_TABLE}


def _unsigned(value: int) -> Tensor:
    """The same bits in a signed type: PyTorch cannot unpickle its wider unsigned ones."""
    return torch.tensor((value + 2**63) % 2**64 - 2**63, device="cpu")


def _value(unsigned: Tensor) -> int:
    return int(unsigned) % 2**64
