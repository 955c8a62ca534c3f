"""How many keys the ranks hold, and which."""

import pytest
import torch
import torch.distributed as dist
from harness import DEVICE, FOLDER, Team, on_all_ranks, on_each_group
from model import assert_close, step_on

import emberkv
from emberkv.torch import EmbeddingCollection, ShardedEmbeddingCollection, TableConfig

TABLES = {"t": TableConfig(1000, 2)}


def train(module, ids):
    step_on(module, module({"t": ids.to(DEVICE)})["t"].sum())


def keys_in(team, module):
    count = torch.tensor(len(module.tables["t"]), device=DEVICE)
    dist.all_reduce(count, group=team.group)
    return int(count)


@on_each_group
def a_capacity_of_n_holds_n_ids(team):
    path = FOLDER / f"empty-{team.rank}"
    EmbeddingCollection(TABLES).save(path)
    dist.barrier(team.group)
    for module in [
        team.sequences(TABLES),
        team.sequences({"t": TableConfig(10, 2, max_capacity=1000)}),
        team.load(FOLDER / "empty-0", ShardedEmbeddingCollection),
    ]:
        for ids in (torch.arange(1000), torch.randint(2**62, (1000,))):
            module.tables["t"].clear()
            train(module, ids)
            assert keys_in(team, module) == 1000
    dist.barrier(team.group)


@on_all_ranks
def a_full_table_goes_whole_into_one_of_its_capacity_on_fewer_ranks():
    everyone, path = Team(dist.get_world_size()), FOLDER / "full"
    full = everyone.sequences(TABLES)
    train(full, torch.arange(5000))
    count = keys_in(everyone, full)
    full.save(path)
    for team in [Team(size) for size in range(1, everyone.size) if Team(size).has_me]:
        for generation in range(2):
            fewer = team.sequences(TABLES)
            fewer.load_from(FOLDER / f"full-{team.size}" if generation else path)
            assert keys_in(team, fewer) == count > 1000
            fewer.save(FOLDER / f"full-{team.size}")

    local, again = EmbeddingCollection(TABLES), EmbeddingCollection(TABLES)
    local.load_from(path)
    again.load_state_dict(local.state_dict())
    assert len(again.tables["t"]) == count
    with pytest.raises(emberkv.CheckpointError, match="needs room"):
        EmbeddingCollection({"t": TableConfig(999, 2)}).load_from(path)


@on_each_group
def every_rank_may_be_given_all_pretrained_rows(team):
    ids, rows = torch.arange(100, device=DEVICE), torch.rand(100, 2).to(DEVICE)
    own = torch.from_numpy(team.share.has(ids.cpu())).to(DEVICE)
    for insert in ("insert_or_assign", "insert_and_evict", "find_or_insert"):
        module = team.sequences(TABLES)
        result = getattr(module.tables["t"], insert)(ids, rows)
        assert torch.equal(module.tables["t"].contains(ids), own)
        assert_close(module({"t": ids})["t"].detach(), rows)
    assert torch.equal(result[0], rows)
    assert torch.equal(result[1] == emberkv.Outcome.REFUSED, ~own)

    train(module, ids)
    module.save(path := FOLDER / f"pretrained-{team.size}")
    loaded = EmbeddingCollection.load(path, device=DEVICE)
    assert_close(loaded({"t": ids})["t"].detach(), rows - 0.01)
    dist.barrier(team.group)
