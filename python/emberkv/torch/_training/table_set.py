"""The C++ Embeddings behind one module, with their settings and their device."""

import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from emberkv import _core
from emberkv._checks import check_integer
from emberkv._device import current_stream, resolve_device
from emberkv._exit import check_at_exit, report_at_exit
from emberkv._hash_table import HashTable
from emberkv._optimizers import Optimizer
from emberkv._prefetch import Prefetcher
from emberkv.torch._call import Call, NativeInputs
from emberkv.torch._config import ModuleConfig, TableConfig
from emberkv.torch._ranks import Ranks
from emberkv.torch._training.anchor import Anchor


class TableSet:
    """Stays the same object while its `core` is made anew, as for another device.

    Attributes:
        ranks: Those that share the tables of a sharded module.
        promised: How many ids each table must be able to hold, on all ranks together.
        under_ddp: Whether the latest training forward ran inside DistributedDataParallel.
    """

    def __init__(
        self,
        configs: dict[str, TableConfig],
        shared: ModuleConfig,
        optimizers: Sequence[Optimizer],
        parameter: nn.Parameter | None,
    ) -> None:
        shared = replace(shared, device=resolve_device(shared.device))
        self.configs = {name: config._as_given() for name, config in configs.items()}
        self.has_stores = any(each.store is not None for each in configs.values())
        self.can_prefetch = self.has_stores or any(
            each.hbm_budget is not None for each in configs.values()
        )
        self.ranks: Ranks | None = None
        self.under_ddp = False
        self.tables = [HashTable.__new__(HashTable) for _ in configs]
        self.adopt(_make_core(configs, shared, optimizers), shared)
        self.promised = [table.max_capacity for table in self.tables]
        self.anchor = Anchor(self.device, parameter)

    def adopt(self, core: _core.Embeddings, shared: ModuleConfig) -> None:
        """Also points the handles that users may hold at the new tables."""
        device = str(shared.device)
        for number, config in enumerate(self.configs.values()):
            table = core.table(number, config._element_type())
            self.tables[number]._attach(table, device, config.dtype)
        self.core = core
        self.shared = shared
        self.device = device
        self.torch_device = torch.device(device)
        self._prefetcher = Prefetcher(device)
        self.input_for = NativeInputs(lambda columns: core.layout(columns, False))
        self._last_check = _LastCheck(core, device) if device != "cpu" else None

    def take_calendars(self, old: "TableSet") -> None:
        """For new tables that will take the place of others, whose epochs the program has set."""
        for table, other in zip(self.tables, old.tables, strict=True):
            table._core.take_calendar(other._core, old.stream(), self.stream())

    def stream(self) -> int:
        return current_stream(self.device)

    def numel(self) -> int:
        """That of the dense weights which the tables stand for."""
        ranks = 1 if self.ranks is None else self.ranks.count
        return ranks * sum([table.capacity * table.dim for table in self.tables])

    def check_has_all(self, what: str, way_out: str) -> None:
        if self.ranks is not None and self.ranks.count > 1:
            raise RuntimeError(f"no rank of a sharded module has all of its {what}. {way_out}")

    def configs_for_copy(self) -> dict[str, TableConfig]:
        """A store serves one table, so a copy gets none."""
        return {
            name: config._without_store(self.core.admission_counters(number))
            for number, (name, config) in enumerate(self.configs.items())
        }

    def prefetch(self, call: Call) -> None:
        if self.can_prefetch:
            self.prefetch_input(self.input_for(call), [feature.ids for feature in call.features])

    def prefetch_input(self, input: _core.Input, ids: Sequence[Tensor]) -> None:
        self._prefetcher.run(ids, partial(self.core.prefetch, input))
        self.core.lookup(_core.Input.listed([]), [], self.stream())


class _LastCheck:
    """A GPU reports bad offsets in a later call, and the last batch has none."""

    def __init__(self, core: _core.Embeddings, device: str) -> None:
        self.device = device
        self.run = weakref.finalize(self, _report_bad_offsets, core)
        self.run.atexit = False  # type: ignore[misc]
        _last_checks.add(self)


_last_checks: weakref.WeakSet[_LastCheck] = weakref.WeakSet()


def _report_bad_offsets(core: _core.Embeddings) -> None:
    try:
        core.check_when_idle()
    except ValueError as error:
        report_at_exit(error)


def _check_last_batches() -> None:
    for check in [*_last_checks]:
        torch.cuda.synchronize(check.device)
        check.run()


check_at_exit(_check_last_batches)


def _make_core(
    configs: dict[str, TableConfig], shared: ModuleConfig, optimizers: Sequence[Optimizer]
) -> _core.Embeddings:
    tables = [
        config._native(config._options(shared), optimizer)
        for config, optimizer in zip(configs.values(), optimizers, strict=True)
    ]
    seed = check_integer("seed", shared.seed)
    return _core.make_embeddings(tables, _core.EmbeddingOptions(seed, False, shared.check_offsets))
