"""Replicas, publishers and `emberkv compact`. The C++ tests cover updates in depth."""

import json
import threading

import numpy as np
import pytest
import torch
from served import KINDS, trained
from support import assert_equal, make_embedding, random_ids, step_on

import emberkv
from emberkv import CheckpointError, ServingTables
from emberkv.torch import Embedding, EmbeddingBagCollection, Publisher, Replica


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_serves(replica, module, batch):
    arguments = batch(30)
    assert_equal(replica(*arguments), module(*arguments))


@pytest.mark.parametrize("kind", KINDS)
def test_a_replica_is_called_like_its_module_and_follows_it(kind, device):
    module, batch, train = trained(kind, device)
    publisher = Publisher(module, "feed")
    publisher.publish()
    replica = Replica("feed", device=device)
    assert_serves(replica, module, batch)
    for step in range(3):
        train()
        module.save("best")
        publisher.publish(metadata={"step": step})
    assert (replica.update(), replica.update()) == (3, 0)
    assert replica.tables.metadata == {"step": 2}
    assert_serves(replica, module, batch)
    assert_serves(Replica("best", device=device), module, batch)


def test_the_feed_survives_what_else_happens_to_the_module(device):
    module = make_embedding(device, optimizer=None)
    optimizer, publisher = torch.optim.Adam(module.parameters()), Publisher(module, "feed")
    module.save("empty")
    publisher.publish()
    replica = Replica("feed", device=device)

    def train():
        module(random_ids(module.table.device, 20)).sum().backward()
        optimizer.step()

    def cancelled_publication():
        train()
        with pytest.raises(ZeroDivisionError):
            publisher.publish(progress=lambda *_: 1 / 0)
        assert replica.update() == 0

    events = [train, lambda: module.load_from("empty"), cancelled_publication]
    events += [module.reset_parameters, train, lambda: publisher.publish(full=True), module.cpu]
    for event in events:
        event()
        publisher.publish()
        replica.update()
        ids = torch.arange(50, device=module.table.device)
        assert_equal(replica(ids.to(device)).cpu(), module(ids).detach().cpu())


def test_a_new_trainer_may_pool_otherwise():
    module, batch, _ = trained("flat", "cpu")
    Publisher(module, "feed").publish()
    replica = Replica("feed")
    module.save("saved")
    summing = EmbeddingBagCollection.load("saved", mode="sum").eval()
    Publisher(summing, "feed").publish()
    replica.update()
    assert_serves(replica, summing, batch)


def test_a_replica_takes_a_new_trainers_dtype_and_otherwise_keeps_its_own():
    module, ids = Embedding(9, 2), torch.arange(3)
    publisher = Publisher(module, "feed")
    publisher.publish()
    replica = Replica("feed").double()
    publisher.publish()
    assert replica.update() == 1
    assert replica(ids).dtype == torch.float64
    Publisher(module.half(), "feed").publish()
    replica.update()
    assert_equal(replica(ids), module.eval()(ids))


def test_a_replica_refuses_a_subclasss_rows_before_it_serves_them():
    class Scaled(Embedding):
        def forward(self, ids):
            return 8 * super().forward(ids)

    weights = torch.ones(3, 2)
    Publisher(Embedding.from_pretrained(weights), "feed").publish()
    replica = Replica("feed")
    Publisher(Scaled.from_pretrained(weights / 8), "feed").publish()
    with pytest.raises(TypeError, match="Scaled has its own forward"):
        replica.update()
    assert_equal(replica(torch.arange(3)), weights)


def test_tables_take_arrays_and_follow_a_tables_own_deltas(device):
    table = emberkv.HashTable(10, 2, track_changes=True, device=device)
    table.insert_or_assign([7, -3], [[0, 1], [2, 4]])
    table.save("0")
    tables = ServingTables("0", np.float16, device=device)
    table.erase([7])
    table.save_delta("1")
    assert tables.lookup([7, 8]).tolist() == [[0, 1], [0, 0]]
    assert tables.lookup([7, -3, -3], [0, 2], mode="mean").tolist() == [[1, 2.5], [2, 4]]
    assert tables.update("1") == 1
    assert tables.lookup([7, -3], [0], [5, 0.5], mode="sum").tolist() == [[1, 2]]
    assert tables.sizes == {"0": 1}
    with pytest.raises(ValueError, match="with offsets, mode"):
        tables.lookup([7], [0])
    with pytest.raises(CheckpointError, match="ServingTables"):
        Replica("0")


