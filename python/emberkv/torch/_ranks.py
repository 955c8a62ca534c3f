"""A process group, as the sharded modules use it."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from emberkv._checkpoint import Share
from emberkv._checks import check_integer
from emberkv._core import CheckpointError, StoreError, capacity_of_share
from emberkv._device import resolve_device
from emberkv.torch._config import TableConfig, check_tables

Result = TypeVar("Result")


class Ranks:
    def __init__(self, group: Any) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError("a sharded module needs torch.distributed.init_process_group first")
        self.group = group
        self.own = dist.get_rank(group)
        self.count = dist.get_world_size(group)
        if self.own < 0:
            raise ValueError("this process is not in the group")
        self.share = Share(self.own, self.count)

    def part_of(self, name: str, total: int) -> int:
        """Keys do not divide exactly, so it has a margin."""
        return capacity_of_share(check_integer(name, total, least=1), self.count)

    def part_of_tables(self, tables: Mapping[str, TableConfig]) -> dict[str, TableConfig]:
        def part(table: TableConfig) -> TableConfig:
            most = table.max_capacity
            return replace(
                table,
                capacity=self.part_of("capacity", table.capacity),
                max_capacity=None if most is None else self.part_of("max_capacity", most),
            )

        check_tables(tables)
        return {name: part(table) for name, table in tables.items()}

    def all_to_all(self, tensor: Tensor, arrived: Tensor | None = None) -> Tensor:
        """Sends each rank its equal slice of the tensor, and returns theirs."""
        arrived = torch.empty_like(tensor) if arrived is None else arrived
        self._exchange("ids or rows", dist.all_to_all_single, arrived, tensor)
        return arrived

    def total_norm(self, norm: Tensor) -> Tensor:
        """Of all ranks' parts, given this one's."""
        if self.count == 1:
            return norm
        squares = norm.square()
        self._exchange("the gradient's norm", dist.all_reduce, squares)
        return squares.sqrt()

    def each(self, device: str | torch.device, work: Callable[[], Result]) -> list[Result]:
        """Returns the result of every rank's work. If any raises, all do."""
        try:
            result = work()
        except BaseException as error:
            self._tell_failure(device, error)
            raise
        results = self._gather(device, result)
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results

    def each_over_stores(self, device: torch.device, work: Callable[[], object]) -> None:
        """If any rank's work raises, all do. Otherwise they exchange only one number."""

        def any_failed(own: bool) -> bool:
            failures = torch.full((), int(own), device=device)
            self._exchange("its stores' health", dist.all_reduce, failures)
            return bool(failures)

        try:
            work()
        except Exception as error:
            any_failed(True)
            self._gather(device, self._describe(error))
            raise
        if any_failed(False):
            raise StoreError(next(filter(None, self._gather(device, None))))

    def each_with_pause(
        self, device: str | torch.device, work: Callable[[Callable[[], None]], None]
    ) -> None:
        """The work calls pause() once, which returns when every rank has, or else raises on all."""
        has_paused = has_resumed = False

        def pause() -> None:
            nonlocal has_paused, has_resumed
            has_paused = True
            self.each(device, lambda: None)
            has_resumed = True

        try:
            work(pause)
        except BaseException as error:
            if has_resumed or not has_paused:
                self._tell_failure(device, error)
            raise
        self.each(device, lambda: None)

    def check_same(self, device: str | torch.device, what: str, work: Callable[[], str]) -> None:
        values = self.each(device, work)
        for rank, value in enumerate(values):
            if value != values[0]:
                raise ValueError(
                    f"the ranks differ in their {what}: "
                    f"rank 0 has {values[0]}, and rank {rank} has {value}"
                )

    def _exchange(self, what: str, collective: Any, *tensors: Tensor) -> None:
        try:
            collective(*tensors, group=self.group)
        except RuntimeError as error:
            raise type(error)(
                f"rank {self.own} could not exchange {what} with the others. One of them has "
                f"died or stalled, or has not made the same calls: {error}"
            ) from None

    def _tell_failure(self, device: str | torch.device, error: BaseException) -> None:
        kind = CheckpointError if isinstance(error, OSError) else RuntimeError
        self._gather(device, kind(self._describe(error)))

    def _describe(self, error: BaseException) -> str:
        return f"rank {self.own} failed: {type(error).__name__}: {error}"

    def _gather(self, device: str | torch.device, value: Any) -> list[Any]:
        values = [None] * self.count
        device = resolve_device(device)
        # NCCL sends objects through the current GPU.
        with nullcontext() if device == "cpu" else torch.cuda.device(device):
            dist.all_gather_object(values, value, self.group)
        return values
