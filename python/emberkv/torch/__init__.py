"""PyTorch modules whose embeddings live, and are trained, in EmberKV tables."""

from emberkv.torch._collections import EmbeddingBagCollection, EmbeddingCollection
from emberkv.torch._config import TableConfig
from emberkv.torch._flat import FlatBatch
from emberkv.torch._inputs import Bags
from emberkv.torch._modules import Embedding, EmbeddingBag
from emberkv.torch._optimizer import EmbeddingOptimizer
from emberkv.torch._serving.freezing import freeze
from emberkv.torch._serving.publisher import Publisher
from emberkv.torch._serving.replica import Replica
from emberkv.torch._sharded.modules import (
    RoutedBatch,
    ShardedEmbeddingBagCollection,
    ShardedEmbeddingCollection,
)

__all__ = [
    "Bags",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "EmbeddingCollection",
    "EmbeddingOptimizer",
    "FlatBatch",
    "Publisher",
    "Replica",
    "RoutedBatch",
    "ShardedEmbeddingBagCollection",
    "ShardedEmbeddingCollection",
    "TableConfig",
    "freeze",
]

for _name in __all__:  # So that pickles name no private module.
    globals()[_name].__module__ = __name__
