"""What a module's parameter has for its `.grad`: a tensor that stands for the rows' gradient.

It sees what is done to it. Scaling it is only noted, for the step to apply, and its norm is
computed only when someone asks. What cannot be done exactly raises.
"""

from __future__ import annotations

import math
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._foreach_utils import _foreach_supported_types
from torch.utils._pytree import tree_leaves

from emberkv.torch._training.accumulation import Accumulation, Scale
from emberkv.torch._training.anchor import SHAPE
from emberkv.torch._training.values import Elements, RowValues, compute, refusal, shape_of_alias

aten = torch.ops.aten


class RowGradient(RowValues):
    scale: Scale

    def __new__(
        cls, scale: Scale, device: torch.device, shape: Sequence[int] = SHAPE
    ) -> RowGradient:
        gradient: RowGradient = Tensor._make_wrapper_subclass(
            cls, shape, dtype=torch.float32, device=device
        )
        gradient.scale = scale
        return gradient

    @property
    def accumulation(self) -> Accumulation:
        return self.scale.accumulation

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        if _assign(aten.copy_, self, other) is NotImplemented:
            raise refusal("setting .data")

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (shape := shape_of_alias(op, args)) is not None:
            return RowGradient(args[0].scale, args[0].device, shape)
        handler = None if "out" in kwargs else _HANDLERS.get(op.overloadpacket)
        if torch._C._current_graph_task_id() != -1:
            handler = _HANDLERS_IN_BACKWARD.get(op, handler)
        result = NotImplemented if handler is None else handler(op, *args, **kwargs)
        if result is not NotImplemented:
            return result
        if op.overloadpacket in _REPLACEMENTS:
            raise refusal(op.overloadpacket)
        return compute(op, args, kwargs)

    def numel(self) -> int:
        return self.accumulation.numel()

    def is_empty(self) -> bool:
        scale = self.scale
        return scale.zeroed or scale.accumulation.is_empty(scale.version)

    def with_scale(self, scale: Scale) -> RowGradient:
        return RowGradient(scale, self.device, self.shape)

    def multiply_by(self, other: Any, divides: bool = False) -> None:
        scale = self.scale
        scale.norm = None
        if isinstance(other, RowValues) or (isinstance(other, Tensor) and other.numel() != 1):
            raise refusal("multiplying by a tensor")
        if not isinstance(other, Tensor) or (other.is_cpu and not self.is_cpu):
            number = float(other)
            scale.factor *= (1 / number if number else math.inf) if divides else number
            return
        times = other.detach().to(self.device, torch.float32).reshape(())
        if divides:
            scale.multiplier = (
                times.reciprocal() if scale.multiplier is None else scale.multiplier / times
            )
        else:
            scale.multiplier = (
                times.clone() if scale.multiplier is None else scale.multiplier * times
            )

    def take_norm(self) -> Tensor:
        """The caller may write to it."""
        norm, self.scale.norm = self.scale.norm, None
        if self.is_empty():
            return torch.zeros((), dtype=torch.float32, device=self.device)
        return self.accumulation.norm(self.scale) if norm is None else norm

    def elements(self) -> Elements:
        elements = self.accumulation.elements(self.is_empty())
        return elements._replace(values=self.scale.applied_to(elements.values))


def _untraced(name: str) -> Any:
    return torch.compiler.disable(lambda *args: getattr(Tensor, name)(*args))


# Dynamo cannot follow the operators that a subclass inherits.
for _name in ("add", "sub", "mul", "truediv", "pow"):
    for _method in (f"__{_name}__", f"__r{_name}__", f"__i{_name}__"):
        setattr(RowValues, _method, _untraced(_method))

# Or one of these in a list would cost all other gradients their fused kernels.
_foreach_supported_types.append(RowGradient)  # type: ignore[arg-type]


# These are meant to replace `.grad`, so they fail at once and not in the step.
_REPLACEMENTS = {aten.clamp, aten.clamp_min, aten.clamp_max, aten.sign, aten.nan_to_num}

# Each handler takes an operator and its arguments, and may return NotImplemented.


def _assign(op: Any, target: Any, source: Any, *unused: Any) -> Any:
    if not isinstance(source, RowGradient):
        return NotImplemented
    if isinstance(target, RowGradient):
        target.scale.become(source.scale)
        return target
    if not _ddp_rebuilds_buckets():
        return NotImplemented
    source.accumulation.note_displaced(source)
    return target.zero_()


def _ddp_rebuilds_buckets() -> bool:
    """With gradient_as_bucket_view, it copies .grad to a new bucket and puts that in its place."""
    code = DistributedDataParallel._pre_forward.__code__
    return any(frame.f_code is code for frame, _ in traceback.walk_stack(sys._getframe()))


def _clone(op: Any, gradient: RowGradient, **unused: Any) -> Any:
    return gradient.with_scale(replace(gradient.scale, norm=None))


def _zero(op: Any, gradient: RowGradient, value: Any = 0) -> Any:
    if isinstance(value, Tensor) or value != 0:
        return NotImplemented
    gradient.scale.zeroed = True
    return gradient


def _scale_in_place(op: Any, gradient: Any, other: Any, **rounding: Any) -> Any:
    if not isinstance(gradient, RowGradient) or any(rounding.values()):
        return NotImplemented
    gradient.multiply_by(other, divides="div" in op.__name__)
    return gradient


