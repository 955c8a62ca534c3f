"""What one call on the tables takes: features, room for their outputs, and a tape."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from emberkv import _core

POOLINGS = list(_core.Pooling)
POOLING_NUMBERS = {pooling.name: number for number, pooling in enumerate(POOLINGS)}
UNPOOLED, MEAN = POOLING_NUMBERS["none"], POOLING_NUMBERS["mean"]

# What a call is for. Operators take these as numbers.
NO_GRAD = 0  # No gradient comes back.
WEIGHTS_ONLY = 1  # Only the weights get one.
KEEP_NO_INSERT = 2  # The rows' gradient waits for a step, which inserts nothing.
KEEP = 3  # It waits for a step, which uses and inserts the ids.
UPDATE = 4  # The forward uses and inserts the ids, and the backward updates their rows.

NO_RECEIPT = 0  # See Receipt in embedding_core.h.

# A compiled graph needs the tape's size as a formula. That of a block of ids, shared out among
# them, bounds it.
_TAPE_BLOCK = 4096
TAPE_BYTES_AN_ID = {
    contents: -(-_core.tape_bytes(_TAPE_BLOCK, *contents) // _TAPE_BLOCK)
    for contents in itertools.product((False, True), repeat=4)
}


class Feature(NamedTuple):
    """Ids to look up in one table, or all those of a flat batch.

    The tensors have been checked, and are flat. For a flat batch `dim` is the output's width, and
    `pooling` is MEAN if any column's is.
    """

    table: int
    dim: int
    pooling: int
    bags: int
    ids: Tensor
    offsets: Tensor | None = None
    weights: Tensor | None = None
    scores: Tensor | None = None

    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in self[4:] if tensor is not None]

    def buffers(self) -> list[Any]:
        return [None if tensor is None else as_buffer(tensor) for tensor in self[4:]]

    def empty_output(self, dtype: torch.dtype) -> Tensor:
        rows = self.ids.shape[0] if self.pooling == UNPOOLED else self.bags
        return self.ids.new_empty((rows, self.dim), dtype=dtype)


class Call(NamedTuple):
    """A list of features or, if it has `columns`, a flat batch of `count` features.

    `columns` spells each column's feature, table and pooling. As text it can be an operator's
    argument, and finding its layout costs the same for any number of features.
    """

    features: list[Feature]
    columns: str = ""
    count: int = 0  # type: ignore[assignment]

    def size(self) -> int:
        return sum([feature.ids.shape[0] for feature in self.features])

    def empty_outputs(self, dtype: torch.dtype) -> list[Tensor]:
        """The tables write no float64."""
        dtype = torch.float32 if dtype == torch.float64 else dtype
        return [feature.empty_output(dtype) for feature in self.features]

    def empty_tape(self, purpose: int) -> Tensor | None:
        factors = any([each.weights is not None or each.pooling == MEAN for each in self.features])
        scores = any([each.scores is not None for each in self.features])
        return tape_for(purpose, self.size() + self.count, self.features[0].ids, factors, scores)


def spell_columns(columns: Sequence[tuple[int, int, int]]) -> str:
    return " ".join([f"{feature}:{table}:{pooling}" for feature, table, pooling in columns])


def read_columns(text: str) -> list[list[int]]:
    return [[*map(int, column.split(":"))] for column in text.split()]


class NativeInputs:
    """Turns calls into what one set of C++ tables takes, and remembers their layouts."""

    def __init__(self, lay_out: Callable[[list[_core.Column]], _core.Layout]) -> None:
        self._lay_out = lay_out
        self._layouts: dict[str, _core.Layout] = {}

    def __call__(self, call: Call) -> _core.Input:
        if not call.columns:
            return _core.Input.listed(
                [
                    _core.Feature(f.table, POOLINGS[f.pooling], f.bags, *f.buffers())
                    for f in call.features
                ]
            )
        if (layout := self._layouts.get(call.columns)) is None:
            layout = self._layouts[call.columns] = self._lay_out(
                [_core.Column(f, t, POOLINGS[p]) for f, t, p in read_columns(call.columns)]
            )
        [batch] = call.features
        return _core.Input.flat(layout, call.count, batch.bags, *batch.buffers())


def tape_for(
    purpose: int, ids: int, beside: Tensor, factors: bool, scores: bool, uses: bool = False
) -> Tensor | None:
    if purpose == NO_GRAD:
        return None
    contents = (True, False, False, True) if purpose == UPDATE else (factors, scores, uses, False)
    return _tape(contents, ids, beside)


def tape_for_fold(ids: Tensor) -> Tensor:
    return _tape((False, True, True, False), ids.shape[0], ids)


def _tape(contents: tuple[bool, ...], ids: int, beside: Tensor) -> Tensor:
    return beside.new_empty((ids + _TAPE_BLOCK) * TAPE_BYTES_AN_ID[contents], dtype=torch.uint8)


def refuse_export() -> None:
    """An exported program would have the calls on the tables, but not their rows."""
    # Some versions of Dynamo take torch.compiler.is_exporting() to be always true.
    if torch.compiler._is_exporting_flag or torch.jit.is_tracing():
        raise RuntimeError(
            "torch.export and torch.jit.trace cannot record EmberKV's tables. Export "
            "emberkv.torch.freeze(model), or use torch.compile"
        )


def as_buffer(tensor: Tensor | None) -> Any:
    return None if tensor is None else to_dlpack(tensor)


def with_dense_rows(gradient: Tensor) -> Tensor:
    """The rows may lie apart, as they do behind a torch.cat, and so need no copy."""
    between_rows, within_row = gradient.stride()
    dense = within_row == 1 and between_rows >= gradient.shape[1]
    return gradient if dense else gradient.clone(memory_format=torch.contiguous_format)
