"""Logs the statistics of two tables to TensorBoard, which show that one of them is too small.

Usage: python examples/pytorch/tensorboard_statistics.py LOG_DIR. It needs the package tensorboard.
"""

import argparse

import torch
from torch.utils.tensorboard import SummaryWriter

import emberkv

STEPS, LOG_EVERY, BATCH, ACTIVE_IDS = 600, 50, 512, 20_000


class StatisticsLogger:
    """Counters run from when a table was made, so it logs how they changed since the last time."""

    def __init__(self, writer: SummaryWriter, name: str, table: emberkv.HashTable) -> None:
        self.writer, self.name, self.table = writer, name, table
        self.last = table.statistics()

    def log(self, step: int) -> None:
        last, now = self.last, self.table.statistics()  # This waits for the GPU.
        hits, misses = now.hits - last.hits, now.misses - last.misses
        scalars = {
            "load": now.size / now.capacity,
            "hit_rate": hits / max(hits + misses, 1),
            "evictions": now.evictions - last.evictions,
            "refusals": now.refusals - last.refusals,
            "victim_age": now.victim_age,
        }
        for scalar, value in scalars.items():
            if value is not None:
                self.writer.add_scalar(f"{scalar}/{self.name}", value, step)
        self.last = now


def train(writer: SummaryWriter, name: str, capacity: int, device: str) -> None:
    torch.manual_seed(0)
    embedding = emberkv.torch.Embedding(capacity, 16, optimizer=emberkv.Adagrad(), device=device)
    logger = StatisticsLogger(writer, name, embedding.table)
    for step in range(1, STEPS + 1):
        # The ids in use drift. While it is in use, an id comes back about every 40 steps.
        ids = 100 * step + torch.randint(ACTIVE_IDS, (BATCH,), device=device)
        (embedding(ids) - 1).square().mean().backward()
        embedding.optimizer.step()
        if step % LOG_EVERY == 0:
            logger.log(step)
    print(f"{name}: evicts ids that have gone unused for {logger.last.victim_age:.0f} steps")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log_dir")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    with SummaryWriter(arguments.log_dir) as writer:
        train(writer, "too_small", ACTIVE_IDS // 4, arguments.device)
        train(writer, "large_enough", 2 * ACTIVE_IDS, arguments.device)


if __name__ == "__main__":
    main()