def test_threads_see_whole_versions(device):
    module, ids = make_embedding(device, initializer=emberkv.Constant(0)), torch.arange(40)
    ids, publisher = ids.to(device), Publisher(module, "feed")
    publisher.publish()
    replica, over, spreads = Replica("feed", device=device), threading.Event(), []

    def read():
        while not over.is_set():
            spreads.append(len(replica(ids).unique()))

    readers = [threading.Thread(target=read) for _ in range(2)]
    for reader in readers:
        reader.start()
    try:
        for _ in range(10):
            step_on(module, module(ids).sum())
            publisher.publish()
            replica.update()
    finally:
        over.set()
    for reader in readers:
        reader.join()
    assert {*spreads} == {1}


def test_a_graph_replays_the_newest_rows(gpu):
    module, batch, train = trained("flat", gpu)
    publisher, arguments = Publisher(module, "feed"), batch()
    publisher.publish()
    replica, graph = Replica("feed", device=gpu), torch.cuda.CUDAGraph()
    replica(*arguments)
    with torch.cuda.graph(graph):
        output = replica(*arguments)
    for full in (False, True):
        train()
        publisher.publish(full=full)
        replica.update()
        graph.replay()
        assert_equal(output, module(*arguments))


def test_a_replica_compiles_but_is_not_exported():
    module, batch, _ = trained("weighted", "cpu")
    module.save("saved")
    assert_serves(torch.compile(Replica("saved"), backend="eager"), module, batch)
    with pytest.raises(RuntimeError, match="freeze"):
        torch.export.export(Replica("saved"), batch())


def test_compact_shortens_a_feed_under_its_replicas(command, tmp_path):
    module, batch, train = trained("listed", "cpu")
    publisher, replicas = Publisher(module, "feed"), []
    for step in range(3):
        train()
        publisher.publish(metadata=step)
        replicas.append(Replica("feed"))
    for _ in range(2):
        assert json.loads(command("compact", "feed", "--delete", "--json")[0])["parent"] == ""
        assert [path.name for path in (tmp_path / "feed").iterdir()] == ["000002-full"]
    assert emberkv.read_metadata("feed/000002-full") == 2
    assert "is a feed" in command("inspect", "feed", status=1)[1]
    train()
    publisher.publish()
    assert [replica.update() for replica in replicas] == [2, 2, 1]
    for replica in [*replicas, Replica("feed")]:
        assert_serves(replica, module, batch)


def test_compact_spares_what_has_overtaken_it(command, monkeypatch):
    module, batch, train = trained("listed", "cpu")
    publisher, fold = Publisher(module, "feed"), emberkv._core.compact
    publisher.publish()
    publisher.publish()

    def overtaken(*arguments):
        info = fold(*arguments)
        monkeypatch.setattr(emberkv._core, "compact", fold)
        train()
        publisher.publish()
        command("compact", "feed", "--delete")
        return info

    monkeypatch.setattr(emberkv._core, "compact", overtaken)
    command("compact", "feed", "--delete")
    assert_serves(Replica("feed"), module, batch)


def test_compact_folds_a_trainers_chain(command):
    module, ids = make_embedding("cpu", track_changes=True), torch.arange(40)
    module.save("0")
    step_on(module, module(ids[:9]).sum())
    module.save_delta("1")
    assert "--output" in command("compact", "0", "1", status=2)[1]
    assert "in order" in command("compact", "1", "0", "-o", "both", status=1)[1]
    command("compact", "0", "1", "-o", "both")
    assert_equal(type(module).load("both")(ids), module(ids))
