"""The class of a module's parameter. It reads as the rows, and its version counter sees any write.

PyTorch leaves writes through `.data` out of that counter. Nor does the value show them all: a
clamp, an update by zero or a copy from another module leaves it as it was.
"""

import re
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from inspect import isfunction
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunctionSubclass as AsPlainTensors
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from emberkv.torch._training.values import (
    RowValues,
    compute,
    refusal,
    shape_of_alias,
    takes_only_shape,
)

# The compiler, and the modules of DistributedDataParallel, FSDP and Lightning that broadcast
# parameters or move them to other memory. They mean to read or change no weight.
_FRAMEWORKS = re.compile(
    r"torch\.(distributed\.(utils|fsdp\..+)|nn\.parallel\.distributed|nn\.parameter)"
    r"|torch\._(dynamo|functorch|inductor|subclasses)\..+"
    r"|lightning[._]fabric\.strategies\.launchers\.multiprocessing"
)
_GO_BETWEENS = (__name__, "torch._tensor", "torch.overrides", "torch._dynamo.eval_frame")

_DATA: Any = Tensor.data
_GRAD: Any = Tensor.grad
# The transposes, and the methods that Dynamo takes for attributes and then cannot trace.
_READING_GETTERS = [getattr(Tensor, name).__get__ for name in ("T", "mT", "H", "mH")] + [
    each.__get__ for name, each in vars(Tensor).items() if isfunction(each) and name[0] != "_"
]
_UNWATCHED = (torch.autograd.backward, Tensor.share_memory_)
_METADATA = {getattr(torch.ops.aten, name) for name in ("is_set_to", "is_same_size", "is_pinned")}


class Owner(Protocol):
    """The tables that a parameter stands for. Each call gives None where it stands for nothing."""

    def rows(self) -> RowValues | None: ...

    def numel(self) -> int: ...

    def staged_gradient(self) -> RowValues | None:
        """That of the backward which is running."""


#: By the id of their parameter.
owners: weakref.WeakValueDictionary[int, Owner] = weakref.WeakValueDictionary()


