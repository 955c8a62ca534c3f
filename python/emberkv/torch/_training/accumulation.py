"""The gradients that one step will apply, as the C++ tables keep them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from emberkv import _core
from emberkv._device import capturing
from emberkv.torch._call import KEEP, NO_RECEIPT, as_buffer, tape_for_fold
from emberkv.torch._training.table_set import TableSet
from emberkv.torch._training.values import Elements

# Summing waits for the device, so it is put off until this many batches have come and are as large
# as the sums so far, or until very many have come.
_SOME_BATCHES, _MANY_BATCHES = 8, 64

# Gradients are copied until this many steps have shown that the program leaves them alone.
_STEPS_BEFORE_BORROWING = 2


class Transfer(Protocol):
    """Gradients that other ranks have yet to send. Finishing it is a collective."""

    @property
    def is_done(self) -> bool: ...

    def finish(self) -> None: ...


@dataclass
class Batch:
    """What one backward has for the tables."""

    input: _core.Input
    gradients: list[Tensor | None]
    tape: Tensor
    size: int
    purpose: int
    owns_gradients: bool = False
    transfer: Transfer | None = None
    receipt: int = NO_RECEIPT

    def copied(self, with_tape: bool = False) -> Batch:
        gradients = [None if each is None else each.clone() for each in self.gradients]
        tape = self.tape.clone() if with_tape else self.tape
        return replace(self, gradients=gradients, tape=tape, owns_gradients=True)

    def tensors(self) -> list[Tensor]:
        return [self.tape, *[each for each in self.gradients if each is not None]]


@dataclass
class Scale:
    """Which sums a gradient stands for, and what has been done to it. Its aliases share one."""

    accumulation: Accumulation
    version: int = 0  # Of the accumulation. A copy has no sums of its own, and so falls behind.
    factor: float = 1.0
    multiplier: Tensor | None = None
    zeroed: bool = False
    overflows: tuple[Tensor, ...] = ()  # A flag from each time that a GradScaler has unscaled it.
    norm: Tensor | None = None  # If it is known.

    def is_one(self) -> bool:
        return self.factor == 1 and self.multiplier is None

    def applied_to(self, values: Tensor) -> Tensor:
        return values * (self.factor if self.multiplier is None else self.factor * self.multiplier)

    def become(self, other: Scale) -> None:
        vars(self).update(vars(other), norm=None)

    def native(
        self, divisor: Tensor | None = None, overflow: Tensor | None = None
    ) -> _core.Scaling:
        """It keeps none of the tensors alive."""
        return _core.Scaling(
            self.factor, as_buffer(self.multiplier), as_buffer(divisor), as_buffer(overflow)
        )


class CopyPolicy:
    """Whether gradients can be borrowed.

    Not by a program that accumulates: the replay of a CUDA graph in its next forward could
    overwrite them, and that leaves no trace.
    """

    def __init__(self) -> None:
        self._steps: int | None = 0

    def may_borrow_later(self) -> bool:
        return self._steps is not None

    def borrows(self) -> bool:
        return self._steps is not None and self._steps >= _STEPS_BEFORE_BORROWING

    def note_step(self) -> None:
        self._steps = None if self._steps is None else self._steps + 1

    def copy_always(self) -> None:
        self._steps = None


class Accumulation:
    """The batches since the last step. The tables refer to their tensors, and this owns them.

    A gradient that autograd hands over may also be somebody else's, such as a buffer that the
    program refills. Copying it would take a large share of the step, so one that is not copied is
    *borrowed*, and must be seen unchanged when it is read.
    """

    def __init__(self, table_set: TableSet, copying: CopyPolicy) -> None:
        self._table_set = table_set  # A weak proxy.
        self._copying = copying
        self._stream = table_set.stream()
        self._why_lost = ""  # Why it is gone, unless it was applied or dropped.
        self._version = 0
        self.captured = capturing(table_set.device)
        self._forget()

    def _forget(self) -> None:
        self._held: list[Tensor] = []
        self._size = self._batches = self._folded_bytes = 0
        self._sums: dict[int, tuple[Tensor, Tensor]] | None = None
        self._borrowed: list[tuple[Tensor, int]] = []
        self._watched: list[tuple[Tensor, int]] = []
        self._transfers: list[Transfer] = []

    def note_change(self, through: Scale) -> None:
        through.version = self._version = self._version + 1

    def is_empty(self, version: int) -> bool:
        if version != self._version:
            raise RuntimeError(
                "a copy of the rows' gradient lasts only until .grad is added to, clamped or "
                "applied. To keep it, call the module's gradient()"
            )
        if self._why_lost:
            raise RuntimeError(
                f"the rows' gradient is gone, because {self._why_lost}: call zero_grad()"
            )
        return not self._held

    def holds_any(self) -> bool:
        return bool(self._held)

    def close(self, why_lost: str = "") -> None:
        self._why_lost = why_lost if self._held else ""
        self._forget()

    def drop(self, why_lost: str = "") -> None:
        """With a reason, whatever still stands for the gradient will raise."""
        if self._held:
            self._table_set.core.drop_gradients(self._table_set.stream())
            self.close(why_lost)

    def add(self, batch: Batch) -> None:
        if not batch.owns_gradients:
            seen = [(each, each._version) for each in batch.gradients if each is not None]
            if self._copying.borrows():
                self._borrowed += seen
            else:
                self._watched += seen if self._copying.may_borrow_later() else []
                batch = batch.copied()
        table_set = self._table_set
        buffers = [*map(as_buffer, batch.gradients)], as_buffer(batch.tape), batch.purpose == KEEP
        self._held += batch.tensors()  # First, or a Ctrl-C could free what the core points to.
        table_set.core.keep(batch.input, *buffers, batch.receipt, table_set.stream())
        self._transfers += [batch.transfer] if batch.transfer else []
        self._size += batch.size
        self._batches += 1
        self._sums = None

    def fold_if_large(self) -> None:
        if self._batches < _SOME_BATCHES or self.captured:
            return
        if not all([each.is_done for each in self._transfers]):  # Other ranks may not be folding.
            return
        held = sum([each.nbytes for each in self._held])
        if held >= 2 * self._folded_bytes or self._batches >= _MANY_BATCHES:
            self.fold()

    def stop_borrowing(self) -> None:
        if self._borrowed and not self.captured:
            self.fold()

    def fold(self, scale: Scale | None = None) -> dict[int, tuple[Tensor, Tensor]]:
        """Waits, and keeps only each table's distinct ids and their sums, times the scale."""
        if self._sums is not None and (scale is None or scale.is_one()):
            return self._sums
        table_set, stream = self._table_set, self._before_reading()
        counts = dict(table_set.core.count_kept(stream))
        ids = self._held[0].new_empty(sum(counts.values()), dtype=torch.int64)
        sums = [
            ids.new_empty((count, table_set.tables[table].dim), dtype=torch.float32)
            for table, count in counts.items()
        ]
        tape = tape_for_fold(ids)
        scaling = _core.Scaling(1, None, None, None) if scale is None else scale.native()
        table_set.core.fold(
            scaling, as_buffer(ids), [*map(as_buffer, sums)], as_buffer(tape), stream
        )
        if scale is not None:
            scale.factor, scale.multiplier = 1.0, None

        self._forget()
        self._held, self._size = [tape, ids, *sums], len(ids)
        self._folded_bytes = sum([each.nbytes for each in self._held])
        parts = zip(ids.split([*counts.values()]), sums, strict=True)
        self._sums = dict(zip(counts, parts, strict=True))
        return self._sums

    def apply(
        self, scale: Scale, divisor: Tensor | None, overflow: Tensor | None, rate: float | Tensor
    ) -> None:
        table_set, stream = self._table_set, self._before_reading()
        scaling = scale.native(divisor, overflow)
        if isinstance(rate, Tensor):
            table_set.core.apply(scaling, -1, as_buffer(rate), stream)
        else:
            table_set.core.apply(scaling, rate, None, stream)
        self.close()
        self.note_change(scale)

    # For RowGradient.

    def norm(self, scale: Scale) -> Tensor:
        table_set, stream = self._table_set, self._before_reading()
        norms = self._held[0].new_empty(self._size, dtype=torch.float32)
        table_set.core.gradient_norms(scale.native(), as_buffer(norms), stream)
        norm: Tensor = torch.linalg.vector_norm(norms)
        return norm if table_set.ranks is None else table_set.ranks.total_norm(norm)

    def elements(self, empty: bool) -> Elements:
        table_set = self._table_set
        if not empty:
            table_set.check_has_all(
                "gradient",
                "After the backward, all ranks together can read .grad.norm(), and each can read "
                "its own part with the module's gradient()",
            )
        parts = [] if empty else [*self.fold().values()]
        return Elements.of(parts, table_set.numel(), table_set.anchor.parameter)

    def numel(self) -> int:
        return self._table_set.numel()

    def sums_to_change(self, scale: Scale) -> list[Tensor]:
        if scale is not getattr(self._table_set.anchor.parameter.grad, "scale", None):
            raise RuntimeError("a copy of the rows' gradient cannot be clamped: clamp .grad itself")
        scale.norm = None
        self.note_change(scale)
        return [sums for _, sums in self.fold(scale).values()]

    def check_arrival(self, gradient: Tensor) -> None:
        self._table_set.anchor.check_unused(gradient)

    def note_displaced(self, gradient: Tensor) -> None:
        self._table_set.anchor.displaced_gradient = gradient

    def _before_reading(self) -> int:
        """Returns the stream to read on."""
        table_set = self._table_set
        if any([each._version != version for each, version in self._watched + self._borrowed]):
            self._copying.copy_always()
        if any([each._version != version for each, version in self._borrowed]):
            self.drop()
            raise RuntimeError(
                "the gradient of an EmberKV module's output was changed in place between backward "
                "and step, and is lost. Repeat the backward: from now on the module will copy it"
            )
        for transfer in self._transfers:
            transfer.finish()
        stream: int = table_set.stream()
        if stream != self._stream:
            for tensor in self._held:
                tensor.record_stream(torch.cuda.current_stream(table_set.device))
        return stream


def sum_apart(table_set: TableSet, batches: list[Batch]) -> Elements:
    """The gradient of these batches alone. Whatever waits for a step stays as it is."""
    apart = Accumulation(table_set, CopyPolicy())
    table_set.core.swap_backlog(table_set.stream())
    try:
        for batch in batches:
            apart.add(batch)
        return apart.elements(not batches)
    finally:
        apart.drop()
        table_set.core.swap_backlog(table_set.stream())
