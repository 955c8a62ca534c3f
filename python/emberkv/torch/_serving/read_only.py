"""Modules that are called as the trained ones are, and get their rows from somewhere else."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from emberkv.torch._call import Call
from emberkv.torch._config import TableConfig
from emberkv.torch._features import FeatureReader
from emberkv.torch._inputs import CollectionReader, make_readers, named


class ReadOnlyTables(nn.Module):
    """Its forward takes a Call, and returns an output for each of its features."""

    def __init__(self, device: str | torch.device, output_dtype: torch.dtype) -> None:
        super().__init__()
        self.like_output: Tensor  # As a buffer, it follows to() and half().
        like = torch.zeros(1, dtype=output_dtype, device=device)
        self.register_buffer("like_output", like, persistent=False)

    def device(self) -> torch.device:
        return self.like_output.device


class _ReadOnly(nn.Module):
    def __init__(self, tables: ReadOnlyTables) -> None:
        super().__init__()
        self.lookup = tables

    def prefetch(self, *unused: Any, **also_unused: Any) -> None:
        """All rows are on the device."""


class _OneTable(_ReadOnly):
    def __init__(
        self,
        tables: ReadOnlyTables,
        config: TableConfig,
        mode: str = "none",
        include_last_offset: bool = False,
    ) -> None:
        super().__init__(tables)
        self._reader = FeatureReader(0, config.dim, config.policy, mode, include_last_offset)
        self.num_embeddings, self.embedding_dim = config.capacity, config.dim
        self.padding_idx = config.padding_idx
        self.mode, self.include_last_offset = mode, include_last_offset

    def _look_up(self, *arguments: Any) -> Tensor:
        feature = self._reader.read(self.lookup.device(), False, *arguments)
        return self.lookup(Call([feature]))[0]  # type: ignore[no-any-return]


class ReadOnlyEmbedding(_OneTable):
    def forward(self, ids: Tensor, scores: Tensor | None = None) -> Tensor:
        return self._look_up(ids).view(*ids.shape, self.embedding_dim)


class ReadOnlyEmbeddingBag(_OneTable):
    def forward(
        self,
        ids: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        scores: Tensor | None = None,
    ) -> Tensor:
        return self._look_up(ids, offsets, per_sample_weights)


class ReadOnlyCollection(_ReadOnly):
    def __init__(self, tables: ReadOnlyTables, inputs: CollectionReader) -> None:
        super().__init__(tables)
        self._inputs = inputs

    def forward(self, inputs: Any) -> Any:
        call, shapes = self._inputs.read(self.lookup.device(), False, inputs)
        call = call._replace(features=[each._replace(scores=None) for each in call.features])
        return named(self.lookup(call), shapes) if shapes else {}

    def route(self, inputs: Any) -> Any:
        """No other rank has any of the rows."""
        return inputs


def subclass_refusal(name: str) -> TypeError:
    return TypeError(
        f"{name} has its own forward, which a read-only copy would lack. Put that code in a module "
        "that holds EmberKV's, and not in a subclass"
    )


def read_only_module(
    tables: ReadOnlyTables, kind: str, configs: Mapping[str, TableConfig], layout: dict[str, Any]
) -> _ReadOnly:
    """`kind` and `layout` are what a checkpoint notes of a module."""
    pools = "Bag" in kind
    if "Collection" in kind:
        readers = make_readers(configs, pools, **layout)
        return ReadOnlyCollection(tables, CollectionReader(readers, pools))
    [config] = configs.values()
    return (ReadOnlyEmbeddingBag if pools else ReadOnlyEmbedding)(tables, config, **layout)
