"""The gradients between a backward and its step.

A lookup's backward only *stages* its batch. That counts once autograd accumulates into the module's
parameter, which `torch.autograd.grad` never does. The batch then joins the Accumulation that the
parameter's `.grad` stands for, so it lasts just as long as a dense gradient would.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from emberkv._device import capturing
from emberkv.torch._training.accumulation import Accumulation, Batch, CopyPolicy, Scale, sum_apart
from emberkv.torch._training.anchor import SHAPE
from emberkv.torch._training.gradient import RowGradient
from emberkv.torch._training.table_set import TableSet
from emberkv.torch._training.values import RowValues

_CAPTURE_ALL = (
    "a CUDA graph has captured the backward of an EmberKV module without its step, so replays "
    "cannot train the rows. Capture the optimizer's step() in the same graph, or keep the module "
    "out of it"
)


class Pending:
    def __init__(self, table_set: TableSet) -> None:
        self._table_set = weakref.proxy(table_set)
        self._anchor = table_set.anchor
        self.parameter = table_set.anchor.parameter
        self._staged: dict[int, list[Batch]] = {}  # By autograd's task, since those can nest.
        self._accumulation: Accumulation | None = None
        self._left_out = False  # Whether a staged batch was left out since the last step.
        self._graph_lacks_step = False
        self._copying = CopyPolicy()
        self.on_backward: Callable[[int], None] = lambda task: None

        learns = self.parameter.requires_grad
        commit = weakref.WeakMethod(self._commit)
        self.parameter.requires_grad_().register_post_accumulate_grad_hook(
            lambda _: method() if (method := commit()) else None
        )
        self.parameter.requires_grad_(learns)

    def __del__(self) -> None:
        if self._accumulation is not None:  # An optimizer may keep the parameter.
            self._accumulation.close()

    def gradient(self) -> RowGradient | None:
        """The parameter's, unless it has been applied or discarded."""
        gradient = self.parameter.grad
        if not isinstance(gradient, RowGradient) or gradient.is_empty():
            return None
        if gradient.accumulation is not self._accumulation:
            raise RuntimeError("the parameter of an EmberKV module has another module's gradient")
        return gradient

    def before_forward(self) -> None:
        anchor = self._anchor
        if anchor.displaced_gradient is not None:
            self._reinstate(anchor.displaced_gradient)
            anchor.displaced_gradient = None
        if self._staged and torch._C._current_graph_task_id() == -1:
            self._staged.clear()  # A backward has failed.
        accumulation = self._accumulation
        if accumulation is not None and accumulation.holds_any() and self.gradient() is not None:
            accumulation.stop_borrowing()

    def stage(self, batch: Batch) -> None:
        task = torch._C._current_graph_task_id()
        if task not in self._staged:
            self._staged[task] = []
            after_backward(partial(self._end, task, capturing(self._table_set.device)))
        self._staged[task].append(batch)

    def staged(self) -> RowValues:
        """The gradient of the backward that is running. It is summed only if it is read."""
        staged = self._staged.get(torch._C._current_graph_task_id(), [])
        batches = [each if each.owns_gradients else each.copied() for each in staged]
        return RowValues(partial(sum_apart, self._table_set, batches), SHAPE, self.parameter)

    @torch.compiler.disable  # A compiled function may call backward().
    def _commit(self) -> None:
        table_set, task = self._table_set, torch._C._current_graph_task_id()
        batches = self._staged.pop(task, [])
        arrived = self.parameter.grad
        if not table_set.shared.accumulate or arrived is None:
            return
        if self._graph_lacks_step and not batches:
            raise RuntimeError(_CAPTURE_ALL)
        if not isinstance(arrived, RowGradient):
            self.parameter.grad = None
            table_set.anchor.check_unused(arrived)

        gradient = self.gradient()
        if gradient is None:
            self.drop("its .grad was replaced, and another backward has run since")
            accumulation = self._accumulation = Accumulation(table_set, self._copying)
        else:
            self._copying.copy_always()
            accumulation = gradient.accumulation
            if not gradient.scale.is_one():
                accumulation.fold(gradient.scale)
        if isinstance(arrived, RowGradient):  # The program may hold it, as it may a dense one.
            gradient = arrived
            gradient.scale.become(Scale(accumulation))
        else:
            self.parameter.grad = gradient = RowGradient(
                Scale(accumulation), table_set.torch_device
            )
        accumulation.note_change(gradient.scale)
        if table_set.under_ddp:  # With gradient_as_bucket_view, it replaces .grad.
            after_backward(lambda: after_backward(partial(self._reinstate, gradient)))

        for batch in batches:
            accumulation.add(batch)
        accumulation.fold_if_large()
        if batches:
            self._graph_lacks_step = accumulation.captured
            self.on_backward(task)

    def save_memory(self) -> None:
        if self._accumulation is not None:
            self._accumulation.fold_if_large()

    def _reinstate(self, gradient: Tensor) -> None:
        if type(self.parameter.grad) is Tensor:
            self.parameter.grad = gradient

    def _end(self, task: int, captured: bool) -> None:
        if self._staged.pop(task, None):
            self._left_out = True
            self._graph_lacks_step |= captured

    def step(self, rate: float | Tensor, optimizer: torch.optim.Optimizer) -> None:
        """`optimizer` may have been given a GradScaler's scale and overflow flag."""
        if self._graph_lacks_step and not capturing(self._table_set.device):
            raise RuntimeError(_CAPTURE_ALL)
        awaited = self._left_out or (self._accumulation and self._accumulation.holds_any())
        if awaited and type(self.parameter.grad) in (Tensor, RowValues):
            raise RuntimeError(
                "the .grad of an EmberKV module's parameter was replaced by a plain tensor, which "
                "has no gradient for the rows. Let backward() set it, and change it in place"
            )
        gradient = self.gradient()
        self._left_out = self._graph_lacks_step = False
        if gradient is None:
            return self.drop()
        gradient.accumulation.apply(gradient.scale, *_from_scaler(gradient, optimizer), rate)
        self._copying.note_step()

    def drop(self, why_lost: str = "") -> None:
        accumulation, self._accumulation = self._accumulation, None
        if accumulation is not None:
            accumulation.drop(why_lost)


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def _from_scaler(
    gradient: RowGradient, optimizer: torch.optim.Optimizer
) -> tuple[Tensor | None, Tensor | None]:
    """Returns the scale that is still to be divided by, and the flag of an overflow.

    A fused optimizer is stepped whatever happened, and is left to unscale by itself. The scaler has
    then just checked the gradient by unscaling it by 1. Any earlier unscaling was another
    optimizer's, and a true one.
    """
    scale = gradient.scale
    over = vars(optimizer).get("grad_scale") if len(scale.overflows) <= 1 else None
    flags = [*scale.overflows]
    if isinstance(overflow := vars(optimizer).get("found_inf"), Tensor):
        flags[-1:] = [overflow]
    flags = [flag.to(gradient.device, non_blocking=True) for flag in flags]
    over = None if over is None else over.to(gradient.device, non_blocking=True)
    return over, sum(flags[1:], flags[0]) if flags else None
