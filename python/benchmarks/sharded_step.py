"""Times a training step of the sharded modules. Start it with torchrun, on any number of GPUs.

Each rank has a batch of its own, and the tables grow with the ranks. A lone rank would skip the
routing, so it is made to route through the process group, and is compared with a local collection.
The workloads are `train_pooled_sgd` and `train_sgd`.
"""

import argparse
import os
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from timing import Runner, replayed
from torch import Tensor
from workload import scattered, zipf_ranks

import emberkv
from emberkv.torch import (
    EmbeddingBagCollection,
    EmbeddingCollection,
    FlatBatch,
    ShardedEmbeddingBagCollection,
    ShardedEmbeddingCollection,
    TableConfig,
)

BAG = 16


@dataclass
class Workload:
    name: str
    tables: int
    table: TableConfig
    pooled: bool
    device: str

    def keys(self) -> Tensor:
        return scattered(torch.arange(self.table.capacity, device=self.device))

    def batches(self, size: int, count: int) -> list[Tensor]:
        """Each has a line of ids for each table."""
        keys, shape = self.keys(), (self.tables, size // self.tables)
        universes = torch.full(shape, len(keys), device=self.device)
        batches = [keys[zipf_ranks(universes)] for _ in range(count)]
        return [each.view(self.tables, -1, BAG) if self.pooled else each for each in batches]

    def filled(self, sharded: bool, **options: Any) -> Any:
        kinds = (
            (EmbeddingBagCollection, ShardedEmbeddingBagCollection)
            if self.pooled
            else (EmbeddingCollection, ShardedEmbeddingCollection)
        )
        tables = {str(number): self.table for number in range(self.tables)}
        options |= {"mode": "sum"} if self.pooled else {}
        module = kinds[sharded](tables, device=self.device, **options)
        module._always_routes = True
        for page in self.keys().split(1 << 20):
            rows = torch.zeros(len(page), self.table.dim, device=self.device)
            for each in module.tables.values():
                each.insert_or_assign(page, rows)
        return module


def stepper(module: Any, first: Tensor, ahead: bool = False) -> Runner:
    with torch.no_grad():
        gradient = torch.randn_like(module(FlatBatch(first)))
    routed = [module.route(FlatBatch(first))] if ahead else []

    def step(inputs: Any) -> None:
        if ahead:
            routed.append(module.route(inputs))
            inputs = routed.pop(0)
        module(inputs).backward(gradient)
        module.optimizer.step()
        module.optimizer.zero_grad()

    return Runner(FlatBatch, step)


def variants(workload: Workload, first: Tensor) -> Iterator[tuple[str, Runner]]:
    if dist.get_world_size() == 1:
        yield "Local", stepper(workload.filled(sharded=False), first)
    module = workload.filled(sharded=True)
    yield "Routed", stepper(module, first)
    yield "Routed, ids ahead", stepper(module, first, ahead=True)
    if workload.device != "cpu":
        yield "Routed, in a graph", replayed(stepper(module, first), first.clone(), FlatBatch)
    del module
    module = workload.filled(sharded=True, wire_dtype=torch.bfloat16)
    yield "Routed, in bfloat16", stepper(module, first)


def measure(workload: Workload, arguments: argparse.Namespace) -> Iterator[str]:
    batches = workload.batches(arguments.batch, arguments.steps)
    for name, runner in variants(workload, batches[0]):
        runner.loop(batches)
        dist.barrier()
        median = statistics.median([runner.loop(batches) for _ in range(5)])
        yield f"{workload.name:18}{name:22}{median:7.0f} us"
        if arguments.profile and name == "Routed":
            for kernel, launches, time in runner.profile(batches, workload.device != "cpu"):
                yield f"    {time:7.1f} us {launches:4.1f} x {kernel}"
        del runner  # Its tables make room for the next one's.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--resident", type=int, default=1 << 25, help="ids of the pooled table, on each rank")
    add("--batch", type=int, default=1 << 20, help="ids in a rank's step")
    add("--steps", type=int, default=20, help="in a loop; the median of 5 loops counts")
    add("--profile", action="store_true", help="also lists the kernels of a routed step")
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun, as in: torchrun --standalone --nproc-per-node 1")
    device = "cpu" if arguments.device == "cpu" else f"cuda:{os.environ['LOCAL_RANK']}"
    if device != "cpu":
        if emberkv.gpu_count() == 0:
            emberkv.check_gpus()
            parser.error("there is no GPU; try --device cpu --resident 1000000 --batch 65536")
        torch.cuda.set_device(device)
    dist.init_process_group("gloo" if device == "cpu" else "nccl")

    torch.manual_seed(dist.get_rank())
    resident = arguments.resident * dist.get_world_size()
    for workload in (
        Workload("train_pooled_sgd", 1, TableConfig(resident, 64), True, device),
        Workload("train_sgd", 10, TableConfig(resident // 20, 128), False, device),
    ):
        for line in measure(workload, arguments):
            if dist.get_rank() == 0:
                print(line, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
