"""Tables and modules over a store. The C++ tests cover the table's calls in depth."""

import copy
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from stores import IDS, DictStore, assert_same_rows, batch_for, train
from support import assert_equal, step_on

import emberkv
from emberkv import DiskStore, HashTable, StoreError
from emberkv.torch import (
    Embedding,
    EmbeddingBag,
    EmbeddingBagCollection,
    Publisher,
    Replica,
    TableConfig,
    freeze,
)

KEYS = np.arange(-250, 250)
ROWS = np.repeat(KEYS, 2).reshape(-1, 2).astype(np.float32)


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["disk", "dict"])
def store(request, tmp_path):
    return DiskStore(tmp_path / "store") if request.param == "disk" else DictStore()


def twins(device, store=None, kind=EmbeddingBag, steps=range(10), **options):
    """A small module over the store, and one with room for everything, after the same training."""
    options = {"optimizer": emberkv.Adam(lr=0.1), "seed": 1, "device": device} | options
    small, roomy = kind(64, 6, store=store or DictStore(), **options), kind(IDS, 6, **options)
    for module in (small, roomy):
        train(module, steps)
    return small, roomy


def filled(table):
    for keys, rows in zip(np.split(KEYS, 50), np.split(ROWS, 50), strict=True):
        table.insert_or_assign(keys, rows)
    return table


def by_key(entries):
    keys, rows, _ = (torch.as_tensor(each).cpu() for each in entries)
    return keys.sort().values, rows[keys.argsort()]


def test_a_table_keeps_every_key(device, store, monkeypatch):
    table = filled(HashTable(20, 2, store=store, device=device))
    assert (len(table), table.capacity, table.statistics().store.size) == (500, 20, 480)
    assert (table.find(KEYS)[0] == ROWS).all()
    assert table.contains([-250, 250]).tolist() == [True, False]
    assert table.erase([-250, 250]).tolist() == [emberkv.Outcome.FOUND, emberkv.Outcome.ABSENT]
    assert table.erase_if(min_key=0) == 250
    for keys_in_page in (1000, 83, 10):
        monkeypatch.setattr("emberkv._entries._PAGE_ELEMENTS", keys_in_page * 6)
        assert_equal(by_key(table.export()), by_key((KEYS[1:250], ROWS[1:250], 0)))
    with pytest.raises(ValueError, match="erase_if"):
        table.evict(1)
    table.clear()
    assert len(table) == len(table.export()[0]) == table.contains(KEYS).sum() == 0


def test_pages_may_be_read_between_lookups_but_not_between_writes(store, monkeypatch):
    monkeypatch.setattr("emberkv._entries._PAGE_ELEMENTS", 60)
    table = filled(HashTable(20, 2, store=store))
    assert sum(table.find(keys)[1].sum() for keys, _, _ in table.export_pages()) == 500
    with pytest.raises(RuntimeError, match="written to"):
        [table.erase(keys) for keys, _, _ in table.export_pages()]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kind": Embedding, "dtype": torch.bfloat16, "policy": "lfu"},
        {"hbm_budget": 2000, "optimizer": emberkv.RowwiseAdagrad(), "padding_idx": -7},
        {"admit_after": 2, "admission_counters": 4096},
    ],
    ids=["plain", "bfloat16", "tiers", "admission"],
)
def test_training_is_that_of_a_table_with_room_for_everything(device, accumulate, store, options):
    small, roomy = twins(device, store, accumulate=accumulate, steps=range(25), **options)
    assert small.table.statistics().store.hits > 100
    assert_same_rows(small, roomy)
    ids = batch_for(99, device)
    assert_equal(small.eval()(ids), roomy.eval()(ids))
    assert len(small.table) == len(roomy.table)


