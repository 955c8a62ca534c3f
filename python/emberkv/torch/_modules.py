"""The modules that have one table."""

from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from emberkv._checks import check_choice, check_integer
from emberkv._hash_table import HashTable
from emberkv._initializers import Initializer, Uniform
from emberkv._optimizers import Optimizer
from emberkv._options import AllocatorName, Policy
from emberkv._store import Store
from emberkv.torch._base import TablesModule
from emberkv.torch._call import KEEP, Call
from emberkv.torch._collections import EmbeddingBagCollection  # noqa: F401  Pickles of format 1.
from emberkv.torch._config import LFU_HALF_LIFE, ModuleConfig, TableConfig, pick
from emberkv.torch._features import FeatureReader

Module = TypeVar("Module", bound="_OneTable")

_UNIFORM = Uniform()


class _OneTable(TablesModule):
    def __init__(self, arguments: dict[str, Any]) -> None:
        """`arguments` are those of a subclass's constructor, by name."""
        config = TableConfig(**pick(TableConfig, arguments))
        super().__init__({"table": config}, ModuleConfig.among(arguments))

    @classmethod
    def from_pretrained(
        cls: type[Module], keys: Any, rows: Any = None, *, freeze: bool = True, **options: Any
    ) -> Module:
        """Makes a module that has these rows.

        Args:
            keys: An id for each row. Given the rows alone, as in PyTorch, their ids are 0, 1, 2...
                and a negative `padding_idx` counts from the end.
            rows: A matrix, whose device the table gets. If its dtype has 16 bits, the table and the
                outputs get that too.
            freeze: As in PyTorch, the rows train only if this is False.
            options: The constructor's. Without a `capacity` the table starts full, and grows to 16
                times that, or to 2**24 ids, before it evicts any.
        """
        if isinstance(rows, bool):  # PyTorch's second argument.
            rows, freeze = None, rows
        if rows is None:
            keys, rows = torch.arange(len(keys)), keys
            if (padding := options.get("padding_idx")) is not None:
                padding = check_integer("padding_idx", padding, least=-len(keys))
                options["padding_idx"] = padding + len(keys) if padding < 0 else padding
        keys, rows = torch.as_tensor(keys), torch.as_tensor(rows).detach()
        if rows.ndim != 2 or keys.shape != rows.shape[:1]:
            shapes = f"{tuple(keys.shape)} and {tuple(rows.shape)}"
            raise ValueError(f"keys and rows must have the shapes (n,) and (n, dim), not {shapes}")
        if len(keys.unique()) < len(keys):
            raise ValueError("keys has an id more than once")
        defaults: dict[str, Any] = {"dim": rows.shape[1], "device": rows.device}
        if rows.dtype in (torch.float16, torch.bfloat16):
            defaults["dtype"] = defaults["output_dtype"] = rows.dtype
        if "capacity" not in options:
            room = min(max(16 * len(keys), 2**24), max(len(keys), 2**31))
            defaults |= {"capacity": max(len(keys), 1), "max_capacity": room}
        module = cls(**defaults | options)
        module._set_rows(keys, rows)
        return module.requires_grad_(not freeze)

    def _set_rows(self, keys: Tensor, rows: Tensor) -> None:
        table = self.table
        if not table._has_room_for(len(keys)):
            raise ValueError(
                f"there are {len(keys)} keys, but the capacity is {table.max_capacity}"
            )
        table.reserve(min(len(keys), table.max_capacity))
        table.clear()
        table._core.forget_epoch(table._stream())
        for some_keys, some_rows in zip(keys.split(1 << 16), rows.split(1 << 16), strict=True):
            on_device = some_keys.to(table.device)
            scores = torch.zeros_like(on_device) if table.policy == "custom" else None
            table.insert_or_assign(on_device, some_rows.to(table.device, table.dtype), scores)
        self._engine.note_rows_replaced()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Also takes the state of its torch.nn twin, also from among its own entries."""
        if prefix + "weight" not in state_dict:
            return super()._load_from_state_dict(state_dict, prefix, *rest)
        rows, room = state_dict[prefix + "weight"].detach(), self.table.max_capacity
        if rows.shape[1:] == (self.config.dim,) and self.table._has_room_for(len(rows)):
            return self._set_rows(torch.arange(len(rows)), rows)
        errors = rest[-1]
        errors.append(
            f"{prefix}weight has the shape {tuple(rows.shape)}, but the table holds {room} rows "
            f"of dim {self.config.dim}"
        )

    @classmethod
    def _arguments(cls, tables: dict[str, dict[str, Any]]) -> dict[str, Any]:
        if len(tables) > 1:
            raise ValueError(f"the checkpoint has the tables {[*tables]}: choose one with table=")
        [table] = tables.values()
        return table

    @property
    def table(self) -> HashTable:
        """The embeddings, to read or change. A key inserted here has fresh optimizer state."""
        return self._engine.tables[0]

    @property
    def config(self) -> TableConfig:
        return self._engine.configs["table"]

    @property
    def num_embeddings(self) -> int:
        return self.config.capacity

    @property
    def embedding_dim(self) -> int:
        return self.config.dim

    @property
    def padding_idx(self) -> int | None:
        return self.config.padding_idx

    def prefetch(self, ids: Tensor, *unused: Any, **also_unused: Any) -> None:
        """Takes the arguments of a coming forward, and starts to fetch its rows."""
        feature = self._readers["table"].sequence(self._engine.torch_device, False, ids)
        self._engine.prefetch(Call([feature]))

    def _lay_out(self, mode: str = "none", include_last_offset: bool = False) -> None:  # type: ignore[override]
        reader = FeatureReader(0, self.config.dim, self.config.policy, mode, include_last_offset)
        self._readers = {"table": reader}

    def _look_up(self, *arguments: Any) -> Tensor:
        purpose = self._purpose()
        feature = self._readers["table"].read(
            self._engine.torch_device, purpose >= KEEP, *arguments
        )
        return self._embed(Call([feature]), purpose)[0]

    def extra_repr(self) -> str:
        config = self.config
        chosen = {"optimizer": config.optimizer, "padding_idx": config.padding_idx}
        shown = [f", {name}={value}" for name, value in chosen.items() if value is not None]
        return f"{config.capacity}, {config.dim}{''.join(shown)}"


class Embedding(_OneTable):
    """Like nn.Embedding, for any 64-bit ids.

    Args:
        capacity: How many ids the table holds.
        dim: Elements in an embedding.
        padding_idx: An id that is never inserted or trained, and reads zeros unless it was given
            a row. Training pins such a row, so that it is never evicted or expired. A negative
            one is that id, and does not count from the end.
        sparse: Has no effect, as the gradient is always sparse.
        optimizer: The table's own optimizer, such as emberkv.RowwiseAdagrad(lr=0.1). By
            default it follows the optimizer that holds the module's parameter.
        initializer: Such as emberkv.Normal(std=0.01).
        policy, max_capacity, dtype, admit_after, admission_counters, track_changes, track_age,
            hbm_budget, store, hash_seed, lfu_half_life: See TableConfig.
        device: "cpu", "cuda" or "cuda:N"; by default PyTorch's default device.
        seed: For initializers and stochastic rounding; by default drawn from PyTorch's generator.
        accumulate: False makes forward insert and backward update at once, as in TorchRec. Nothing
            that is done to `.grad` then reaches the rows, and no optimizer is followed.
        output_dtype: float32, float16, bfloat16 or float64. Sums are taken in float32.
        check_offsets: On a GPU, bad offsets give NaN and make a later call raise. This makes the
            call itself wait, and raise.
        allocator: GPU memory comes from PyTorch's caching allocator, or with "cuda" from
            cudaMallocAsync.
        threads: The most that a call uses on the CPU; by default torch.get_num_threads(), within
            the process's limits.
    """

    _KIND = "Embedding"

    def __init__(
        self,
        capacity: int,
        dim: int,
        padding_idx: int | None = None,
        *,
        sparse: bool = True,
        optimizer: Optimizer | None = None,
        initializer: Initializer = _UNIFORM,
        policy: Policy = "lru",
        max_capacity: int | None = None,
        dtype: torch.dtype = torch.float32,
        admit_after: int = 1,
        admission_counters: int = 0,
        track_changes: bool = False,
        track_age: bool = False,
        hbm_budget: int | None = None,
        store: Store | None = None,
        hash_seed: int = 0,
        lfu_half_life: int = LFU_HALF_LIFE,
        device: str | torch.device | None = None,
        seed: int | None = None,
        accumulate: bool = True,
        output_dtype: torch.dtype = torch.float32,
        check_offsets: bool = False,
        allocator: AllocatorName = "torch",
        threads: int | None = None,
    ) -> None:
        super().__init__(locals().copy())
        self._lay_out()

    def forward(self, ids: Tensor, scores: Tensor | None = None) -> Tensor:
        """Returns the shape (*ids.shape, dim). `scores` are for policy="custom"."""
        output = self._look_up(ids, scores)
        return output if ids.ndim == 1 else output.view(*ids.shape, output.shape[1])

    def _layout_of(self, readers: dict[str, Any]) -> dict[str, Any]:
        return {}


class EmbeddingBag(_OneTable):
    """Like nn.EmbeddingBag, for any 64-bit ids.

    Args:
        mode: Whether a bag gives the sum or the mean of its rows.
        include_last_offset: Whether `offsets` ends with the number of ids.
        padding_idx: An id that is left out of its bag, and of the bag's mean.

    The other arguments are Embedding's.
    """

    _KIND = "EmbeddingBag"

    def __init__(
        self,
        capacity: int,
        dim: int,
        *,
        mode: Literal["sum", "mean"] = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        sparse: bool = True,
        optimizer: Optimizer | None = None,
        initializer: Initializer = _UNIFORM,
        policy: Policy = "lru",
        max_capacity: int | None = None,
        dtype: torch.dtype = torch.float32,
        admit_after: int = 1,
        admission_counters: int = 0,
        track_changes: bool = False,
        track_age: bool = False,
        hbm_budget: int | None = None,
        store: Store | None = None,
        hash_seed: int = 0,
        lfu_half_life: int = LFU_HALF_LIFE,
        device: str | torch.device | None = None,
        seed: int | None = None,
        accumulate: bool = True,
        output_dtype: torch.dtype = torch.float32,
        check_offsets: bool = False,
        allocator: AllocatorName = "torch",
        threads: int | None = None,
    ) -> None:
        check_choice("mode", mode, ("sum", "mean"))
        super().__init__(locals().copy())
        self._lay_out(mode, include_last_offset)

    def forward(
        self,
        ids: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        scores: Tensor | None = None,
    ) -> Tensor:
        """Returns the shape (bags, dim). The arguments are those of Bags."""
        return self._look_up(ids, offsets, per_sample_weights, scores)

    @property
    def mode(self) -> str:
        return self._readers["table"].mode

    @property
    def include_last_offset(self) -> bool:
        return self._readers["table"].include_last_offset

    def _layout_of(self, readers: dict[str, Any]) -> dict[str, Any]:
        [reader] = readers.values()
        return {"mode": reader.mode, "include_last_offset": reader.include_last_offset}

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"
