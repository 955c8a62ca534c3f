"""Sharded tables over stores."""

import threading
from dataclasses import replace

import pytest
import torch.distributed as dist
from harness import DEVICE, FOLDER, Team, in_both_modes, on_all_ranks, on_each_group
from model import FEATURES, MODES, TABLES, batches, inputs_of, loss_of, own_samples, step_on
from stores import DictStore, assert_same_rows

import emberkv
from emberkv.torch import EmbeddingBagCollection


def train(team, module, some):
    inputs = [inputs_of(batch, own_samples(team, step)) for step, batch in enumerate(some)]
    coming = module.route(inputs[0])
    for later in [*inputs[1:], None]:
        current, coming = coming, later and module.route(later)
        step_on(module, loss_of(module(current), team))


@in_both_modes
def small_tables_over_stores_train_and_resume_as_roomy_ones_do(team):
    folder = FOLDER / f"stores-{team.size}-{team.always_routes}-{team.accumulate}"
    store = emberkv.DiskStore(folder / "store", cache_bytes=1 << 20)
    tables = {name: replace(each, capacity=8, store=store) for name, each in TABLES.items()}
    small, roomy = (team.bags(each, FEATURES, mode=MODES, seed=5) for each in (tables, TABLES))
    first, second = batches(6, ids=1000), batches(3, ids=1000)
    for module in (small, roomy):
        train(team, module, first)
    assert small.tables["item"].statistics().store.hits > 0
    assert_same_rows(small, roomy)

    small.save(folder / "small")
    roomy.save(folder / "roomy")
    local = [
        EmbeddingBagCollection.load(folder / each, device=DEVICE) for each in ("small", "roomy")
    ]
    assert_same_rows(*local)
    train(team, small, second)
    del small, module
    resumed = team.load(folder / "small", store=store)
    for module in (resumed, roomy):
        train(team, module, second)
    assert_same_rows(resumed, roomy)
    dist.barrier(team.group)


def over_a_dict(team):
    """Only the items have a store."""
    store = DictStore()
    tables = TABLES | {"item": replace(TABLES["item"], capacity=8, store=store)}
    return team.bags(tables, FEATURES, mode=MODES, seed=5), store


@in_both_modes
def a_store_that_fails_on_one_rank_raises_on_all_and_the_forward_can_be_repeated(team):
    (small, store), roomy = over_a_dict(team), team.bags(TABLES, FEATURES, mode=MODES, seed=5)
    some, is_last = batches(3, ids=1000), team.rank == team.size - 1
    store.error = ConnectionError("the cluster is down") if is_last else None
    with pytest.raises(ConnectionError if is_last else emberkv.StoreError, match="cluster is down"):
        small(inputs_of(some[0], own_samples(team, 0)))
    store.error = None
    for module in (small, roomy):
        train(team, module, some)
    assert_same_rows(small, roomy)


@on_each_group
def a_batch_that_is_routed_after_a_forward_is_read_ahead(team):
    module, store = over_a_dict(team)
    first, second = (inputs_of(each, own_samples(team, 0)) for each in batches(2, ids=1000))
    module(first)
    store.readers.clear()
    module(module.route(second))
    assert store.readers - {threading.current_thread()}


@on_all_ranks
def one_folder_serves_as_ranks_come_and_go():
    everyone, folder = dist.get_world_size(), FOLDER / "elastic"
    store = emberkv.DiskStore(folder / "store", cache_bytes=1 << 20)
    tables = {name: replace(each, capacity=8, store=store) for name, each in TABLES.items()}
    for run, team in enumerate(map(Team, (everyone, 1, everyone))):
        some = batches(2)
        if team.has_me:
            if run == 0:
                module = team.bags(tables, FEATURES, mode=MODES)
            else:
                module = team.load(folder / "saved", store=store)
            train(team, module, some)
            module.save(folder / "saved")
            del module
        dist.barrier()
    assert len(EmbeddingBagCollection.load(folder / "saved").tables["item"]) > 50
