"""Sends gradients to their owners at the very end of a backward.

The order in which autograd reaches the modules, and DistributedDataParallel's buckets, depends on
each rank's own graph. Sent from there, the collectives of two ranks could come in different orders.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_flatten, tree_unflatten

from emberkv._device import current_stream
from emberkv.torch._ranks import Ranks
from emberkv.torch._training.pending import after_backward


class _Transfer:
    def __init__(self, ranks: Ranks, sums: Tensor, arrived: Tensor) -> None:
        self._ranks = ranks
        self._tensors: tuple[Tensor, ...] = sums, arrived
        self._stream = current_stream(str(sums.device))

    @property
    def is_done(self) -> bool:
        return not self._tensors

    def finish(self) -> None:
        if self.is_done:
            return
        sums, arrived = self._tensors
        if current_stream(str(sums.device)) != self._stream:  # Autograd has joined the two.
            for tensor in (sums, arrived):
                tensor.record_stream(torch.cuda.current_stream(sums.device))
        self._ranks.all_to_all(sums, arrived)
        self._tensors = ()  # Only now, or a step after a failure would apply what never arrived.


_outbox: list[tuple[int, _Transfer, Callable[[], Any]]] = []


def send_after_backward(
    ranks: Ranks, sums: Tensor, arrived: Tensor, order: int, then: Callable[[], Any]
) -> _Transfer:
    """Transfers go by their `order`. One that is needed sooner can be finished by hand."""
    transfer = _Transfer(ranks, sums, arrived)
    _outbox.append((order, transfer, then))
    after_backward(lambda: after_backward(_send_all))  # Behind the callbacks of DDP and FSDP.
    return transfer


@torch.compiler.disable
def _send_all() -> None:
    waiting = sorted(_outbox, key=lambda each: each[0])
    _outbox.clear()
    for _, transfer, _ in waiting:
        transfer.finish()
    for _, _, then in waiting:
        then()


def keep_in_backward(output: Tensor) -> None:
    """Under find_unused_parameters, one rank's loss may ignore the module and another's use it.

    All must then send gradients, so this ties the module's output to the model's.
    """
    wrapper: Any = DistributedDataParallel._get_active_ddp_module()
    if wrapper is None or not wrapper.find_unused_parameters or not output.requires_grad:
        return
    post_forward = wrapper._post_forward

    def tie_then_post_forward(result: Any) -> Any:
        vars(wrapper).pop("_post_forward", None)
        leaves, structure = tree_flatten(result)
        tied = [
            _Tie.apply(each, output) if isinstance(each, Tensor) and each.requires_grad else each
            for each in leaves
        ]
        return post_forward(tree_unflatten(tied, structure))

    wrapper._post_forward = tie_then_post_forward


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, other: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        return gradient, None
