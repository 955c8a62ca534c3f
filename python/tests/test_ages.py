"""What keeps an id from expiring, and the ages of victims. The C++ tests cover plain tables."""

import copy

import numpy as np
import pytest
import torch
from aging import AGING, DAY, TODAY, aged, keys_of, room, train_on
from support import step_on
from torch import nn

import emberkv
from emberkv.torch import (
    Embedding,
    EmbeddingBag,
    EmbeddingCollection,
    Publisher,
    Replica,
    TableConfig,
)


@pytest.mark.parametrize("policy", ["lru", "lfu", "no_eviction", "epoch_lfu"])
def test_training_keeps_an_id_from_expiring(device, policy, accumulate):
    module = aged(device, policy=policy, accumulate=accumulate)
    assert module.table.expire(30 * DAY) == 1
    assert keys_of(module) == [2, 3]


def test_expired_ids_leave_a_replica(device, tmp_path):
    module = aged(device, policy="lfu")
    publisher = Publisher(module, tmp_path)
    publisher.publish()
    replica = Replica(tmp_path, device=device, zeros_for_unseen=True)
    module.table.expire(30 * DAY)
    publisher.publish()
    replica.update()
    assert replica(torch.tensor([1, 2], device=device)).any(1).tolist() == [False, True]


def test_statistics_tell_how_long_victims_had_gone_unused(device):
    module = aged(device)
    assert module.table.statistics().victim_age is None
    train_on(module, *range(100, 108))
    assert module.table.statistics().victim_age == 31 * DAY


def test_a_graph_can_hold_an_expiry(gpu):
    module, graph = aged(gpu), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        count = module.table.expire(0)
    graph.replay()
    assert count.item() == 2


def test_a_pretrained_padding_row_is_neither_evicted_nor_expired(device):
    options = {"padding_idx": 0, "capacity": 5, "track_age": True, "optimizer": emberkv.SGD()}
    module = Embedding.from_pretrained(torch.ones(5, 2, device=device), freeze=False, **options)
    for step in range(10):
        module.table.set_epoch(TODAY + step)
        train_on(module, 0, 10 + step)
    module.table.expire(0)
    assert keys_of(module) == [0, 19]


def pretrained(device, kind=Embedding, **options):
    weight = torch.arange(10.0, device=device).view(5, 2)
    return kind.from_pretrained(weight, optimizer=emberkv.SGD(), **options)


def read_daily(table, read):
    """Ids 1 and 2 are read every day, and 3 only in the first week. Returns the ids that last."""
    for day in range(40):
        table.set_epoch(TODAY + day * DAY)
        read(torch.tensor([1, 2, 1, 99] + [3] * (day < 7), device=table.device))
        assert table.expire(30 * DAY) == {31: 2, 37: 1}.get(day, 0)
    return sorted(table.export()[0].tolist())


UNCOUNTED = {
    "frozen": lambda module: module.requires_grad_(False),
    "frozen by a parent, in eval": lambda module: (
        nn.Sequential(module).requires_grad_(False).eval()
    ),
    "compiled": lambda module: torch.compile(module.requires_grad_(False), backend="aot_eager"),
    "no_grad": lambda module: torch.no_grad()(module.forward),
    "detached": lambda module: lambda ids: module(ids).detach(),
    "trained in eval": lambda module: lambda ids: step_on(module, module.eval()(ids).sum()),
}


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("aging", AGING, ids=str)
@pytest.mark.parametrize("way", UNCOUNTED)
def test_ids_in_use_do_not_expire_though_no_step_counts_them(device, way, aging, stored):
    module = pretrained(device, freeze=False, **room(stored, 1), **aging)
    assert read_daily(module.table, UNCOUNTED[way](module)) == [1, 2]


@pytest.mark.parametrize("aging", AGING, ids=str)
def test_a_row_does_not_expire_while_its_gradient_waits(device, aging):
    module = pretrained(device, freeze=False, **aging)
    module.table.set_epoch(TODAY)
    module.table.set_epoch(TODAY + DAY)
    module(torch.tensor([1], device=device)).sum().backward()
    assert module.table.expire(0) == 4
    module.optimizer.step()
    assert module.table.export()[1].flatten().tolist() == pytest.approx([1.99, 2.99])


@pytest.mark.parametrize("aging", AGING, ids=str)
def test_a_pretrained_bag_keeps_the_ids_that_it_reads(device, aging):
    bag = pretrained(device, EmbeddingBag, **aging)
    assert read_daily(bag.table, lambda ids: bag(ids[None])) == [1, 2]


@pytest.mark.parametrize("aging", AGING, ids=str)
def test_one_frozen_table_of_a_collection_keeps_the_ids_that_it_reads(device, aging, accumulate):
    config = TableConfig(10, 2, optimizer=emberkv.SGD(), **aging)
    tables = {"frozen": config, "trained": config, "plain": TableConfig(10, 2)}
    module = EmbeddingCollection(tables, device=device, accumulate=accumulate)
    module.tables["frozen"].insert_or_assign(np.arange(5), np.ones((5, 2), np.float32))
    module.requires_grad_(False, "frozen")

    def train(ids):
        step_on(module, sum(module(dict.fromkeys(tables, ids)).values()).sum())

    assert read_daily(module.tables["frozen"], train) == [1, 2]


def test_a_graph_renews_the_ids_that_a_frozen_table_reads(gpu):
    module, graph = pretrained(gpu, track_age=True), torch.cuda.CUDAGraph()
    static = torch.zeros(2, dtype=torch.int64, device=gpu)
    with torch.cuda.graph(graph):
        module(static)

    def replay(ids):
        for pair in (ids[:2], ids[-2:]):
            static.copy_(pair)
            graph.replay()

    assert read_daily(module.table, replay) == [1, 2]


@pytest.mark.parametrize("aging", AGING, ids=str)
@pytest.mark.parametrize("copied", [False, True])
def test_evaluation_renews_no_id(device, aging, copied):
    module = pretrained(device, freeze=False, **aging).eval()
    module = copy.deepcopy(module) if copied else module
    for epoch in (TODAY, TODAY + DAY):
        module.table.set_epoch(epoch)
        for mode in (torch.no_grad, torch.enable_grad):
            with mode():
                module(torch.tensor([1, 2], device=device))
    assert module.table.expire(0) == 5


@pytest.mark.parametrize("policy", ["lru", "lfu", "epoch_lru", "epoch_lfu"])
def test_a_frozen_read_counts_no_use(device, policy):
    module = pretrained(device, policy=policy, track_age=True)
    module.table.set_epoch(TODAY)
    ids = torch.tensor([0, 1, 2, 3, 4], device=device)
    module(ids)
    scores = module.table.export()[2].tolist()
    module(ids[:2])
    assert module.table.export()[2].tolist() == scores
    assert module.table.statistics().hits == 7
