"""Joins the tables to autograd. Eager, compiled and sharded calls differ only in their Lookup."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from emberkv.torch._call import (
    NO_GRAD,
    NO_RECEIPT,
    WEIGHTS_ONLY,
    Call,
    as_buffer,
    with_dense_rows,
)
from emberkv.torch._training.accumulation import Batch
from emberkv.torch._training.engine import Engine

Gradients = Sequence[Tensor | None]


class Lookup(Protocol):
    """One call's way to its rows and back."""

    def forward(self) -> tuple[list[Tensor], Tensor | None]:
        """Returns the outputs and the tape."""

    def backward(
        self, gradients: Gradients, tape: Tensor, weighs: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        """Returns the anchor's gradient and, if it `weighs`, one for each id's weight."""


def run(lookup: Lookup, call: Call, purpose: int, anchor: Tensor) -> list[Tensor]:
    if purpose == NO_GRAD:
        return lookup.forward()[0]
    weights = [each.weights for each in call.features] if learns_weights(call) else []
    return list(_Embed.apply(lookup, call, anchor if purpose != WEIGHTS_ONLY else None, *weights))


def learns_weights(call: Call) -> bool:
    return any([each.weights is not None and each.weights.requires_grad for each in call.features])


class _Embed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, lookup: Lookup, call: Call, anchor: Tensor | None, *weights: Tensor | None
    ) -> tuple[Tensor, ...]:
        outputs, tape = lookup.forward()
        ctx.lookup = lookup
        ctx.sizes = [feature.ids.shape[0] for feature in call.features] if weights else []
        ctx.save_for_backward(tape)
        ctx.set_materialize_grads(False)  # Zeros would still move rows, by momentum or decay.
        return tuple(outputs)

    @staticmethod
    @torch.compiler.disable  # A compiled function may call backward().
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        if torch.is_grad_enabled():  # Under create_graph.
            return _LastDerivative.apply(ctx, *gradients)
        [tape], wanted = ctx.saved_tensors, ctx.needs_input_grad
        of_anchor, of_ids = ctx.lookup.backward(gradients, tape, bool(ctx.sizes))
        of_weights = of_ids.split(ctx.sizes) if of_ids is not None else [None] * len(ctx.sizes)
        found = (None, None, of_anchor, *of_weights)
        return tuple([each if wants else None for each, wants in zip(found, wanted, strict=True)])


class _LastDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, of_embed: Any, *gradients: Tensor | None) -> Any:
        return _Embed.backward(of_embed, *gradients)

    @staticmethod
    def backward(ctx: Any, *unused: Tensor | None) -> None:
        raise RuntimeError(
            "the gradient of an EmberKV module's rows or weights cannot be differentiated. Take "
            "the first gradient with respect to the module's output instead"
        )


class LocalLookup:
    """Straight to this process's tables. An output may outlive them."""

    def __init__(self, engine: Engine, call: Call, purpose: int) -> None:
        self._engine = weakref.ref(engine)
        self._call = call
        self._purpose = purpose
        self._input = engine.input_for(call)
        self._receipt = NO_RECEIPT

    def forward(self) -> tuple[list[Tensor], Tensor | None]:
        engine = self._engine()
        assert engine is not None
        outputs = self._call.empty_outputs(engine.shared.output_dtype)
        tape = self._call.empty_tape(self._purpose)
        self._receipt = engine.forward(self._input, outputs, tape, self._purpose)
        return outputs, tape

    def backward(
        self, gradients: Gradients, tape: Tensor, weighs: bool, reused: bool = False
    ) -> tuple[Tensor | None, Tensor | None]:
        """`reused` says that the caller will overwrite the gradients and the tape."""
        engine = self._engine()
        if engine is None or all([each is None for each in gradients]):
            return None, None
        dense = [None if each is None else with_dense_rows(each.detach()) for each in gradients]
        size = self._call.size()
        of_ids = None
        if weighs:
            of_ids = tape.new_empty(size, dtype=torch.float32)
            buffers = [*map(as_buffer, dense)], as_buffer(tape), as_buffer(of_ids)
            engine.core.weight_gradients(self._input, *buffers, engine.stream())
        if self._purpose == WEIGHTS_ONLY:
            return None, of_ids
        batch = Batch(self._input, dense, tape, size, self._purpose, receipt=self._receipt)
        return engine.backward(batch.copied(with_tape=True) if reused else batch), of_ids
