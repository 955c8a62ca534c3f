"""Tensors that stand for a matrix with a row for each id: the rows, or their gradient.

Like the module's parameter they have a shape of ones, but they compute as the whole matrix would.
Its rows are in no particular order, so what depends on that order raises.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten

_ALIASES = {aten.detach, aten.alias}
_RESHAPES = {aten.view, aten._unsafe_view, aten._reshape_alias, aten.expand}
_ELEMENTWISE = {aten.clone, aten._to_copy, aten.rsub}  # Besides those with PyTorch's tag.
_IGNORE_REPEATS = {aten.max, aten.min, aten.amax, aten.amin, aten.aminmax, aten.any, aten.all}
_IGNORE_ZEROS = {aten.linalg_vector_norm, aten.norm, aten.count_nonzero}


class Elements(NamedTuple):
    """A matrix, whose elements are `values` and `repeats` more of the last of those."""

    ids: list[Tensor]  # By table, those whose rows `values` begins with.
    values: Tensor
    repeats: int
    width: int  # It is 0 if the tables differ in theirs.

    @staticmethod
    def of(tables: Sequence[tuple[Tensor, Tensor]], size: int, beside: Tensor) -> Elements:
        """Each table's ids and rows, filled up with zeros to `size` elements, and at least one."""
        parts = [rows.flatten().float() for _, rows in tables]
        zeros = max(size, 1) - sum(map(len, parts))
        parts.append(torch.zeros(int(zeros > 0), dtype=torch.float32, device=beside.device))
        widths = {rows.shape[1] for _, rows in tables}
        values, repeats = torch.cat(parts), max(zeros - 1, 0)
        width = widths.pop() if len(widths) == 1 else 0
        is_matrix = width > 0 and (len(values) + repeats) % width == 0
        return Elements([ids for ids, _ in tables], values, repeats, width if is_matrix else 0)

    def lines_up_with(self, other: Elements) -> bool:
        sizes = [(len(each.ids), len(each.values), each.repeats) for each in (self, other)]
        pairs = zip(self.ids, other.ids, strict=True)
        return sizes[0] == sizes[1] and all(torch.equal(*pair) for pair in pairs)

    def dense(self, ndim: int) -> Tensor:
        values = torch.cat([self.values, self.values[-1:].expand(self.repeats)])
        return values.view(-1, self.width) if ndim == 2 and self.width else values


class RowValues(Tensor):
    elements: Callable[[], Elements]
    is_copy = False  # Only then can it be written to.

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls, load: Callable[[], Elements], shape: Sequence[int], like: Tensor, is_copy: bool = False
    ) -> RowValues:
        """It calls `load` when it is first read, and has the dtype and device of `like`."""
        tensor: RowValues = Tensor._make_wrapper_subclass(
            cls, shape, dtype=like.dtype, device=like.device
        )
        tensor.elements, tensor.is_copy = cache(load), is_copy
        return tensor

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (shape := shape_of_alias(op, args)) is not None:
            return RowValues(args[0].elements, shape, args[0], args[0].is_copy)
        return compute(op, args, kwargs or {})

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(see the module's table, or its gradient())"

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise refusal("copying or pickling")

    def __deepcopy__(self, memo: Any) -> Any:
        return self.clone()

    def numel(self) -> int:
        _, values, repeats, _ = self.elements()
        return len(values) + repeats

    def nelement(self) -> int:
        return self.numel()

    def tolist(self) -> Any:
        return self.elements().dense(self.ndim).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        values = self.elements().dense(self.ndim).numpy(force=force)
        values.flags.writeable = False
        return values


def refusal(what: Any) -> RuntimeError:
    return RuntimeError(
        f"{what} cannot be done to the rows of an EmberKV module, or to their gradient. Both can "
        "be read, and the gradient can be multiplied by one number, zeroed and clamped in place. "
        "For anything else, such as weight averaging, leave the module's parameter out. Work on "
        "its output, train with a torch.optim optimizer, copy rows with load_state_dict(), and "
        "change them with table.assign()"
    )


def shape_of_alias(op: Any, args: Any) -> Sequence[int] | None:
    """If the operator only gives its first argument another name, or flattens it."""
    if op.overloadpacket in _RESHAPES and args[1] in ([-1], [1], [1, 1], [-1, 1]):
        return [1] * len(args[1])
    is_whole_slice = op.overloadpacket == aten.slice and args[2:] in ((), (0, 2**63 - 1))
    return args[0].shape if op.overloadpacket in _ALIASES or is_whole_slice else None


def takes_only_shape(op: Any) -> bool:
    name = op.overloadpacket.__name__
    return name.endswith("_like") or name.startswith("new_")  # type: ignore[no-any-return]


def compute(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an operator that has RowValues among its arguments."""
    kind = op.overloadpacket
    if takes_only_shape(op):
        like = torch.empty(args[0].shape, dtype=args[0].dtype, device=args[0].device)
        return op(like, *args[1:], **kwargs)
    is_elementwise = torch.Tag.pointwise in op.tags or kind in _ELEMENTWISE
    may_write = is_elementwise and "out" not in kwargs and getattr(args[0], "is_copy", False)
    if op.is_view or (op._schema.is_mutable and not may_write):
        raise refusal(kind)
    if kind.__name__.startswith("_foreach_"):
        return _one_by_one(op, args, kwargs)
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
    ours = [each for each in tensors if isinstance(each, RowValues)]
    # In a backward, one element is what a reduction has passed back.
    most_plain_ndim = 0 if torch._C._current_graph_task_id() == -1 else 2
    plain = [each for each in tensors if not isinstance(each, RowValues)]
    if kind != aten.cat:
        if any(each.ndim > most_plain_ndim or each.numel() != 1 for each in plain):
            raise refusal(f"{kind} with another tensor")
        if not all(ours[0].elements().lines_up_with(each.elements()) for each in ours[1:]):
            if kind == aten.equal:
                return False
            raise refusal(f"{kind} with the values of other ids")

    def run(take: Callable[[RowValues], Tensor]) -> Any:
        taken = tree_map_only(RowValues, take, (args, kwargs))
        return op(*taken[0], **taken[1])

    if is_elementwise:
        result = run(lambda each: each.elements().values)
        if op._schema.is_mutable:
            return args[0]
        if not isinstance(result, Tensor):
            return result
        elements = ours[0].elements()._replace(values=result.flatten())
        return RowValues(lambda: elements, ours[0].shape, result, is_copy=True)

    # What reduces all elements seldom needs the repeated ones, which may be nearly all.
    named = dict(zip([each.name for each in op._schema.arguments], args, strict=False)) | kwargs
    if len(tensors) == 1 and named.get("dim") in (None, []):
        _, values, repeats, _ = ours[0].elements()
        order = named.get("ord", named.get("p"))
        if kind in (aten.sum, aten.mean):
            total = values.sum(dtype=named.get("dtype")) + (repeats and repeats * values[-1])
            return total if kind == aten.sum else total / (len(values) + repeats)
        ignores_zeros = kind in _IGNORE_ZEROS and (order is None or order >= 0)
        if kind in _IGNORE_REPEATS or (ignores_zeros and values[-1] == 0):
            return run(lambda _: values)
    return run(lambda each: each.elements().dense(each.ndim))


def _one_by_one(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    name = op.overloadpacket.__name__.removeprefix("_foreach_")
    single = torch.linalg.vector_norm if name == "norm" else getattr(torch, name)
    return [
        single(*[each[i] if isinstance(each, list) else each for each in args], **kwargs)
        for i in range(len(args[0]))
    ]
