"""The calls of _eager as torch.compile needs them: two operators and an autograd function."""

from typing import Any

import torch
from torch import Tensor

from emberkv import _core
from emberkv.torch._call import Feature, empty_tape
from emberkv.torch._engine import Engine


def look_up(engine: Engine, features: list[Feature]) -> list[Tensor]:
    outputs = [feature.empty_output() for feature in features]
    torch.ops.emberkv.forward(outputs, None, engine.forward_handle, *_columns(features))
    return outputs


def train(engine: Engine, anchor: Tensor, features: list[Feature]) -> list[Tensor]:
    return list(_Train.apply(anchor, engine.forward_handle, engine.backward_handle, features))


class _Train(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        anchor: Tensor,
        forward_handle: Tensor,
        backward_handle: Tensor,
        features: list[Feature],
    ) -> tuple[Tensor, ...]:
        outputs, tape = [feature.empty_output() for feature in features], empty_tape(features)
        ctx.handle, ctx.columns = backward_handle, _columns(features)
        torch.ops.emberkv.forward(outputs, tape, forward_handle, *ctx.columns)
        ctx.save_for_backward(tape)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        [tape] = ctx.saved_tensors
        of_anchor = torch.ops.emberkv.backward(list(gradients), tape, ctx.handle, *ctx.columns)
        return of_anchor, None, None, None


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
    engine.forward(_native(columns), outputs, tape)


def _backward(gradients: list[Tensor], tape: Tensor, handle: Tensor, *columns: list[Any]) -> Tensor:
    if engine := Engine.of(handle):  # An output may outlive its module.
        engine.backward(_native(columns), gradients, tape)
    return _anchor_gradient(gradients, tape)


def _anchor_gradient(gradients: list[Tensor], tape: Tensor, *_: Any) -> Tensor:
    """A zero, which disturbs neither dense optimizers nor clipping."""
    return tape.new_zeros(1, dtype=torch.float32)


def _native(columns: tuple[list[Any], ...]) -> list[_core.Feature]:
    return [Feature(*fields).native() for fields in zip(*columns, strict=True)]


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
