"""A collection's optimizer, as TorchRec's DistributedModelParallel collects it."""

from collections import ChainMap
from typing import Any

import torch
from torchrec.optim.fused import FusedOptimizer

from emberkv.torch._optimizer import EmbeddingOptimizer


class _Group(ChainMap[str, Any]):
    """A table's param group with other "params". What is set in it reaches the table."""

    def __setitem__(self, key: str, value: Any) -> None:
        self.maps[1][key] = value


class Fused(FusedOptimizer):  # type: ignore[misc]
    def __init__(self, optimizer: EmbeddingOptimizer) -> None:
        groups: list[Any] = [*optimizer.param_groups]
        [anchor] = groups[0]["params"]
        params = {"anchor": anchor}
        # TorchRec knows a saved group by its parameters, so only one group may have none.
        for number, group in enumerate(groups[2:], 2):
            marker = params[f"tables.{group['name']}"] = torch.empty(0)
            groups[number] = _Group({"params": [marker]}, group)
        super().__init__(params, {}, groups)
        self._optimizer = optimizer

    def step(self, closure: Any = None) -> None:
        self._optimizer.step(closure)

    def zero_grad(self, set_to_none: bool = False) -> None:
        self._optimizer.zero_grad()
