"""nn.EmbeddingBag(sparse=True) in the training benchmark. It gets row numbers."""

from typing import Any

import torch
from driver import Driver
from torch import Tensor, nn
from workload import LR, Case, Workload


def can_run(case: Case) -> bool:
    return len(case.sizes) == 1 and case.pooled and case.optimizer == "sgd"


class SparseBag(Driver):
    name = "nn.EmbeddingBag"
    capturable = False

    def __init__(self, work: Workload) -> None:
        weight = torch.empty(*work.case.sizes, work.case.dim, device=work.device)
        for _, place, rows in work.pages():
            weight[place : place + len(rows)] = work.first_values(rows)
        module = nn.EmbeddingBag.from_pretrained(
            weight, freeze=False, mode="sum", sparse=True, include_last_offset=True
        )
        super().__init__(work, module, pooled=True)
        self._optimizer = torch.optim.SGD(module.parameters(), lr=LR)

    def ids(self, rows: Tensor) -> Tensor:
        return rows

    def forward(self, batch: Any) -> Any:
        return self.module(batch, self.work.offsets)

    def update(self) -> None:
        self._optimizer.step()
        self._optimizer.zero_grad()
