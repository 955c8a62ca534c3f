"""EmberKV's tables in a TorchRec model. Only this module needs `torchrec`."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import nn
from torchrec import (
    EmbeddingBagConfig,
    EmbeddingConfig,
    JaggedTensor,
    KeyedJaggedTensor,
    KeyedTensor,
    PoolingType,
)
from torchrec.distributed.embedding_sharding import KJTListSplitsAwaitable
from torchrec.distributed.types import LazyNoWait, NoWait, ShardedModule
from torchrec.optim.fused import FusedOptimizer, FusedOptimizerModule
from torchrec.streamable import Multistreamable

from emberkv.torch._collections import EmbeddingBagCollection, EmbeddingCollection
from emberkv.torch._config import TableConfig, pick
from emberkv.torch._flat import FlatBatch, SomeFeatures
from emberkv.torch._sharded.modules import (
    RoutedBatch,
    ShardedEmbeddingBagCollection,
    ShardedEmbeddingCollection,
)
from emberkv.torch._torchrec.configs import features_of, tables_of
from emberkv.torch._torchrec.optimizer import Fused

__all__ = ["KeyedBags", "KeyedSequences"]


class _Context(Multistreamable):  # type: ignore[misc]
    routed: RoutedBatch | None = None

    def record_stream(self, stream: Any) -> None:
        """The collection's forward does that for a routed batch."""


