"""The two operators, and the autograd function that joins them. torch.compile traces all three."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from emberkv import _core
from emberkv._arrays import lend
from emberkv.torch._engine import Engine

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


def look_up(engine: Engine, features: list[Feature]) -> list[Tensor]:
    """Changes nothing, and gives the tables no gradient."""
    outputs = _empty_outputs(features)
    _forward_call()(outputs, None, engine.forward_handle, *_columns(features))
    return outputs


def train(engine: Engine, anchor: Tensor, features: list[Feature]) -> list[Tensor]:
    """Inserts new ids, and updates the rows when the outputs get their gradients."""
    # An eager step starts the device first, so that autograd's bookkeeping overlaps its work.
    started = None if torch.compiler.is_compiling() else _start(engine.forward_handle, features)
    handles = engine.forward_handle, engine.backward_handle
    return list(_Train.apply(anchor, *handles, features, started))


class _Started(NamedTuple):
    outputs: list[Tensor]
    tape: Tensor
    columns: tuple[list[Any], ...]


def _start(handle: Tensor, features: list[Feature]) -> _Started:
    outputs, tape, columns = _empty_outputs(features), _empty_tape(features), _columns(features)
    _forward_call()(outputs, tape, handle, *columns)
    return _Started(outputs, tape, columns)


class _Train(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        anchor: Tensor,
        forward_handle: Tensor,
        backward_handle: Tensor,
        features: list[Feature],
        started: _Started | None,
    ) -> tuple[Tensor, ...]:
        outputs, tape, ctx.columns = started or _start(forward_handle, features)
        ctx.handle = backward_handle
        ctx.save_for_backward(tape)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None, None]:
        [tape] = ctx.saved_tensors
        of_anchor = _backward_call()(list(gradients), tape, ctx.handle, *ctx.columns)
        return of_anchor, None, None, None, None


# PyTorch's dispatcher would add a good share to an eager step, and only the compiler needs it.


def _forward_call() -> Any:
    return torch.ops.emberkv.forward if torch.compiler.is_compiling() else _forward


def _backward_call() -> Any:
    return torch.ops.emberkv.backward if torch.compiler.is_compiling() else _backward


def _empty_outputs(features: list[Feature]) -> list[Tensor]:
    return [
        feature.ids.new_empty((_output_rows(feature), feature.dim), dtype=torch.float32)
        for feature in features
    ]


def _output_rows(feature: Feature) -> int:
    if feature.offsets is None:
        return feature.ids.shape[0]
    return feature.offsets.shape[0] - (1 if feature.offsets_include_end else 0)


def _empty_tape(features: list[Feature]) -> Tensor:
    ids = sum(feature.ids.shape[0] for feature in features)
    return features[0].ids.new_empty((ids + _TAPE_BLOCK) * _TAPE_BYTES_AN_ID, dtype=torch.uint8)


def _columns(features: list[Feature]) -> tuple[list[Any], ...]:
    """Operators take lists, but no structs. To them the weights are constants."""
    *columns, weights, scores = map(list, zip(*features, strict=True))
    return (*columns, [None if each is None else each.detach() for each in weights], scores)


# The operators. Each ends with a list for every field of Feature. The handle, which is always on
# the CPU, must not come first: Inductor takes an operator's device from its first tensor.


def _forward(
    outputs: list[Tensor], tape: Tensor | None, handle: Tensor, *columns: list[Any]
) -> None:
    engine = Engine.of(handle)
    if engine is None:
        raise RuntimeError("the module that this graph was traced from no longer exists")
    if tape is None:
        engine.core.lookup(_native(columns), [*map(lend, outputs)], engine.stream())
    else:
        engine.core.forward(_native(columns), [*map(lend, outputs)], lend(tape), engine.stream())


def _backward(gradients: list[Tensor], tape: Tensor, handle: Tensor, *columns: list[Any]) -> Tensor:
    if engine := Engine.of(handle):  # An output may outlive its module.
        engine.backward(_native(columns), [*map(_with_dense_rows, gradients)], tape)
    return _anchor_gradient(gradients, tape)


def _anchor_gradient(gradients: list[Tensor], tape: Tensor, *_: Any) -> Tensor:
    """A zero, which disturbs neither dense optimizers nor clipping."""
    return tape.new_zeros(1, dtype=torch.float32)


def _native(columns: tuple[list[Any], ...]) -> list[_core.Feature]:
    return [
        _core.Feature(table, _POOLINGS[pooling], offsets_include_end, *map(lend, tensors))
        for table, _, pooling, offsets_include_end, *tensors in zip(*columns, strict=True)
    ]


def _with_dense_rows(gradient: Tensor) -> Tensor:
    """The rows may lie apart, as they do behind a torch.cat, and so need no copy."""
    dense = gradient.stride(1) == 1 and gradient.stride(0) >= gradient.shape[1]
    return gradient if dense else gradient.contiguous()


def _define(name: str, arguments: str, result: str, kernel: Any, fake: Any) -> None:
    # Nothing writes to the handle. Saying so shows the compiler that the tables change, and keeps
    # it from dropping, merging or reordering calls. Inductor would reorder mere ordered effects.
    schema = (
        f"({arguments}, Tensor(a!) handle, int[] tables, int[] dims, int[] poolings, "
        "bool[] offsets_include_end, Tensor[] ids, Tensor?[] offsets, Tensor?[] weights, "
        f"Tensor?[] scores) -> {result}"
    )
    # The compiler's own CUDA graphs would take a table's scratch for a leak from their pool.
    torch.library.define(f"emberkv::{name}", schema, tags=[torch.Tag.cudagraph_unsafe])
    torch.library.register_kernel(f"emberkv::{name}", None, kernel)
    torch.library.register_fake(f"emberkv::{name}", fake)


_define("forward", "Tensor(b!)[] outputs, Tensor(c!)? tape", "()", _forward, lambda *_: None)
_define("backward", "Tensor[] gradients, Tensor tape", "Tensor", _backward, _anchor_gradient)