def test_accumulated_clipped_steps_follow_the_user_s_optimizer(device):
    pair = twins(device, optimizer=None, steps=())
    for module in pair:
        module.table.insert_or_assign(np.arange(300), np.ones((300, 6), "f"))  # Without state.
        optimizer = torch.optim.Adam(module.parameters(), lr=0.1)
        for step in range(0, 12, 3):
            optimizer.zero_grad()
            for ids in (batch_for(step + each, device) for each in range(3)):
                module(ids).square().sum().backward()
            torch.nn.utils.clip_grad_norm_(module.parameters(), 0.1)
            optimizer.step()
    assert_same_rows(*pair)
    for module in pair:
        module.reset_optimizer_state()
        train(module, range(3), torch.optim.Adagrad(module.parameters()))
    assert_same_rows(*pair)


@pytest.mark.parametrize("between", ["lookups", "forwards", "erase", "load"])
def test_ids_may_leave_the_table_between_their_forward_and_their_step(device, between):
    small, roomy = twins(device, kind=Embedding, steps=[])
    ids = torch.arange(IDS, device=device)
    for module in (small, roomy):
        for some in [*ids.split(40), *[ids[:40]] * 3]:
            step_on(module, module(some).sum())
        module.save("before")
        loss = module(ids[:40]).sum()
        if between == "erase":
            module.table.erase(ids[:20])
        elif between == "load":
            module.load_from("before")
        else:
            with torch.set_grad_enabled(between == "forwards"):
                outputs = [module(some) for some in ids[40:200].split(40)]
                outputs.append(module(ids[160:200]))
            loss = loss + outputs[-1].sum()
        step_on(module, loss)
    assert_same_rows(small, roomy)


@pytest.mark.parametrize("options", [{}, {"padding_idx": 3}, {"policy": "lfu"}])
def test_steps_on_resident_ids_train_the_same_in_any_mix(device, options):
    small, roomy = twins(device, steps=[], **options)
    for module in (small, roomy):
        random = torch.Generator().manual_seed(0)
        step_on(module, module(torch.arange(50, device=device)[None]).sum())
        for step in range(24):
            first, second = torch.randint(50, (2, 20 + step, 5), generator=random).to(device)
            loss = module(first).square().sum()
            if step % 8 == 3:
                module(second)
            elif step % 8 == 7:
                loss = loss + module(second).sum()
            loss.backward()
            if step % 3 == 0:
                torch.nn.utils.clip_grad_norm_(module.parameters(), 0.01)
            module.optimizer.step()
    assert small.table.statistics().store.hits == 0
    assert_same_rows(small, roomy)


def test_stored_ids_may_follow_steps_on_resident_ones(device):
    small, roomy = twins(device)
    for module in (small, roomy):
        train(module, [1, 1, 1, 2, 2, 2, 4, 4, 4, 3])
    assert_same_rows(small, roomy)


def test_a_prefetch_reads_on_another_thread(device):
    small, roomy = twins(device, store := DictStore())
    store.readers.clear()
    for step in (10, 11, 12):
        small.prefetch(batch_for(step, device))
        train(small, [step])
    assert store.readers
    assert threading.current_thread() not in store.readers
    train(roomy, (10, 11, 12))
    assert_same_rows(small, roomy)


def test_expiry_freezing_and_replicas_see_the_stored_ids(device):
    small, roomy = twins(device, track_age=True)
    publisher, ids = Publisher(small, "feed"), batch_for(4, device)
    publisher.publish()
    replica = Replica("feed", device=device)
    for module in (small, roomy):
        module.table.set_epoch(5)
        train(module, range(10, 15))
    assert small.table.expire(3) == roomy.table.expire(3) > 64
    publisher.publish()
    assert replica.update() == 1
    for served in (small.eval(), replica):
        assert_equal(served(ids), roomy.eval()(ids))
    assert_equal(freeze(small)(ids), freeze(roomy)(ids))