class _Tracked(Tensor):
    """The parameter or an alias of it, which shares its version counter."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with AsPlainTensors():
            if func.__name__ in ("__get__", "__set__") and func not in _READING_GETTERS:
                return func(*args)
            return _call(func, args, kwargs or {})

    @property
    def data(self) -> Tensor:
        return self.detach()  # type: ignore[no-any-return]

    @data.setter
    @torch.compiler.disable
    def data(self, other: Tensor) -> None:
        """`p.data = p.data.float()` is no write, since it leaves the parameter its memory."""
        with AsPlainTensors():
            before = self.data_ptr()
            if not isinstance(other, RowValues):
                replace_untracked(self, other)
            is_write = isinstance(other, RowValues) or self.data_ptr() != before
            if is_write and isinstance(self, nn.Parameter) and not _caller_is_a_framework():
                torch.autograd.graph.increment_version(self)

    @torch.compiler.disable
    def detach(self) -> Tensor:
        if _caller_is_a_framework():
            return untracked(self)
        return _alias(Tensor._make_subclass(_Tracked, self), self)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return "the rows of an EmberKV module (see its table)"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return untracked(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.clone()


class AnchorParameter(nn.Parameter, _Tracked):
    """It has no attributes, and is pickled as a plain Parameter."""

    __torch_function__ = vars(_Tracked)["__torch_function__"]
    __repr__ = _Tracked.__repr__

    # A step uses it a dozen times, and the way through __torch_function__ is ten times as long.
    @property
    def grad(self) -> Tensor | None:
        with AsPlainTensors():
            return _GRAD.__get__(self)  # type: ignore[no-any-return]

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        with AsPlainTensors():
            _GRAD.__set__(self, gradient)


def untracked(parameter: Tensor) -> Tensor:
    """What `.data` is for any other tensor: an alias with a version counter of its own."""
    with AsPlainTensors():
        return _DATA.__get__(parameter)  # type: ignore[no-any-return]


def replace_untracked(parameter: Tensor, other: Tensor) -> None:
    with AsPlainTensors():
        _DATA.__set__(parameter, other)


def _alias(tensor: Tensor, of: Tensor) -> Tensor:
    vars(tensor)["parameter"] = _parameter_of(of)
    return tensor


def _parameter_of(tensor: Tensor) -> Tensor:
    return vars(tensor).get("parameter", tensor)  # type: ignore[no-any-return]


def _memory_of(tensor: Tensor) -> int | None:
    is_dense = type(tensor) is Tensor and tensor.layout == torch.strided
    return tensor.untyped_storage()._cdata if is_dense or isinstance(tensor, _Tracked) else None


@torch.compiler.disable
def _call(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    tracked = [each for each in tree_leaves((args, kwargs)) if isinstance(each, _Tracked)]
    owned = {_memory_of(each): each for each in tracked if id(_parameter_of(each)) in owners}
    if not owned or func in _UNWATCHED or _caller_is_a_framework():
        return func(*args, **kwargs)
    if func in (Tensor.numel, Tensor.nelement, torch.numel):
        return owners[id(_parameter_of(tracked[0]))].numel()
    if func is torch.autograd.grad:
        with ExitStack() as hooks:
            for each in owned.values():
                if isinstance(each, nn.Parameter) and each.requires_grad:
                    hooks.enter_context(each.register_hook(_ShowGradient(owners[id(each)])))
            return func(*args, **kwargs)

    reading = _Reading(owned)
    if func in (Tensor.numpy, Tensor.tolist):  # These run no operator.
        return getattr(reading.rows_for(args[0]), func.__name__)(**kwargs)
    if func is Tensor.__array__:
        return Tensor.__array__(reading.rows_for(args[0]), *args[1:], **kwargs)
    with reading:
        result = func(*args, **kwargs)
    if type(result) is Tensor and (viewed := owned.get(_memory_of(result))) is not None:
        result.__class__ = _Tracked  # as_subclass() would add a node to the autograd graph.
        return _alias(result, viewed)
    return result


class _Reading(TorchDispatchMode):
    """Gives operators the rows in the place of some parameters. A write goes to the parameter."""

    def __init__(self, by_memory: dict[int | None, Any]) -> None:
        super().__init__()
        self._by_memory = by_memory

    def rows_for(self, tensor: Tensor) -> Tensor:
        tracked = self._by_memory.get(_memory_of(tensor))
        rows = None if tracked is None else owners[id(_parameter_of(tracked))].rows()
        return tensor if rows is None else RowValues(rows.elements, tensor.shape, tensor)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        written = tree_leaves(kwargs.get("out", args[0])) if op._schema.is_mutable else []
        if any(_memory_of(each) in self._by_memory for each in written):
            if any(isinstance(each, RowValues) for each in given):
                raise refusal(op.overloadpacket)
            torch.autograd.graph.increment_version(written)
            return op(*args, **kwargs)
        to_meta = getattr(kwargs.get("device"), "type", None) == "meta"
        reads_nothing = op.namespace != "aten" or to_meta or takes_only_shape(op)
        if reads_nothing or op.overloadpacket in _METADATA or shape_of_alias(op, args) is not None:
            return op(*args, **kwargs)
        args, kwargs = tree_map_only(Tensor, self.rows_for, (args, kwargs))
        if any(type(each) is RowValues for each in tree_leaves((args, kwargs))):
            return compute(op, args, kwargs)
        return op(*args, **kwargs)


class _ShowGradient:
    """A hook that makes torch.autograd.grad return the rows' gradient."""

    only_looks = True

    def __init__(self, owner: Owner) -> None:
        self._owner = owner

    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        shown = None if gradient is None else self._owner.staged_gradient()
        return None if shown is None else _InPlaceOf.apply(gradient, [shown])


class _InPlaceOf(torch.autograd.Function):
    """Under create_graph, a second derivative must reach the module, which refuses it."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, shown: list[Tensor]) -> Tensor:
        return shown[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return torch.zeros_like(gradient), None


def _caller_is_a_framework() -> bool:
    frame: Any = sys._getframe(1)
    while frame.f_globals.get("__name__") in _GO_BETWEENS:
        frame = frame.f_back
    return bool(_FRAMEWORKS.fullmatch(frame.f_globals.get("__name__", "")))
