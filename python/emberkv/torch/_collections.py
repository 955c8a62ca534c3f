"""The modules that serve many features over many tables in one pass."""

from collections.abc import Mapping
from typing import Any, overload

import torch
from torch import Tensor

from emberkv._checks import check_choice
from emberkv._hash_table import HashTable
from emberkv._options import AllocatorName
from emberkv.torch._base import TablesModule
from emberkv.torch._call import KEEP, Call
from emberkv.torch._config import ModuleConfig, TableConfig, check_tables
from emberkv.torch._flat import FlatBatch, SomeFeatures
from emberkv.torch._inputs import (
    BagInputs,
    CollectionReader,
    Mode,
    SequenceInputs,
    Shapes,
    check_inputs,
    make_readers,
    named,
)


class Collection(TablesModule):
    """Named tables, and a reader for each of their features."""

    def __init__(
        self,
        tables: Mapping[str, TableConfig],
        shared: ModuleConfig,
        arguments: dict[str, Any],
        rank: str = "",
    ) -> None:
        """`arguments` are a constructor's. `rank` keeps its stores apart from other ranks'."""
        check_tables(tables)
        layout = {
            k: arguments[k] for k in ("features", "mode", "include_last_offset") if k in arguments
        }
        make_readers(tables, self._pools(), **layout)  # Before the tables take their memory.
        super().__init__(
            {name: each._using_store(part=name + rank) for name, each in tables.items()}, shared
        )
        self._lay_out(**layout)

    @property
    def tables(self) -> dict[str, HashTable]:
        return dict(zip(self._engine.configs, self._engine.tables, strict=True))

    @classmethod
    def _pools(cls) -> bool:
        return "Bag" in cls._KIND

    def _lay_out(self, **layout: Any) -> None:
        self._readers = make_readers(self._engine.configs, self._pools(), **layout)
        self._inputs = CollectionReader(self._readers, self._pools())

    def _layout_of(self, readers: dict[str, Any]) -> dict[str, Any]:
        names = [*self._engine.configs]
        features = {feature: names[reader.table] for feature, reader in readers.items()}
        if not self._pools():
            return {"features": features}
        return {
            "features": features,
            "mode": {feature: reader.mode for feature, reader in readers.items()},
            "include_last_offset": any(reader.include_last_offset for reader in readers.values()),
        }

    def _read(self, inputs: Any, training: bool) -> tuple[Call, Shapes]:
        return self._inputs.read(self._engine.torch_device, training, inputs)

    def _look_up(self, inputs: Any) -> Any:
        purpose = self._purpose()
        call, shapes = self._read(inputs, purpose >= KEEP)
        return named(self._embed(call, purpose), shapes) if shapes else {}

    @classmethod
    def _arguments(cls, tables: dict[str, dict[str, Any]]) -> dict[str, Any]:
        return {"tables": {name: TableConfig(**table) for name, table in tables.items()}}

    def extra_repr(self) -> str:
        return "\n".join(
            f"{name}: {table.capacity}, {table.dim}"
            + ("" if table.optimizer is None else f", optimizer={table.optimizer}")
            for name, table in self._engine.configs.items()
        )


class _Local(Collection):
    def prefetch(self, inputs: BagInputs | SequenceInputs | FlatBatch) -> None:
        """Takes the inputs of a coming forward, and starts to fetch its rows."""
        if isinstance(inputs, FlatBatch | SomeFeatures):
            return self._engine.prefetch(self._read(inputs, False)[0])
        check_inputs(inputs)
        features = []
        for name, given in inputs.items():
            check_choice("a feature in inputs", name, self._readers)
            ids = given[0] if isinstance(given, tuple) else given
            features.append(self._readers[name].sequence(self._engine.torch_device, False, ids))
        self._engine.prefetch(Call(features))


class EmbeddingBagCollection(_Local):
    """Many features over many tables, pooled in one pass.

    Args:
        tables: By name.
        features: The table of each feature. By default each table has one feature, of its own name.
        mode: "sum" or "mean", for all features, or for each by name.
        include_last_offset: As for nn.EmbeddingBag. A FlatBatch always includes it.

    The other arguments are Embedding's.
    """

    _KIND = "EmbeddingBagCollection"

    def __init__(
        self,
        tables: Mapping[str, TableConfig],
        features: Mapping[str, str] | None = None,
        *,
        mode: Mode | Mapping[str, Mode] = "mean",
        include_last_offset: bool = False,
        device: str | torch.device | None = None,
        seed: int | None = None,
        accumulate: bool = True,
        output_dtype: torch.dtype = torch.float32,
        check_offsets: bool = False,
        allocator: AllocatorName = "torch",
        threads: int | None = None,
    ) -> None:
        arguments = locals().copy()
        super().__init__(tables, ModuleConfig.among(arguments), arguments)

    @overload
    def forward(self, inputs: FlatBatch) -> Tensor: ...
    @overload
    def forward(self, inputs: BagInputs) -> dict[str, Tensor]: ...
    def forward(self, inputs: Any) -> Any:
        """Takes Bags, or a tuple or tensor to make them from, for any of the features.

        Or it takes a FlatBatch, and returns the features side by side: (batch, the sum of dims).
        """
        return self._look_up(inputs)


class EmbeddingCollection(_Local):
    """Like EmbeddingBagCollection, but gives each id a row and pools nothing."""

    _KIND = "EmbeddingCollection"

    def __init__(
        self,
        tables: Mapping[str, TableConfig],
        features: Mapping[str, str] | None = None,
        *,
        device: str | torch.device | None = None,
        seed: int | None = None,
        accumulate: bool = True,
        output_dtype: torch.dtype = torch.float32,
        check_offsets: bool = False,
        allocator: AllocatorName = "torch",
        threads: int | None = None,
    ) -> None:
        arguments = locals().copy()
        super().__init__(tables, ModuleConfig.among(arguments), arguments)

    @overload
    def forward(self, inputs: FlatBatch) -> Tensor: ...
    @overload
    def forward(self, inputs: SequenceInputs) -> dict[str, Tensor]: ...
    def forward(self, inputs: Any) -> Any:
        """Takes ids, or ids and scores, for any of the features. Outputs are (*ids.shape, dim).

        Or it takes a FlatBatch of features with one dim, and returns one such output.
        """
        return self._look_up(inputs)