def test_a_checkpoint_goes_on_with_any_store_or_none(device, store):
    small, roomy = twins(device, store, admit_after=2, admission_counters=4096)
    small.save("saved")
    train(small, range(50, 60))
    del small
    train(roomy, range(10, 20))
    for each in (store, DiskStore("new"), None):
        loaded = EmbeddingBag.load("saved", store=each, device=device)
        assert loaded.config.store is each
        train(loaded, range(10, 20))
        assert_same_rows(loaded, roomy)
    table = HashTable.load("saved", store=DictStore(), device=device)
    assert len(table) > table.capacity == 64


def test_states_and_copies_have_every_id(device):
    small, roomy = twins(device)
    loaded, _ = twins(device, steps=range(30, 35))
    loaded.load_state_dict(small.state_dict())
    from_roomy, _ = twins(device, steps=())
    from_roomy.load_state_dict(roomy.state_dict())
    modules = [small, loaded, from_roomy, copy.deepcopy(small), pickle.loads(pickle.dumps(small))]
    train(roomy, range(10, 20))
    for module in modules:
        train(module, range(10, 20))
        assert_same_rows(module, roomy)


def test_pretrained_rows_need_not_fit():
    module = Embedding.from_pretrained(KEYS, ROWS, capacity=10, store=DictStore())
    assert_equal(module(torch.from_numpy(KEYS)), torch.from_numpy(ROWS))
    module.load_state_dict(torch.nn.Embedding(100, 2).state_dict())
    assert len(module.table) == 100


@pytest.mark.parametrize("moves", [False, True])
def test_the_padding_s_row_outlasts_batches_that_never_name_it(device, moves):
    from emberkv.torch._saving.in_memory import move

    options = {"capacity": 4, "store": DictStore(), "track_age": True, "optimizer": emberkv.SGD()}
    rows = torch.ones(70_000, 2, device=device)
    module = Embedding.from_pretrained(rows, freeze=False, padding_idx=0, **options)
    if moves:
        move(module._engine, module._engine.device)
    for step in range(3):
        module.table.set_epoch(step)
        step_on(module, module(torch.arange(10, device=device) + 10 * step + 1).sum())
    module.table.expire(0)
    assert len(module.table) == 11
    assert_equal(module(torch.tensor([0], device=device)), rows[:1])


@pytest.mark.parametrize("limit", [{}, {"max_capacity": 250}, {"max_capacity": 245}])
def test_a_delta_may_erase_keys_that_come_back(device, limit):
    table = HashTable(8, 2, store=DictStore(), track_changes=True, device=device)
    table.insert_or_assign(KEYS[:50].tolist(), ROWS[:50].tolist())
    table.save("full")
    table.erase(KEYS[:10].tolist())
    table.insert_or_assign(KEYS[:250].tolist(), ROWS[:250].tolist())
    table.save_delta("delta")
    loaded = HashTable.load("full", device="cpu", **limit)
    if loaded.max_capacity < 250:
        with pytest.raises(emberkv.CheckpointError, match="needs room for 250"):
            loaded.load_from("delta")
        assert len(loaded) == 50
    loaded.load_from("delta", keep_highest=loaded.max_capacity < 250)
    assert len(loaded) == min(250, loaded.max_capacity)


def collection(device, capacity, stores):
    tables = {
        name: TableConfig(capacity if store else IDS, 4, store=store, optimizer=emberkv.Adagrad())
        for name, store in zip(("a/..", "b", "c"), stores, strict=True)
    }
    return EmbeddingBagCollection(tables, device=device, seed=3)


def train_collection(module, steps):
    for step in steps:
        inputs = {name: batch_for(step, table.device) for name, table in module.tables.items()}
        sum(each.square().sum() for each in module(inputs).values()).backward()
        module.optimizer.step()


