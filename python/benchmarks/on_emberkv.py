"""EmberKV in the training benchmark: a collection with default settings."""

from tempfile import TemporaryDirectory
from typing import Any

import torch
from driver import Driver
from torch import Tensor, nn
from workload import EPS, LR, Workload, scattered

import emberkv
from emberkv.torch import EmbeddingBagCollection, EmbeddingCollection, FlatBatch, TableConfig


def build(work: Workload, store: emberkv.Store | None = None) -> nn.Module:
    case = work.case
    optimizer = {
        "sgd": emberkv.SGD(LR),
        "adam": emberkv.Adam(LR, eps=EPS),
        "rowwise": emberkv.RowwiseAdagrad(LR, eps=EPS),
    }[case.optimizer]
    tables = {
        f"t{number}": TableConfig(size, case.dim, optimizer=optimizer, store=store)
        for number, size in enumerate(case.sizes)
    }
    if case.pooled:
        return EmbeddingBagCollection(tables, mode="sum", device=work.device)
    return EmbeddingCollection(tables, device=work.device)


def fill(work: Workload, module: Any) -> None:
    """In small calls: a table keeps scratch for its largest, and that would hide a step's."""
    tables = [*module.tables.values()]
    for table, _, rows in work.pages():
        size = max(work.case.sizes[table] // 64, 4096)
        keys, values = scattered(rows).split(size), work.first_values(rows).split(size)
        for some in zip(keys, values, strict=True):
            tables[table].insert_or_assign(*some)


class Flat(Driver):
    name = "EmberKV"

    def __init__(self, work: Workload, module: Any) -> None:
        super().__init__(work, module, work.case.pooled)
        self.optimizer = module.optimizer
        if not self.pooled:
            self.gradient = self.gradient.view(work.features, work.case.batch, -1)

    def ids(self, rows: Tensor) -> Tensor:
        return scattered(rows)

    def batch(self, ids: Tensor) -> Any:
        if self.pooled:
            return FlatBatch(ids, self.work.offsets)
        return FlatBatch(ids.view(self.work.features, -1))

    def update(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()


class Stored(Flat):
    """Every id is in its table, so the store has nothing to do."""

    name = "EmberKV, over a store"

    def __init__(self, work: Workload) -> None:
        self._folder = TemporaryDirectory(ignore_cleanup_errors=True)
        super().__init__(work, build(work, emberkv.DiskStore(self._folder.name)))
        fill(work, self.module)


class Scaled(Flat):
    """What mixed precision does to the parameter. Scaling the loss is the model's work."""

    name = "EmberKV, scaled and clipped"

    def __init__(self, work: Workload, module: Any) -> None:
        super().__init__(work, module)
        self._parameters = [*module.parameters()]
        self.optimizer = torch.optim.SGD(self._parameters, lr=LR, fused=True)
        # The gradient is fixed, so a usual scale or limit would leave no update to be seen.
        self._scaler = torch.amp.GradScaler(work.device.type, init_scale=2.0)
        self._scaler.scale(torch.zeros((), device=work.device))
        self._max_norm = work.gradient.norm().item() / 4

    def update(self) -> None:
        self._scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self._parameters, self._max_norm)
        self._scaler.step(self.optimizer)
        self._scaler.update()
        self.optimizer.zero_grad()


class Dictionary(Flat):
    """An input and an output for each feature. The bags must have one size."""

    def __init__(self, work: Workload, module: Any, with_offsets: bool) -> None:
        super().__init__(work, module)
        self.name = f"EmberKV, a dictionary {'with offsets' if with_offsets else 'of 2-D bags'}"
        self.gradient = work.gradient.split(work.case.batch)
        self._offsets = work.offsets[: work.case.batch] if with_offsets else None

    def batch(self, ids: Tensor) -> Any:
        features = ids.view(self.work.features, self.work.case.batch, -1)
        return {
            name: bags if self._offsets is None else (bags.flatten(), self._offsets)
            for name, bags in zip(self.module.tables, features, strict=True)
        }

    def forward(self, batch: Any) -> Any:
        return [*self.module(batch).values()]

    def by_bag(self, output: Any) -> Tensor:
        return torch.cat(output)
