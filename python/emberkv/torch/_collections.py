"""The modules that serve many features over many tables in one pass."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor

from emberkv._checks import check_choice
from emberkv._hash_table import HashTable
from emberkv._options import AllocatorName
from emberkv.torch._base import TablesModule
from emberkv.torch._call import KEEP, UNPOOLED, Call
from emberkv.torch._config import ModuleConfig, TableConfig, check_tables
from emberkv.torch._features import FeatureReader
from emberkv.torch._flat import FlatBatch, FlatReader, SomeFeatures

Mode = Literal["sum", "mean"]


class Bags(NamedTuple):
    """One feature's input.

    Attributes:
        ids: Flat, or without offsets a bag in each row.
        offsets: Where each bag begins among the ids.
        per_sample_weights: Under mode="sum", a factor for each id.
        scores: Under policy="custom", a score for each id.
    """

    ids: Tensor
    offsets: Tensor | None = None
    per_sample_weights: Tensor | None = None
    scores: Tensor | None = None


BagInputs = Mapping[str, Bags | tuple[Any, ...] | Tensor]
SequenceInputs = Mapping[str, Tensor | tuple[Tensor, Tensor | None]]
# Of each output, unless it is the table's own. A flat batch's one output has no name.
Shapes = dict[str | None, tuple[int, ...] | None]


def check_inputs(inputs: Any) -> None:
    if not hasattr(inputs, "items"):
        raise TypeError(f"inputs must map features to their ids, not be a {type(inputs).__name__}")


def named(outputs: Sequence[Tensor], shapes: Shapes) -> Any:
    by_name = {
        name: output if shape is None else output.view(shape)
        for (name, shape), output in zip(shapes.items(), outputs, strict=True)
    }
    return by_name.get(None, by_name)


class Collection(TablesModule):
    """Named tables, and a reader for each of their features."""

    def __init__(
        self, tables: Mapping[str, TableConfig], shared: ModuleConfig, arguments: dict[str, Any]
    ) -> None:
        """`arguments` are a constructor's."""
        check_tables(tables)
        layout = {
            k: arguments[k] for k in ("features", "mode", "include_last_offset") if k in arguments
        }
        _make_readers(tables, self._pools(), **layout)  # Before the tables take their memory.
        super().__init__(dict(tables), shared)
        self._lay_out(**layout)

    @property
    def tables(self) -> dict[str, HashTable]:
        return dict(zip(self._engine.configs, self._engine.tables, strict=True))

    @classmethod
    def _pools(cls) -> bool:
        return "Bag" in cls._KIND

    def _lay_out(self, **layout: Any) -> None:
        self._readers = _make_readers(self._engine.configs, self._pools(), **layout)
        self._flat: dict[Any, FlatReader] = {}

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
        if isinstance(inputs, FlatBatch):
            return self._read_flat(inputs, training)
        if isinstance(inputs, SomeFeatures):
            return self._read_flat(inputs.batch, training, inputs.outputs)
        features, device = [], self._engine.torch_device
        shapes: Shapes = {}
        check_inputs(inputs)
        most = len(Bags._fields) if self._pools() else 2
        for name, given in inputs.items():
            check_choice("a feature in inputs", name, self._readers)
            arguments = given if isinstance(given, tuple) else (given,)
            if not 0 < len(arguments) <= most:
                raise TypeError(
                    f"feature {name!r}: a tuple must have the ids, and at most {most} items"
                )
            features.append(feature := self._readers[name].read(device, training, *arguments))
            as_is = feature.pooling != UNPOOLED or arguments[0].ndim == 1
            shapes[name] = None if as_is else (*arguments[0].shape, feature.dim)
        return Call(features), shapes

    def _read_flat(
        self, batch: FlatBatch, training: bool, outputs: tuple[str, ...] | None = None
    ) -> tuple[Call, Shapes]:
        if isinstance(batch.features, (str, set, frozenset)):  # A set has no order.
            raise TypeError(f"features must be a list of names, not {batch.features!r}")
        names = None if batch.features is None else tuple(batch.features)
        # A compiled graph that depended on what is remembered would be compiled again.
        known = {} if torch.compiler.is_compiling() else self._flat
        if (reader := known.get((names, outputs))) is None:
            given = tuple(self._readers) if names is None else names
            reader = known[names, outputs] = FlatReader(self._readers, given, outputs or given)
        call = reader.read(self._engine.torch_device, training, batch)
        as_is = self._pools() or batch.ids.ndim == 1
        return call, {None: None if as_is else (*batch.ids.shape, call.features[0].dim)}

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


def _make_readers(
    tables: Mapping[str, TableConfig],
    pools: bool,
    features: Mapping[str, str] | None = None,
    mode: Mode | Mapping[str, Mode] = "mean",
    include_last_offset: bool = False,
) -> dict[str, FeatureReader]:
    readers, numbers = {}, {name: number for number, name in enumerate(tables)}
    for feature, name in (features or {name: name for name in tables}).items():
        its_mode = mode if isinstance(mode, str) else mode.get(feature)
        check_choice(f"the table of feature {feature!r}", name, tables)
        check_choice(f"the mode of feature {feature!r}", its_mode, ("sum", "mean"))
        readers[feature] = FeatureReader(
            numbers[name],
            tables[name].dim,
            tables[name].policy,
            str(its_mode) if pools else "none",
            include_last_offset,
            label=f"feature {feature!r}: ",
        )
    return readers


class _Local(Collection):
    def prefetch(self, inputs: BagInputs | SequenceInputs | FlatBatch) -> None:
        """Takes the inputs of a coming forward, and starts to bring its rows into GPU memory."""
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