def test_a_collection_s_tables_share_a_disk_store_or_have_their_own(device):
    store = DiskStore("store")
    small, roomy = collection(device, 50, [store, store, None]), collection(device, 0, [None] * 3)
    train_collection(small, range(10))
    small.save("saved")
    tables = small._engine.configs
    del small
    train_collection(roomy, range(15))
    for how in ({"store": store}, {"store": {"b": DictStore()}}, {"tables": tables}):
        loaded = EmbeddingBagCollection.load("saved", device=device, **how)
        train_collection(loaded, range(10, 15))
        assert_same_rows(loaded, roomy)
        del loaded
    assert sorted(each.name for each in Path("store").iterdir()) == [
        "table-a%2F..",
        "table-b",
        "table-c",
    ]
    with pytest.raises(ValueError, match="a table in store"):
        EmbeddingBagCollection.load("saved", store={"d": store})
    with pytest.raises(StoreError, match="in use"):
        collection(device, 50, [DictStore()] * 3)


def test_a_move_takes_the_stores_along(device, store):
    from emberkv.torch._saving.in_memory import move

    pair = collection("cpu", 50, [store, None, DictStore()]), collection("cpu", 0, [None] * 3)
    for module in pair:
        train_collection(module, range(6))
        move(module._engine, module._engine.device if device == "cpu" else "cuda:0")
        train_collection(module, range(6, 12))
        train_collection(module.cpu(), range(12, 15))
    assert_same_rows(*pair)


def test_a_failure_of_the_store_is_raised_and_the_step_can_be_repeated(device, accumulate):
    small, roomy = twins(device, store := DictStore(), accumulate=accumulate)
    store.error = ConnectionError("the cluster is down")
    for _ in range(2):
        with pytest.raises(ConnectionError, match="the cluster is down"):
            train(small, [14])
    store.error = None
    for _ in range(2):  # A write may have failed behind the step's back.
        try:
            train(small, [14])
            break
        except ConnectionError:
            pass
    train(roomy, [14])
    assert_same_rows(small, roomy)


@pytest.mark.parametrize(
    ("answer", "error", "message"),
    [
        (None, TypeError, "must give a value for each key"),
        (["text"], TypeError, "the bytes that were put"),
        ([b""], TypeError, "the bytes that were put"),
        ([], StoreError, "0 values for 1 keys"),
        ([b"something else"], StoreError, "did not write"),
    ],
)
def test_a_wrong_answer_never_passes_for_a_new_key(answer, error, message):
    table = HashTable(10, 2, store=(store := DictStore()))
    store.get = lambda keys: answer
    with pytest.raises(error, match=message):
        table.find_or_insert([1], ROWS[:1])
    with pytest.raises(TypeError, match="store must be like"):
        HashTable(10, 2, store="folder")


def test_values_in_the_wrong_order_never_swap_rows():
    table = filled(HashTable(20, 2, store=(store := DictStore())))
    table.export()
    store.get = lambda keys: DictStore.get(store, keys)[::-1]
    with pytest.raises(StoreError, match="in the order of the keys"):
        table.find(KEYS[:2])


def test_a_load_drops_the_writes_that_keep_failing():
    table = filled(HashTable(20, 2, store=(store := DictStore())))
    table.save("saved")
    store.put = lambda *_: 1 / 0
    store.clear = lambda: (store.values.clear(), vars(store).pop("put"))
    table.assign(KEYS[-5:], ROWS[:5])
    with pytest.raises(ZeroDivisionError):
        table.export()
    table.load_from("saved")
    assert_equal(by_key(table.export()), by_key((KEYS, ROWS, 0)))


def test_python_can_exit_while_a_store_is_busy():
    program = """
import time, numpy as np, emberkv
class Slow(emberkv.Store):
    def get(self, keys): return [None] * len(keys)
    def put(self, keys, values): time.sleep(0.05)
    def erase(self, keys): pass
    def scan(self): return []
table = emberkv.HashTable(10, 1, store=Slow())
for first in range(0, 1000, 10):
    table.insert_or_assign(np.arange(first, first + 10), np.ones((10, 1), "f"))
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (ended.returncode, ended.stderr) == (0, b"")


def test_a_graph_cannot_capture_a_module_with_a_store(gpu):
    module, _ = twins(gpu)
    ids = batch_for(0, gpu)
    with pytest.raises(ValueError, match="store"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        module(ids)
