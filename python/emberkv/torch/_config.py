"""What is chosen once: for each table of a module, and for the module as a whole."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any

import torch

from emberkv import _core
from emberkv._checks import check_choice, check_integer, name_of
from emberkv._initializers import Initializer, Uniform
from emberkv._optimizers import Optimizer
from emberkv._options import AllocatorName, Policy, native_options
from emberkv._store import Store, StoreUse

LFU_HALF_LIFE = _core.Options().lfu_half_life
_ROW_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
OUTPUT_DTYPES = (*_ROW_DTYPES, torch.float64)


@dataclass(frozen=True)
class TableConfig:
    """One embedding table.

    Args:
        capacity: How many ids the table holds.
        dim: Elements in an embedding.
        optimizer: The table's own optimizer, such as emberkv.RowwiseAdagrad(lr=0.1). By
            default it follows the optimizer that holds the module's parameter.
        initializer: Such as emberkv.Normal(std=0.01).
        padding_idx: An id that is left out of bags, and is never inserted or trained.
        policy: Which ids a full table evicts. Under "custom", training brings a score for each id.
        max_capacity: If given, the table grows to this before it evicts anything.
        dtype: Of the stored rows: float32, or float16 or bfloat16 with stochastic rounding.
        admit_after: An id gets a row once training has seen it this often.
        admission_counters: How many 2-byte counters keep those counts; 0 leaves it to the table.
        track_changes: Lets save_delta() tell what has changed, for 32 bytes an id.
        track_age: Records the epoch of each id's last use, for 4 bytes an id, so that the table's
            set_epoch() and expire() work under every policy.
        hbm_budget: The most bytes of rows, padding and optimizer state to keep in GPU memory. The
            rest are in pinned host memory. A state of one float a row stays outside the budget.
        store: Such as emberkv.DiskStore(path). It takes the ids that the table has no room for, so
            that they train as in a table with room for all. Calls then wait, and cannot be captured
            in a CUDA graph.
        hash_seed: Keeps outsiders from choosing ids that collide; 0 draws one at random. It changes
            no result.
        lfu_half_life: Under "lfu", counts halve after this many times `capacity` uses; 0 is never.
    """

    capacity: int
    dim: int
    _: KW_ONLY
    optimizer: Optimizer | None = None
    initializer: Initializer = field(default_factory=Uniform)
    padding_idx: int | None = None
    policy: Policy = "lru"
    max_capacity: int | None = None
    dtype: torch.dtype = torch.float32
    admit_after: int = 1
    admission_counters: int = 0
    track_changes: bool = False
    track_age: bool = False
    hbm_budget: int | None = None
    store: Store | None = field(default=None, repr=False, compare=False)
    hash_seed: int = field(default=0, repr=False)
    lfu_half_life: int = LFU_HALF_LIFE

    def _using_store(self, **how: Any) -> "TableConfig":
        """Takes the fields of StoreUse."""
        return replace(self, store=StoreUse.of(self.store, **how))

    def _as_given(self) -> "TableConfig":
        return replace(self, store=self.store.store) if isinstance(self.store, StoreUse) else self

    def _without_store(self, admission_counters: int) -> "TableConfig":
        """For a copy of the table, which has to hold all the ids itself."""
        if self.store is None:
            return self
        most, counters = _core.max_capacity, admission_counters
        return replace(self, store=None, max_capacity=most, admission_counters=counters)

    def _options(self, shared: "ModuleConfig") -> _core.Options:
        given = {each.name: getattr(self, each.name) for each in fields(self)} | vars(shared)
        return native_options(given | {"threads": threads_or_torchs(shared.threads)})

    def _element_type(self) -> _core.ElementType:
        check_dtype("dtype", self.dtype, _ROW_DTYPES)
        return _core.ElementType[name_of(self.dtype)]

    def _native(self, options: _core.Options, optimizer: Optimizer) -> _core.EmbeddingTable:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must be like emberkv.SGD(), not {optimizer!r}")
        if (padding := self.padding_idx) is not None:
            padding = check_integer("padding_idx", padding, least=-(2**63), bits=63)
        if not isinstance(self.initializer, Initializer):
            raise TypeError(f"initializer must be like emberkv.Normal(), not {self.initializer!r}")
        return _core.EmbeddingTable(
            options,
            self._element_type(),
            self.initializer._native(),
            optimizer._native(),
            check_integer("admit_after", self.admit_after, least=1, bits=16),
            check_integer("admission_counters", self.admission_counters),
            padding,
        )


@dataclass(frozen=True, kw_only=True)
class ModuleConfig:
    """What all tables of a module share. Embedding's docstring explains it."""

    device: str | torch.device
    seed: int
    accumulate: bool = True
    output_dtype: torch.dtype = torch.float32
    check_offsets: bool = False
    allocator: AllocatorName = "torch"
    threads: int | None = None

    @staticmethod
    def among(arguments: Mapping[str, Any]) -> "ModuleConfig":
        """Picks its fields from a constructor's arguments, and fills in the defaults."""
        own = pick(ModuleConfig, arguments)
        check_dtype("output_dtype", own["output_dtype"], OUTPUT_DTYPES)
        if own["device"] is None:
            default = torch.get_default_device()
            own["device"] = "cpu" if default.type == "meta" else default  # As a loader makes it.
        if own["seed"] is None:
            own["seed"] = int(torch.randint(2**63 - 1, (), device="cpu"))
        return ModuleConfig(**own)


def check_tables(tables: Mapping[str, TableConfig]) -> None:
    if not tables or not all(isinstance(table, TableConfig) for table in tables.values()):
        raise TypeError("tables must map one name or more to a TableConfig each")
    for name in tables:
        if not isinstance(name, str):
            raise TypeError(f"a table's name must be a string, not {name!r}")
        name.encode()  # A checkpoint has it in UTF-8.


def pick(config: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {each.name: arguments[each.name] for each in fields(config) if each.name in arguments}


def check_dtype(name: str, dtype: torch.dtype, choices: tuple[torch.dtype, ...]) -> None:
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"{name} must be a torch.dtype, not {dtype!r}")
    check_choice(name, name_of(dtype), [*map(name_of, choices)])


def threads_or_torchs(threads: int | None) -> int:
    return min(torch.get_num_threads(), _core.thread_limit()) if threads is None else threads
