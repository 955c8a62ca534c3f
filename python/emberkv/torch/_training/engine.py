"""A module's tables in training: the forward, the backward and the step."""

from __future__ import annotations

import secrets
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from emberkv import _core
from emberkv._optimizers import SGD, Optimizer
from emberkv.torch._call import NO_RECEIPT, UPDATE, WEIGHTS_ONLY, as_buffer
from emberkv.torch._config import ModuleConfig, TableConfig
from emberkv.torch._training.accumulation import Batch
from emberkv.torch._training.anchor import SHAPE
from emberkv.torch._training.parameter import owners
from emberkv.torch._training.pending import Pending
from emberkv.torch._training.rules import OWN_RATE, Rules
from emberkv.torch._training.shared_memory import SharedStepCount
from emberkv.torch._training.step_hooks import step_with_holders
from emberkv.torch._training.table_set import TableSet
from emberkv.torch._training.unstepped import UnsteppedCheck
from emberkv.torch._training.values import Elements, RowValues

_engines: weakref.WeakValueDictionary[int, Engine] = weakref.WeakValueDictionary()


class Engine(TableSet):
    """Joins the tables to their optimizers, and to the gradient that waits for a step.

    Attributes:
        training: That of the module.
        forward_handle, backward_handle: Stand for the engine in operators, which take no objects.
            As tensors, they let one compiled graph serve every module of the same shape. There are
            two because autograd would refuse one that a later forward had "changed".
    """

    def __init__(
        self,
        configs: dict[str, TableConfig],
        shared: ModuleConfig,
        optimizers: Sequence[Optimizer] | None = None,
        parameter: nn.Parameter | None = None,
    ) -> None:
        own = [SGD() if each.optimizer is None else each.optimizer for each in configs.values()]
        optimizers = [*(optimizers or own)]
        super().__init__(configs, shared, optimizers, parameter)
        self.training = True
        self._has_epochs = any(table._core.has_epochs() for table in self.tables)
        self.rules = Rules(self, optimizers)
        self.pending = Pending(self)
        self.unstepped = UnsteppedCheck(self.pending, self.rules)
        self.shared_steps: SharedStepCount | None = None
        step_with_holders(self.anchor.parameter, self.step)
        owners[id(self.anchor.parameter)] = self

        number = secrets.randbits(63)  # So that a graph from another process finds no engine.
        with torch.inference_mode(False):
            self.forward_handle = torch.tensor([number], device="cpu")
            self.backward_handle = self.forward_handle.clone()
        _engines[number] = self

    @staticmethod
    def of(handle: Tensor) -> Engine | None:
        return _engines.get(int(handle))

    def forward(
        self, input: _core.Input, outputs: Sequence[Tensor], tape: Tensor | None, purpose: int
    ) -> int:
        """Returns the receipt for the backward's Batch."""
        if purpose > WEIGHTS_ONLY:
            self._check_replicas()
            self.pending.before_forward()
        self._check_rows_are_current()
        if self._has_epochs:
            input.renewal = self._renewal(purpose)
        buffers = [*map(as_buffer, outputs)]
        if tape is None:
            self.core.lookup(input, buffers, self.stream())
        elif purpose == UPDATE:
            self.core.forward(input, buffers, as_buffer(tape), self.stream())
        else:
            return self.core.read(input, buffers, as_buffer(tape), self.stream())
        return NO_RECEIPT

    def _renewal(self, purpose: int) -> _core.Renewal:
        """No step may come to keep the ids from expiring, so all but an evaluation renews them."""
        if purpose != UPDATE and (self.training or not self.anchor.parameter.requires_grad):
            return _core.Renewal.all
        return _core.Renewal.frozen if any(self.rules.frozen) else _core.Renewal.none

    def backward(self, batch: Batch) -> Tensor:
        """Returns the gradient of the module's parameter."""
        if batch.purpose == UPDATE:
            buffers = [*map(as_buffer, batch.gradients)], as_buffer(batch.tape)
            self.core.backward(batch.input, *buffers, self.stream())
            if self.shared_steps is not None:
                self.shared_steps.note_step()
        else:
            self.pending.stage(batch)
        return self.anchor.gradient()

    def step(self, optimizer: torch.optim.Optimizer, group: dict[str, Any] | None) -> None:
        """`group` holds the parameter, unless the optimizer is the module's own."""
        if not self.shared.accumulate:
            return
        self.unstepped.note_step()
        rate: float | Tensor = OWN_RATE
        if self.pending.gradient() is not None:
            rules = self.rules
            rate = rules.rate_of_own_step() if group is None else rules.follow(optimizer, group)
            if self.shared_steps is not None:
                self.shared_steps.note_step()
        self.pending.step(rate, optimizer)

    def rows(self) -> RowValues | None:
        """What the parameter reads as. After a write that is its own value, until that raises."""
        if not self.shared.accumulate or self.anchor.is_written():
            return None
        return RowValues(self._held_rows, SHAPE, self.anchor.parameter)

    def _held_rows(self) -> Elements:
        self.check_has_all("rows", "Each can read its own from the module's tables")
        exports = [map(torch.as_tensor, table.export()[:2]) for table in self.tables]
        return Elements.of([(ids, rows) for ids, rows in exports], 0, self.anchor.parameter)

    def staged_gradient(self) -> RowValues | None:
        return self.pending.staged() if self.shared.accumulate else None

    def check_before_saving(self) -> None:
        self.core.check(self.stream())
        self.unstepped.check()
        self._check_rows_are_current()

    def note_rows_replaced(self) -> None:
        self.anchor.reset()
        if self.shared_steps is not None:
            self.shared_steps.catch_up()

    def _check_rows_are_current(self) -> None:
        """Raises if something meant to change the rows, and missed them."""
        self.anchor.check_state_unwritten()
        if self.shared.accumulate:
            self.anchor.check_unwritten()
        if self.shared_steps is not None:
            self.shared_steps.check()

    def _check_replicas(self) -> None:
        wrapper = DistributedDataParallel._get_active_ddp_module()
        self.under_ddp = wrapper is not None
        if wrapper is None or self.ranks is not None or wrapper.process_group.size() == 1:
            return
        if any(each is self.anchor.parameter for each in wrapper._module_parameters):
            raise RuntimeError(
                "under DistributedDataParallel each rank would train a copy of this EmberKV "
                "module's rows, and they would drift apart. Use ShardedEmbeddingBagCollection or "
                "ShardedEmbeddingCollection, whose tables all ranks share"
            )
