"""EmberKV's tables in a TorchRec model. Only this module needs `torchrec`."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torchrec import EmbeddingBagConfig, JaggedTensor, KeyedJaggedTensor, KeyedTensor, PoolingType
from torchrec.distributed.types import LazyNoWait, NoWait, NullShardedModuleContext, ShardedModule
from torchrec.optim.fused import FusedOptimizer, FusedOptimizerModule

from emberkv.torch._call import KEEP
from emberkv.torch._collections import Bags, EmbeddingBagCollection
from emberkv.torch._flat import FlatBatch
from emberkv.torch._optimizer import EmbeddingOptimizer
from emberkv.torch._sharded.modules import ShardedEmbeddingBagCollection

__all__ = ["KeyedBags"]


class KeyedBags(ShardedModule, FusedOptimizerModule):  # type: ignore[misc]
    """Takes the place of TorchRec's EmbeddingBagCollection, also in DistributedModelParallel.

    Args:
        collection: Holds the tables, and saves and loads them. A local one needs no process group.
        is_weighted: Whether the weights of a KeyedJaggedTensor count, as in TorchRec.
    """

    def __init__(
        self,
        collection: EmbeddingBagCollection | ShardedEmbeddingBagCollection,
        is_weighted: bool = False,
    ) -> None:
        if not isinstance(collection, EmbeddingBagCollection | ShardedEmbeddingBagCollection):
            kind = type(collection).__name__
            raise TypeError(
                f"collection must be an EmbeddingBagCollection, sharded or not, not {kind}"
            )
        super().__init__()
        self.collection = collection
        self._is_weighted = is_weighted
        layout = collection._layout()
        self._offsets = slice(None if layout["include_last_offset"] else -1)
        self._configs = []
        ranks = collection._engine.ranks
        for name, table in collection._engine.configs.items():
            for pooling in (PoolingType.SUM, PoolingType.MEAN):
                features = [
                    feature
                    for feature, its_table in layout["features"].items()
                    if its_table == name and layout["mode"][feature] == pooling.name.lower()
                ]
                if features:
                    self._configs.append(
                        EmbeddingBagConfig(
                            num_embeddings=table.capacity * (1 if ranks is None else ranks.count),
                            embedding_dim=table.dim,
                            name=name,
                            feature_names=features,
                            pooling=pooling,
                        )
                    )
        self._keys = [feature for config in self._configs for feature in config.feature_names]
        self._dims = [
            config.embedding_dim for config in self._configs for _ in config.feature_names
        ]

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        """The result has the features table by table. Other keys in `features` are ignored."""
        if features.variable_stride_per_key():
            raise ValueError("features must have the same batch size for every key")
        if missing := {*self._keys} - {*features.keys()}:
            raise ValueError(f"features lacks {sorted(missing)}: its keys are {features.keys()}")
        local = isinstance(self.collection, EmbeddingBagCollection)
        joined = self._pool_flat(features) if local else self._pool_each(features)
        return KeyedTensor(self._keys, self._dims, joined)

    def _pool_flat(self, features: KeyedJaggedTensor) -> torch.Tensor:
        weights = features.weights() if self._is_weighted else None
        batch = FlatBatch(features.values(), features.offsets(), weights, None, features.keys())
        collection, purpose = self.collection, self.collection._purpose()
        call = collection._read_flat(batch, purpose >= KEEP, tuple(self._keys))
        return collection._embed(call, purpose)[0]

    def _pool_each(self, features: KeyedJaggedTensor) -> torch.Tensor:
        if features.stride() > 0:
            given = features.to_dict()
        else:  # to_dict() fails without samples.
            nothing = features.values()
            empty = JaggedTensor(nothing, nothing.float(), offsets=nothing.new_zeros(1))
            given = dict.fromkeys(features.keys(), empty)
        inputs = {
            key: Bags(
                given[key].values(),
                given[key].offsets()[self._offsets],
                given[key].weights() if self._is_weighted else None,
            )
            for key in self._keys
        }
        return torch.cat([*self.collection(inputs).values()], dim=1)

    def embedding_bag_configs(self) -> list[EmbeddingBagConfig]:
        return self._configs

    def is_weighted(self) -> bool:
        return self._is_weighted

    @cached_property
    def fused_optimizer(self) -> FusedOptimizer:
        return _Fused(self.collection.optimizer)

    def sharded_parameter_names(self, prefix: str = "") -> Iterator[str]:
        """DistributedDataParallel must see a local collection that trains, which then refuses."""
        if self.collection._engine.ranks is not None or not self.collection.anchor.requires_grad:
            yield from super().sharded_parameter_names(prefix)

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the fused optimizer would have param groups that reach no table."""
        state: dict[str, Any] = super().__getstate__()
        state.pop("fused_optimizer", None)
        return state

    # ShardedModule's stages. The collection keeps to one stream, so all its work is in one of them.

    def create_context(self) -> NullShardedModuleContext:
        return NullShardedModuleContext()

    def input_dist(self, ctx: Any, features: KeyedJaggedTensor) -> Any:
        return NoWait(NoWait(features))

    def compute(self, ctx: Any, dist_input: KeyedJaggedTensor) -> KeyedTensor:
        return KeyedBags.forward(self, dist_input)  # A pipeline replaces self.forward.

    def output_dist(self, ctx: Any, output: KeyedTensor) -> Any:
        return LazyNoWait(output)

    @property
    def unsharded_module_type(self) -> type[nn.Module]:
        return KeyedBags


class _Fused(FusedOptimizer):  # type: ignore[misc]
    """Shares the collection's param groups, so that new rates reach the tables."""

    def __init__(self, optimizer: EmbeddingOptimizer) -> None:
        [anchor] = optimizer.param_groups[0]["params"]
        super().__init__({"anchor": anchor}, {}, optimizer.param_groups)
        self._optimizer = optimizer

    def step(self, closure: Any = None) -> None:
        self._optimizer.step(closure)

    def zero_grad(self, set_to_none: bool = False) -> None:
        self._optimizer.zero_grad()
