"""Trains DeepFM on MovieLens with its tables spread over several ranks, and prints the test AUC.

    torchrun --standalone --nproc-per-node 2 movielens_sharded.py ratings.csv

The ranks share out each batch, so any number of them trains the same model, to within rounding.
"""

import argparse
import os

import torch
import torch.distributed as dist
from movielens import EPOCHS, FACTORS, DeepFM, auc, ratings_or_exit
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import emberkv
from emberkv.torch import FlatBatch, ShardedEmbeddingCollection, TableConfig

BATCH_SIZE = 1024  # Of all ranks together.


class ShardedDeepFM(DeepFM):
    def __init__(self, capacities: list[int], device: str, wire_dtype: torch.dtype) -> None:
        tables = {
            name: TableConfig(capacity, 1 + FACTORS, initializer=emberkv.Normal(std=0.01))
            for name, capacity in zip(("user", "movie"), capacities, strict=True)
        }
        super().__init__([ShardedEmbeddingCollection(tables, device=device, wire_dtype=wire_dtype)])
        self.to(device)

    def embed(self, ids: Tensor) -> Tensor:
        return self.tables[0](FlatBatch(ids.T)).transpose(0, 1)


def train(model: nn.Module, ids: Tensor, clicks: Tensor) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    batches = [part for _ in range(EPOCHS) for part in torch.randperm(len(ids)).split(BATCH_SIZE)]
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    for batch in batches:
        own = batch[rank::ranks]
        scores = model(ids[own])
        loss = nn.functional.binary_cross_entropy_with_logits(scores, clicks[own], reduction="sum")
        (loss * ranks / len(batch)).backward()  # Gradients are averaged over the ranks.
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("ratings", help="a CSV file with the columns userId, movieId and rating")
    add("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--wire-dtype", nargs="+", choices=["float32", "float16", "bfloat16"], default=["float32"])
    add("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun")
    device = "cpu" if arguments.device == "cpu" else f"cuda:{os.environ['LOCAL_RANK']}"
    ids, clicks = ratings_or_exit(arguments.ratings, device)
    if device != "cpu":
        torch.cuda.set_device(device)
    dist.init_process_group("gloo" if device == "cpu" else "nccl")

    for name in arguments.wire_dtype:
        torch.manual_seed(arguments.seed)  # All ranks then draw the same batches.
        model = ShardedDeepFM((ids.amax(0) + 1).tolist(), device, getattr(torch, name))
        held_out, rest = torch.randperm(len(ids)).tensor_split([len(ids) // 10])
        train(DistributedDataParallel(model), ids[rest], clicks[rest])
        with torch.no_grad():
            score = auc(model.eval()(ids[held_out]), clicks[held_out])
        if dist.get_rank() == 0:
            print(f"{dist.get_world_size()} ranks, rows sent as {name}: test AUC {score:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
