"""The end of a launch of four: ranks 1 and 3 die, and then rank 2 falls silent."""

import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from archives import state_of
from harness import FOLDER, TIMEOUT, reporting
from model import TABLES, step_on

from emberkv.torch import EmbeddingBagCollection, ShardedEmbeddingBagCollection

PATIENCE = timedelta(seconds=5)
INPUTS = {"item": torch.arange(100).view(50, 2)}


def die(*_):
    """Runs no clean-up. Its status is 0, or torchrun would end the ranks that are under test."""
    os._exit(0)


def run():
    rank = dist.get_rank()
    pairs = [dist.new_group(ranks, timeout=TIMEOUT) for ranks in ([0, 1], [2, 3])]
    dist.barrier()
    survivors = dist.new_group([0, 2], timeout=PATIENCE)
    if rank in (0, 2):
        waiting = ShardedEmbeddingBagCollection(TABLES, group=survivors)
    module = ShardedEmbeddingBagCollection(TABLES, group=pairs[rank // 2])
    (in_a_step if rank < 2 else in_a_save)(module, dies=rank % 2 == 1)

    done = FOLDER / "done"
    if rank == 0:
        with reporting("silence"), pytest.raises(RuntimeError, match="Timed out"):
            waiting(INPUTS)
        done.touch()
    while not done.exists():
        time.sleep(0.1)


def in_a_step(module, dies):
    loss = module(INPUTS)["item"].sum()
    if dies:
        die()
    with reporting("death_in_a_step"):
        with pytest.raises(RuntimeError, match="peer"):
            loss.backward()
        with pytest.raises(RuntimeError, match="could not exchange"):
            module.optimizer.step()
        assert len(module.tables["item"]) == 0


def in_a_save(module, dies):
    path = FOLDER / "survives"
    step_on(module, module(INPUTS)["item"].sum())
    module.save(path)
    saved = state_of(EmbeddingBagCollection.load(path))
    step_on(module, module(INPUTS)["item"].sum())
    if dies:
        module.save(path, progress=lambda done, total: die() if done else None)

    with reporting("death_in_a_save"):
        with pytest.raises(RuntimeError, match="peer"):
            module.save(path)
        kept = state_of(EmbeddingBagCollection.load(path))
        torch.testing.assert_close(kept, saved, rtol=0, atol=0)
        assert len(kept["tables.item.keys"]) == 100
        assert len([*path.glob("data-*")]) == 1
