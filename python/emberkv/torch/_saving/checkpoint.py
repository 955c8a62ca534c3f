"""A module as a checkpoint. What the C++ tables do not know of it is JSON in the metadata."""

import copy
import itertools
import os
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch

from emberkv import _core
from emberkv._checkpoint import Checkpointed, OnProgress, Path, Share, load_options, overrides
from emberkv._checks import check_choice, name_of
from emberkv._device import current_stream, resolve_device
from emberkv._optimizers import SGD, Optimizer
from emberkv._store import Store, StoreUse
from emberkv.torch._config import check_tables
from emberkv.torch._saving import loading
from emberkv.torch._saving.loading import instance, notes_of
from emberkv.torch._training.engine import Engine

Module = TypeVar("Module", bound="CheckpointedModule")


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
        track_age: bool | None = None,
        store: Store | Mapping[str, Store] | None = None,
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
        `store` is for all tables, or for each by name. A table that had a store and gets none holds
        all its ids itself, and grows rather than evict.
        """
        if "seed" in options:
            raise TypeError("load() takes no seed: the checkpoint has its own")
        changed = capacity, max_capacity, hbm_budget, track_changes, track_age
        if "tables" in options and any(each is not None for each in (*changed, store)):
            raise TypeError("with tables=, give each table's sizes and options in its TableConfig")
        path = os.fspath(path)
        info = _core.inspect(path).as_dict()
        if not info["embeddings"]:
            raise _core.CheckpointError(
                f"{path}: it has no optimizer. Make the module and call its load_from(), or give "
                "--optimizer to `emberkv import`"
            )
        device = resolve_device(options.pop("device", torch.get_default_device()))
        saved = [each for each in info["tables"] if table in (None, each["name"])]
        notes = notes_of(info)
        layout = cls._layout_from(notes, table)
        if "tables" in options and table is None:
            _check_names(path, info, [*options["tables"]])
        stores = _stores_for([each["name"] for each in saved], store, options.get("tables"))
        made: list[Module] = []

        def make(settings: list[dict[str, Any]]) -> _core.Embeddings:
            origins = [own.pop("store_origin") for own in settings]
            tables = {
                each["name"]: _table_config(own, each["dtype"], StoreUse.of(use, origin=origin))
                for each, own, use, origin in zip(saved, settings, stores, origins, strict=True)
            }
            if "tables" in options:
                options["tables"] = _going_on_from(origins, options["tables"])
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
        # The load sizes a table by whether it has a store. It is make() that opens them.
        unopened = [use.store._native() if use else None for use in stores]
        _core.load_embeddings(path, make, how, overrides(*changed, unopened))
        module = made[0]
        if capacity is None and max_capacity is None and table is None and "tables" not in options:
            module._engine.promised = loading.promised_in(info)
        loading.sync_seed_and_rates(module._engine, notes)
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

    def _load_from(
        self, path: str, options: _core.LoadOptions, before_change: Callable[[], None] | None = None
    ) -> None:
        if options.table is None and "Collection" in self._KIND:
            _check_names(path, _core.inspect(path).as_dict(), [*self._engine.configs])
        loading.load(self._engine, _core.Location(path), options, before_change)

    def _check_before_saving(self) -> None:
        self._engine.check_before_saving()

    def _labels(self) -> tuple[dict[str, Any], list[str]]:
        engine = self._engine
        notes = {
            "module": self._KIND,
            "layout": self._layout(),
            "rates": engine.rules.rates(),
            "follows": [*itertools.compress(engine.configs, engine.rules.follows)],
            "output_dtype": name_of(engine.shared.output_dtype),
            **loading.note_on_capacities(engine),
        }
        if self._has_own_forward():
            notes["subclass"] = type(self).__name__
        return {"emberkv.torch": notes}, [*engine.configs]

    def _has_own_forward(self) -> bool:
        """Such as that of a subclass which scales the rows."""
        forward = self.forward  # type: ignore[attr-defined]
        return not str(getattr(forward, "__module__", "")).startswith("emberkv.")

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


def _check_names(path: str, info: dict[str, Any], own: list[str]) -> None:
    """C++ names tables by their position, and a module with one table calls it "table"."""
    names = [table["name"] for table in info["tables"]]
    unnamed = ["table"] if len(own) == 1 and "Collection" not in _kind_of(info) else None
    if names not in (own, [*map(str, range(len(own)))], unnamed):
        raise _core.CheckpointError(
            f"{path}: its tables are {names}, not {own}. To load one of them, name it with table="
        )


def _kind_of(info: dict[str, Any]) -> str:
    return str(notes_of(info).get("module"))


def _followed(notes: dict[str, Any], table: str, optimizer: Optimizer) -> bool:
    """Where the notes do not say, only the default optimizer was not asked for."""
    return table in notes["follows"] if "follows" in notes else optimizer == SGD()


def _stores_for(names: list[str], store: Any, tables: Any) -> list[StoreUse | None]:
    """One for each of the saved tables that are to be loaded."""
    if tables is not None:
        check_tables(tables)
        given = [table.store for table in tables.values()]
        return [*map(StoreUse.of, given + [None] * len(names))][: len(names)]
    if not isinstance(store, Mapping):
        return [StoreUse.of(store)] * len(names)
    for name in store:
        check_choice("a table in store", name, names)
    return [StoreUse.of(store.get(name)) for name in names]


def _going_on_from(origins: list[_core.StoreOrigin], tables: Any) -> Any:
    """Lets the user's own configs take the stores of the saved tables."""
    changed = copy.copy(tables) if isinstance(tables, dict) else dict(tables)
    for name, origin in zip(tables, origins, strict=False):
        changed[name] = tables[name]._using_store(origin=origin)
    return changed


def _table_config(settings: dict[str, Any], dtype: str, store: StoreUse | None) -> dict[str, Any]:
    grows = settings["max_capacity"] != settings["capacity"]
    return settings | {
        "max_capacity": settings["max_capacity"] if grows else None,
        "dtype": getattr(torch, dtype),
        "store": store,
        "optimizer": instance(**settings["optimizer"]),
        "initializer": instance(**settings["initializer"]),
    }
