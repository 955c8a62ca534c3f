"""PyTorch modules whose embeddings live, and are trained, in EmberKV tables."""

from emberkv.torch._config import TableConfig
from emberkv.torch._modules import Bags, Embedding, EmbeddingBag, EmbeddingBagCollection
from emberkv.torch._optimizer import EmbeddingOptimizer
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
    "EmbeddingOptimizer",
    "RoutedBatch",
    "ShardedEmbeddingBagCollection",
    "ShardedEmbeddingCollection",
    "TableConfig",
]
