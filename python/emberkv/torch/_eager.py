"""Calls the tables without torch.compile. The dispatcher would add a good share to each step."""

import weakref
from typing import Any

import torch
from torch import Tensor

from emberkv.torch._call import Feature, empty_tape
from emberkv.torch._engine import Engine


def look_up(engine: Engine, features: list[Feature]) -> list[Tensor]:
    """Changes nothing, and gives the tables no gradient."""
    outputs = [feature.empty_output() for feature in features]
    engine.forward([feature.native() for feature in features], outputs, None)
    return outputs


def train(engine: Engine, anchor: Tensor, features: list[Feature]) -> list[Tensor]:
    """Inserts new ids, and updates the rows when the outputs get their gradients."""
    native = [feature.native() for feature in features]
    outputs, tape = [feature.empty_output() for feature in features], empty_tape(features)
    engine.forward(native, outputs, tape)  # First, so that the device works while autograd does.
    return list(_Attach.apply(anchor, (weakref.ref(engine), native, outputs, tape)))


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, call: tuple[Any, ...]) -> tuple[Tensor, ...]:
        ctx.engine, ctx.native, outputs, tape = call
        ctx.save_for_backward(tape)
        ctx.set_materialize_grads(False)  # Zeros would still move rows, by momentum or decay.
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, None]:
        if engine := ctx.engine():  # An output may outlive its module.
            engine.backward(ctx.native, gradients, *ctx.saved_tensors)
        return None, None