class _Adapter(ShardedModule, FusedOptimizerModule):  # type: ignore[misc]
    _LOCAL: ClassVar[Any]
    _SHARDED: ClassVar[Any]

    def __init__(self, collection: Any) -> None:
        if not isinstance(collection, self._LOCAL | self._SHARDED):
            raise TypeError(
                f"collection must be an {self._LOCAL.__name__}, sharded or not, not "
                f"{type(collection).__name__}"
            )
        super().__init__()
        self.collection = collection

    @classmethod
    def _collection_for(
        cls, configs: Sequence[Any], options: dict[str, Any], **layout: Any
    ) -> nn.Module:
        of_tables = pick(TableConfig, options)
        of_module = {name: value for name, value in options.items() if name not in of_tables}
        if str(options.get("device")) == "meta":  # DistributedModelParallel would move it there.
            on_gpu = dist.is_initialized() and "nccl" in dist.get_backend(options.get("group"))
            of_module["device"] = "cuda" if on_gpu else "cpu"
        features = {name: config.name for name, config in features_of(configs).items()}
        kind = cls._SHARDED if dist.is_available() and dist.is_initialized() else cls._LOCAL
        return kind(tables_of(configs, of_tables), features, **layout, **of_module)  # type: ignore[no-any-return]

    def _configs_by(self, kind: Any, features: dict[str, str], **more: Any) -> list[Any]:
        """One of TorchRec's configs for each table that has any of these features."""
        engine = self.collection._engine
        return [
            kind(promised, table.dim, name, feature_names=own, **more)
            for (name, table), promised in zip(engine.configs.items(), engine.promised, strict=True)
            if (own := [feature for feature, its in features.items() if its == name])
        ]

    def _inputs(self, features: KeyedJaggedTensor) -> Any:
        """What the collection takes."""
        raise NotImplementedError

    def _outputs(self, features: KeyedJaggedTensor, outputs: Any) -> Any:
        raise NotImplementedError

    def _embed(self, features: KeyedJaggedTensor, routed: RoutedBatch | None = None) -> Any:
        return self._outputs(features, self.collection(routed or self._inputs(features)))

    @cached_property
    def fused_optimizer(self) -> FusedOptimizer:
        return Fused(self.collection.optimizer)

    def sharded_parameter_names(self, prefix: str = "") -> Iterator[str]:
        """DistributedDataParallel must see a local collection that trains, which then refuses."""
        if self.collection._engine.ranks is not None or not self.collection.anchor.requires_grad:
            yield from super().sharded_parameter_names(prefix)

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the fused optimizer would have param groups that reach no table."""
        state: dict[str, Any] = super().__getstate__()
        state.pop("fused_optimizer", None)
        return state

    # ShardedModule's stages. A pipeline runs the first a batch ahead, and replaces forward().

    def create_context(self) -> _Context:
        return _Context()

    def input_dist(self, ctx: _Context, features: KeyedJaggedTensor) -> Any:
        if isinstance(self.collection, self._SHARDED):
            ctx.routed = self.collection.route(self._inputs(features))
        return KJTListSplitsAwaitable([NoWait(NoWait(features))], ctx)

    def prefetch(self, dist_input: Any, forward_stream: Any = None, ctx: Any = None) -> None:
        if isinstance(self.collection, self._LOCAL):  # A sharded one prefetches what it routes.
            self.collection.prefetch(self._inputs(dist_input[0]))

    def compute(self, ctx: _Context, dist_input: Any) -> Any:
        routed, ctx.routed = ctx.routed, None
        if routed is not None and routed._purpose < self.collection._purpose():
            routed = None  # The model has gone from eval() to train() meanwhile.
        return self._embed(dist_input[0], routed)

    def output_dist(self, ctx: _Context, output: Any) -> Any:
        return LazyNoWait(output)

    @property
    def unsharded_module_type(self) -> type[nn.Module]:
        return type(self)


class KeyedBags(_Adapter):
    """Takes the place of TorchRec's EmbeddingBagCollection, also in DistributedModelParallel.

    Args:
        collection: Holds the tables, and saves and loads them. A local one needs no process group.
        is_weighted: Whether the weights of a KeyedJaggedTensor count, as in TorchRec.
    """

    _LOCAL, _SHARDED = EmbeddingBagCollection, ShardedEmbeddingBagCollection

    def __init__(
        self,
        collection: EmbeddingBagCollection | ShardedEmbeddingBagCollection,
        is_weighted: bool = False,
    ) -> None:
        super().__init__(collection)
        self._is_weighted = is_weighted
        layout, tables = collection._layout(), [*collection.tables]
        self._configs: list[EmbeddingBagConfig] = []
        for pooling in (PoolingType.SUM, PoolingType.MEAN):
            pooled = {
                feature: table
                for feature, table in layout["features"].items()
                if layout["mode"][feature] == pooling.name.lower()
            }
            self._configs += self._configs_by(EmbeddingBagConfig, pooled, pooling=pooling)
        self._configs.sort(key=lambda config: tables.index(config.name))
        self._keys = [feature for config in self._configs for feature in config.feature_names]
        self._dims = [each.embedding_dim for each in self._configs for _ in each.feature_names]

    @classmethod
    def from_configs(
        cls, tables: Sequence[EmbeddingBagConfig], is_weighted: bool = False, **options: Any
    ) -> "KeyedBags":
        """Takes the arguments of TorchRec's EmbeddingBagCollection.

        `num_embeddings` becomes a capacity. The collection is sharded if there is a process group.
        `options` are its own, such as `device`, and TableConfig's, such as `optimizer`.
        """
        mode = {name: each.pooling.name.lower() for name, each in features_of(tables).items()}
        return cls(cls._collection_for(tables, options, mode=mode), is_weighted)  # type: ignore[arg-type]

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        """The result has the features table by table. Other keys in `features` are ignored."""
        return self._embed(features)

    def _inputs(self, features: KeyedJaggedTensor) -> SomeFeatures:
        if features.variable_stride_per_key():
            raise ValueError("features must have the same batch size for every key")
        names = features.keys()
        if not {*self._keys} <= {*names}:  # Then a feature with several tables is repeated.
            sources = [names.index(key) for key in _sources(self._keys, names)]
            features, names = features.permute(sources), self._keys
        weights = features.weights() if self._is_weighted else None
        batch = FlatBatch(features.values(), features.offsets(), weights, None, names)
        return SomeFeatures(batch, tuple(self._keys))

    def _outputs(self, features: KeyedJaggedTensor, outputs: torch.Tensor) -> KeyedTensor:
        return KeyedTensor(self._keys, self._dims, outputs)

    def embedding_bag_configs(self) -> list[EmbeddingBagConfig]:
        return self._configs

    def is_weighted(self) -> bool:
        return self._is_weighted


class KeyedSequences(_Adapter):
    """Takes the place of TorchRec's EmbeddingCollection, also in DistributedModelParallel.

    Args:
        collection: Holds the tables, and saves and loads them. A local one needs no process group.
        need_indices: Whether the outputs have the ids as their weights, as in TorchRec.
    """

    _LOCAL, _SHARDED = EmbeddingCollection, ShardedEmbeddingCollection

    def __init__(
        self,
        collection: EmbeddingCollection | ShardedEmbeddingCollection,
        need_indices: bool = False,
    ) -> None:
        super().__init__(collection)
        self._need_indices = need_indices
        self._configs = self._configs_by(EmbeddingConfig, collection._layout()["features"])
        self._keys = [feature for config in self._configs for feature in config.feature_names]

    @classmethod
    def from_configs(
        cls, tables: Sequence[EmbeddingConfig], need_indices: bool = False, **options: Any
    ) -> "KeyedSequences":
        """Takes the arguments of TorchRec's EmbeddingCollection, as KeyedBags does its own."""
        return cls(cls._collection_for(tables, options), need_indices)  # type: ignore[arg-type]

    def forward(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        """Gives each feature a row for each of its ids. Other keys in `features` are ignored."""
        return self._embed(features)  # type: ignore[no-any-return]

    def _split(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        sources = _sources(self._keys, features.keys())
        if features.stride() == 0:  # to_dict() fails without samples.
            return dict.fromkeys(
                self._keys, JaggedTensor(features.values(), lengths=features.lengths())
            )
        given = features.to_dict()
        return {key: given[source] for key, source in zip(self._keys, sources, strict=True)}

    def _inputs(self, features: KeyedJaggedTensor) -> dict[str, torch.Tensor]:
        return {key: each.values() for key, each in self._split(features).items()}

    def _outputs(self, features: KeyedJaggedTensor, outputs: Any) -> dict[str, JaggedTensor]:
        return {
            key: JaggedTensor(
                outputs[key], each.values() if self._need_indices else None, each.lengths()
            )
            for key, each in self._split(features).items()
        }

    def embedding_configs(self) -> list[EmbeddingConfig]:
        return self._configs

    def embedding_dim(self) -> int:
        return int(self._configs[0].embedding_dim)

    def embedding_names_by_table(self) -> list[list[str]]:
        return [config.feature_names for config in self._configs]

    def need_indices(self) -> bool:
        return self._need_indices


def _sources(keys: list[str], given: list[str]) -> list[str]:
    """The input for each output."""
    sources = [key if key in given else key.rpartition("@")[0] or key for key in keys]
    if missing := {*sources} - {*given}:
        raise ValueError(f"features lacks {sorted(missing)}: its keys are {given}")
    return sources
