"""Translates TorchRec's table configs."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torchrec.modules.embedding_configs import BaseEmbeddingConfig, DataType

from emberkv._initializers import Initializer, Uniform
from emberkv.torch._config import TableConfig

_DTYPES = {
    DataType.FP32: torch.float32,
    DataType.FP16: torch.float16,
    DataType.BF16: torch.bfloat16,
}


def tables_of(
    configs: Sequence[BaseEmbeddingConfig], options: dict[str, Any]
) -> dict[str, TableConfig]:
    """`options` are TableConfig's, for all tables."""
    tables = {}
    for config in configs:
        if config.name in tables:
            raise ValueError(f"two tables have the name {config.name!r}")
        if config.data_type not in _DTYPES:
            raise ValueError(f"table {config.name!r} has {config.data_type}, which cannot train")
        own: dict[str, Any] = {"dtype": _DTYPES[config.data_type]} | options
        if "initializer" not in own:
            own["initializer"] = _initializer_of(config)
        tables[config.name] = TableConfig(config.num_embeddings, config.embedding_dim, **own)
    return tables


def features_of(configs: Sequence[BaseEmbeddingConfig]) -> dict[str, BaseEmbeddingConfig]:
    """As in TorchRec, a feature of several tables gives the outputs "feature@table"."""
    pairs = [(name, each) for each in configs for name in each.feature_names or [each.name]]
    tables = Counter(name for name, _ in pairs)
    return {name if tables[name] == 1 else f"{name}@{each.name}": each for name, each in pairs}


def _initializer_of(config: BaseEmbeddingConfig) -> Initializer:
    function = config.init_fn
    if getattr(function, "func", None) is not torch.nn.init.uniform_ or function.args:
        raise ValueError(
            f"table {config.name!r} has an init_fn of its own, which cannot start one row at a "
            "time. Pass initializer=, such as emberkv.Normal(std=0.01)"
        )
    return Uniform(function.keywords.get("a", 0), function.keywords.get("b", 1))
