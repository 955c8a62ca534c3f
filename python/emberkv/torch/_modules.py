"""The modules. They insert and train only in train() mode with gradients enabled."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, Literal, NamedTuple

from torch import Tensor

from emberkv._checks import check_choice
from emberkv._hash_table import HashTable
from emberkv.torch._base import TablesModule
from emberkv.torch._call import Feature
from emberkv.torch._config import ModuleConfig, TableConfig
from emberkv.torch._features import FeatureReader

Mode = Literal["sum", "mean"]
_MODES = ("sum", "mean")


class _OneTable(TablesModule):
    _reader: FeatureReader

    def __init__(self, capacity: int, dim: int, options: dict[str, Any]) -> None:
        shared = {f.name: options.pop(f.name) for f in fields(ModuleConfig) if f.name in options}
        self.config = TableConfig(capacity, dim, **options)
        super().__init__({"table": self.config}, ModuleConfig(**shared))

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

    def prefetch(self, ids: Tensor, *unused: Any, **also_unused: Any) -> None:
        """Takes the arguments of a coming forward, and starts to bring its rows into GPU memory."""
        self._engine.prefetch([self._reader.sequence(self._engine.torch_device, False, ids, None)])

    def extra_repr(self) -> str:
        return f"{self.config.capacity}, {self.config.dim}, optimizer={self.config.optimizer}"


class Embedding(_OneTable):
    """Like nn.Embedding, for any 64-bit ids.

    `options` are the keyword arguments of TableConfig, and `device`, `seed`, `accumulate` and
    `allocator`.
    """

    _KIND = "Embedding"

    def __init__(self, capacity: int, dim: int, **options: Any) -> None:
        super().__init__(capacity, dim, options)
        self._reader = FeatureReader(0, self.config, "none", False)

    def forward(self, ids: Tensor, scores: Tensor | None = None) -> Tensor:
        """Returns float32 of shape (*ids.shape, dim). `scores` are for policy="custom"."""
        training = self._trains()
        feature = self._reader.sequence(self._engine.torch_device, training, ids, scores)
        return self._embed([feature], training)[0].view(*ids.shape, feature.dim)


class EmbeddingBag(_OneTable):
    """Like nn.EmbeddingBag, for any 64-bit ids. `options` are Embedding's, and `check_offsets`."""

    _KIND = "EmbeddingBag"

    def __init__(
        self,
        capacity: int,
        dim: int,
        *,
        mode: Mode = "mean",
        include_last_offset: bool = False,
        **options: Any,
    ) -> None:
        check_choice("mode", mode, _MODES)
        super().__init__(capacity, dim, options)
        self._reader = FeatureReader(0, self.config, mode, include_last_offset)

    def forward(
        self,
        ids: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        scores: Tensor | None = None,
    ) -> Tensor:
        """Returns float32 of shape (bags, dim). The arguments are those of Bags."""
        training = self._trains()
        feature = self._reader.bags(
            self._engine.torch_device, training, ids, offsets, per_sample_weights, scores
        )
        return self._embed([feature], training)[0]

    def _layout(self) -> dict[str, Any]:
        return {"mode": self._reader.mode, "include_last_offset": self._reader.include_last_offset}

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self._reader.mode!r}"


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


def check_tables(tables: Mapping[str, TableConfig]) -> None:
    if not tables or not all(isinstance(table, TableConfig) for table in tables.values()):
        raise TypeError("tables must map one name or more to a TableConfig each")


class Collection(TablesModule):
    """Named tables, and a reader for each of their features."""

    def __init__(
        self,
        tables: Mapping[str, TableConfig],
        features: Mapping[str, str] | None,
        mode: Mode | Mapping[str, Mode],
        include_last_offset: bool,
        shared: ModuleConfig,
    ) -> None:
        check_tables(tables)
        readers = {}
        for feature, table in (features or {name: name for name in tables}).items():
            its_mode = mode if isinstance(mode, str) else mode.get(feature)
            check_choice(f"the table of feature {feature!r}", table, tables)
            check_choice(f"the mode of feature {feature!r}", its_mode, _MODES)
            readers[feature] = FeatureReader(
                [*tables].index(table),
                tables[table],
                str(its_mode),
                include_last_offset,
                label=f"feature {feature!r}: ",
            )
        super().__init__(dict(tables), shared)
        self._readers = readers

    @property
    def tables(self) -> dict[str, HashTable]:
        return dict(zip(self._engine.configs, self._engine.tables, strict=True))

    def _read_bags(self, inputs: BagInputs, training: bool) -> list[Feature]:
        features = []
        for name, bags in inputs.items():
            check_choice("a feature in inputs", name, self._readers)
            arguments = bags if isinstance(bags, tuple) else (bags,)
            features.append(
                self._readers[name].bags(self._engine.torch_device, training, *arguments)
            )
        return features

    @classmethod
    def _arguments(cls, tables: dict[str, dict[str, Any]]) -> dict[str, Any]:
        return {"tables": {name: TableConfig(**table) for name, table in tables.items()}}

    def _layout(self) -> dict[str, Any]:
        names, readers = [*self._engine.configs], self._readers
        return {
            "features": {feature: names[reader.table] for feature, reader in readers.items()},
            "mode": {feature: reader.mode for feature, reader in readers.items()},
            "include_last_offset": any(reader.include_last_offset for reader in readers.values()),
        }

    def extra_repr(self) -> str:
        return "\n".join(
            f"{name}: {table.capacity}, {table.dim}, optimizer={table.optimizer}"
            for name, table in self._engine.configs.items()
        )


class EmbeddingBagCollection(Collection):
    """Many features over many tables, in one pass.

    Args:
        tables: By name.
        features: The table of each feature. By default each table has one feature, of its own name.
        mode: For all features, or for each by name.
        include_last_offset: As for nn.EmbeddingBag.
        options: `device`, `seed`, `accumulate`, `check_offsets` and `allocator`.
    """

    _KIND = "EmbeddingBagCollection"

    def __init__(
        self,
        tables: Mapping[str, TableConfig],
        features: Mapping[str, str] | None = None,
        *,
        mode: Mode | Mapping[str, Mode] = "mean",
        include_last_offset: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(tables, features, mode, include_last_offset, ModuleConfig(**options))

    def forward(self, inputs: BagInputs) -> dict[str, Tensor]:
        """Takes Bags, or a tuple or tensor to make them from, for any of the features."""
        training = self._trains()
        features = self._read_bags(inputs, training)
        return dict(zip(inputs, self._embed(features, training), strict=True)) if features else {}

    def prefetch(self, inputs: BagInputs) -> None:
        """Takes the inputs of a coming forward, and starts to bring its rows into GPU memory."""
        features = []
        for name, bags in inputs.items():
            check_choice("a feature in inputs", name, self._readers)
            ids = bags[0] if isinstance(bags, tuple) else bags
            features.append(
                self._readers[name].sequence(self._engine.torch_device, False, ids, None)
            )
        self._engine.prefetch(features)