def _scale(op: Any, gradient: Any, other: Any, **rounding: Any) -> Any:
    if "mul" in op.__name__ and isinstance(other, RowGradient):
        gradient, other = other, gradient
    if not isinstance(gradient, RowGradient) or isinstance(other, RowValues):
        return NotImplemented
    return _scale_in_place(op, _clone(op, gradient), other, **rounding)


def _negate(op: Any, gradient: RowGradient) -> Any:
    return gradient.mul_(-1) if op._schema.is_mutable else gradient * -1


def _clamp(op: Any, gradient: Any, low: Any = None, high: Any = None) -> Any:
    if "max" in op.__name__:
        low, high = None, low
    if not isinstance(gradient, RowGradient) or isinstance(low, Tensor) or isinstance(high, Tensor):
        return NotImplemented
    if (low or 0) > 0 or (high or 0) < 0:  # That would give every row a gradient.
        return NotImplemented
    if not gradient.is_empty():
        for sums in gradient.accumulation.sums_to_change(gradient.scale):
            sums.clamp_(low, high)
    return gradient


def _norm(op: Any, gradient: RowGradient, order: Any = 2, *rest: Any, **named: Any) -> Any:
    if order not in (2, None) or any(rest) or named.get("dtype") not in (None, torch.float32):
        return NotImplemented
    return gradient.take_norm()


def _split(tensors: Sequence[Tensor]) -> tuple[list[int], list[int]]:
    ours = [i for i, each in enumerate(tensors) if isinstance(each, RowGradient)]
    return ours, [i for i, each in enumerate(tensors) if not isinstance(each, RowGradient)]


def _for_each(single: Any) -> Callable[..., Any]:
    """Runs a foreach operator on the plain tensors, and `single` on each of ours.

    TorchRec's CombinedOptimizer may list the parameter twice, and the second counts as a zero.
    """

    def handle(op: Any, tensors: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        ours, plain = _split(tensors)

        def pick(argument: Any, chosen: Any) -> Any:
            if not isinstance(argument, list):
                return argument
            return argument[chosen] if isinstance(chosen, int) else [argument[i] for i in chosen]

        if any(isinstance(each, RowGradient) for each in tree_leaves(args)):
            return NotImplemented
        results, met = {}, set()
        for i in ours:
            own = _zero(op, _clone(op, tensors[i])) if id(tensors[i]) in met else tensors[i]
            met.add(id(tensors[i]))
            results[i] = single(own, *[pick(a, i) for a in args], **kwargs)
        others = op(*[pick(a, plain) for a in ([*tensors], *args)], **kwargs) if plain else []
        if op._schema.is_mutable:
            return None
        results |= dict(zip(plain, others, strict=True))
        return [results[i] for i in range(len(tensors))]

    return handle


def _unscale(op: Any, tensors: Sequence[Tensor], overflow: Tensor, inverse: Tensor) -> None:
    """The norm is checked and unscaled in the rows' place. A second optimizer only checks."""
    checked = list(tensors)
    for i in _split(tensors)[0]:
        gradient: Any = tensors[i]
        scale, checked[i] = gradient.scale, gradient.take_norm()
        if not scale.overflows:
            scale.multiplier = inverse if scale.multiplier is None else scale.multiplier * inverse
            scale.norm = checked[i]
        elif len(scale.overflows) == 1 and not scale.zeroed and gradient.is_empty():
            overflow.clamp_(min=scale.overflows[0])  # The first one's step has used it up.
        scale.overflows += (overflow,)
    op(checked, overflow, inverse)


_HANDLERS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.zero_, aten.fill_), _zero),
    **dict.fromkeys((aten.mul_, aten.div_), _scale_in_place),
    **dict.fromkeys((aten.mul, aten.div), _scale),
    **dict.fromkeys((aten.clamp_, aten.clamp_min_, aten.clamp_max_), _clamp),
    **dict.fromkeys((aten.linalg_vector_norm, aten.norm), _norm),
    **dict.fromkeys((aten.neg, aten.neg_), _negate),
    aten.copy_: _assign,
    aten.clone: _clone,
    aten._foreach_zero_: _for_each(Tensor.zero_),
    aten._foreach_mul_: _for_each(RowGradient.multiply_by),
    aten._foreach_div_: _for_each(Tensor.div_),
    aten._foreach_clamp_min_: _for_each(Tensor.clamp_min_),
    aten._foreach_clamp_max_: _for_each(Tensor.clamp_max_),
    aten._foreach_norm: _for_each(torch.linalg.vector_norm),
    aten._amp_foreach_non_finite_check_and_unscale_: _unscale,
}


# Autograd adds the parameter's own gradient to it, and DistributedDataParallel copies it to a
# bucket and back. For both it is a zero.


def _accumulate(op: Any, gradient: Any, other: Any, **named: Any) -> Any:
    if not isinstance(gradient, RowGradient) or isinstance(other, RowGradient) or named:
        return NotImplemented
    gradient.accumulation.check_arrival(other)
    return gradient if op._schema.is_mutable else gradient.with_scale(gradient.scale)


def _copy(op: Any, target: Tensor, *unused: Any) -> Any:
    return target if isinstance(target, RowGradient) else target.zero_()


_HANDLERS_IN_BACKWARD: dict[Any, Callable[..., Any]] = {
    aten.add_.Tensor: _accumulate,
    aten.add.Tensor: _accumulate,
    aten.copy_.default: _copy,
    aten.mul.out: lambda op, *unused, out: out.zero_(),
}
