"""FBGEMM in the training benchmark. It gets row numbers, so it hashes and evicts nothing."""

import copy
import io
from contextlib import redirect_stdout
from typing import Any

import fbgemm_gpu
import torch
from driver import Driver
from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
from torch import Tensor
from workload import EPS, LR, Workload

VERSION = fbgemm_gpu.__version__


def can_run(work: Workload) -> bool:
    return work.device.type != "cpu" or work.case.optimizer != "adam"


def build(work: Workload) -> Any:
    case = work.case
    place = (tbe.EmbeddingLocation.DEVICE, tbe.ComputeDevice.CUDA)
    if work.device.type == "cpu":
        place = (tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)
    with redirect_stdout(io.StringIO()):
        return tbe.SplitTableBatchedEmbeddingBagsCodegen(
            [(size, case.dim, *place) for size in case.sizes],
            optimizer={
                "sgd": tbe.OptimType.EXACT_SGD,
                "adam": tbe.OptimType.ADAM,
                "rowwise": tbe.OptimType.EXACT_ROWWISE_ADAGRAD,
            }[case.optimizer],
            learning_rate=LR,
            eps=EPS,
            stochastic_rounding=False,
            bounds_check_mode=tbe.BoundsCheckMode.NONE,
            device=work.device,
        )


@torch.no_grad()
def fill(work: Workload, module: Any) -> None:
    """Also forgets all steps, so that each variant can be checked on a first one."""
    weights = module.split_embedding_weights()
    for table, place, rows in work.pages():
        weights[table][place : place + len(rows)] = work.first_values(rows)
    for states in module.split_optimizer_states():
        for state in states:
            state.zero_()
    module.iter.zero_()
    module.iter_cpu.zero_()


def variants(work: Workload) -> list[tuple[str, str]]:
    kernels = ("default", *work.case.fbgemm_kernels)
    return [(kernel, index) for kernel in kernels for index in ("int64", "int32")]


class Variant(Driver):
    """A shallow copy of the module, with other settings: one set of weights is all that fits."""

    def __init__(self, work: Workload, module: Any, kernel: str, index: str) -> None:
        module = copy.copy(module)
        super().__init__(work, module, work.case.pooled and kernel != "unpooled")
        self.name = f"FBGEMM, {kernel}, {index}"
        self.capturable = work.case.optimizer != "adam"  # A graph would freeze its count of steps.
        self._index = getattr(torch, index)
        self._offsets = work.offsets.to(self._index)
        settings = {
            "pooling_mode": tbe.PoolingMode.SUM if self.pooled else tbe.PoolingMode.NONE,
            "is_nobag": not self.pooled,
            "is_experimental": kernel == "v2",
            "embedding_table_index_type": self._index,
            "embedding_table_offset_type": self._index,
        }
        for name, value in settings.items():
            if not hasattr(module, name):
                raise AttributeError(f"FBGEMM {VERSION} has no setting {name!r}")
            setattr(module, name, value)

    def ids(self, rows: Tensor) -> Tensor:
        return self.work.within_tables(rows).to(self._index)

    def forward(self, batch: Any) -> Any:
        return self.module(batch, self._offsets)
