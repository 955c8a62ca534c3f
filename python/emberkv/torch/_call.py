"""What one call on the tables takes: features, room for their outputs, and a tape."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from emberkv import _core

_POOLINGS = list(_core.Pooling)
POOLING_NUMBERS = {pooling.name: number for number, pooling in enumerate(_POOLINGS)}

# A compiled graph needs the tape's size as a formula. That of a block of ids, shared out among
# them, bounds it.
_TAPE_BLOCK = 4096
_TAPE_BYTES_AN_ID = -(-_core.tape_bytes(_TAPE_BLOCK) // _TAPE_BLOCK)


class Feature(NamedTuple):
    """Ids to look up in one table. The tensors have been checked, and are flat."""

    table: int
    dim: int
    pooling: int
    offsets_include_end: bool
    ids: Tensor
    offsets: Tensor | None = None
    weights: Tensor | None = None
    scores: Tensor | None = None

    def native(self) -> _core.Feature:
        lent = [None if tensor is None else to_dlpack(tensor) for tensor in self[4:]]
        return _core.Feature(self.table, _POOLINGS[self.pooling], self.offsets_include_end, *lent)

    def unpooled(self) -> "Feature":
        return Feature(self.table, self.dim, POOLING_NUMBERS["none"], False, self.ids)

    def empty_output(self) -> Tensor:
        if self.offsets is None:
            rows = self.ids.shape[0]
        else:
            rows = self.offsets.shape[0] - (1 if self.offsets_include_end else 0)
        return self.ids.new_empty((rows, self.dim), dtype=torch.float32)


def empty_tape(features: list[Feature]) -> Tensor:
    return tape_for(sum([feature.ids.shape[0] for feature in features]), features[0].ids)


def tape_for(ids: int, beside: Tensor) -> Tensor:
    return beside.new_empty((ids + _TAPE_BLOCK) * _TAPE_BYTES_AN_ID, dtype=torch.uint8)
