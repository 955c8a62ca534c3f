"""DiskStore's folder, and what kills, forks and failing disks do to it."""

import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from stores import IDS, assert_same_rows, train

import emberkv
from emberkv import DiskStore, HashTable, StoreError
from emberkv.torch import EmbeddingBag, EmbeddingCollection, TableConfig

WIDE = 1 << 14  # A thousand such rows fill RocksDB's buffer, and reach the disk.


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(program):
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path])}
    return subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def insert(table, first):
    keys = np.arange(first, first + 100)
    table.insert_or_assign(keys, np.repeat(keys.astype("f"), table.dim).reshape(100, -1))


def test_a_killed_run_resumes_to_the_rows_of_one_that_was_not(device):
    killed = run(f"""
import os, signal, emberkv, stores
from emberkv.torch import EmbeddingBag
module = EmbeddingBag(64, 8192, optimizer=emberkv.Adam(), seed=1, device={device!r},
                      store=emberkv.DiskStore("store"))
stores.train(module, range(10))
module.save("saved")
stores.train(module, range(10, 30))
module.table.export()
os.kill(os.getpid(), signal.SIGKILL)
""")
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert [*Path("store").rglob("*.sst")], "the folder should be ahead of the checkpoint"
    resumed = EmbeddingBag.load("saved", store=DiskStore("store"), device=device)
    train(resumed, range(10, 20))
    whole = EmbeddingBag(IDS, 8192, optimizer=emberkv.Adam(), seed=1, device=device)
    train(whole, range(20))
    assert_same_rows(resumed, whole)


def test_a_full_disk_raises():
    ended = run(f"""
import resource, signal, emberkv, numpy as np
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
table = emberkv.HashTable(100, {WIDE}, store=emberkv.DiskStore("store"))
for first in range(0, 100_000, 100):
    table.insert_or_assign(np.arange(first, first + 100), np.ones((100, {WIDE}), "f"))
""")
    assert ended.returncode == 1
    assert "emberkv.StoreError" in ended.stderr
    assert "File too large" in ended.stderr


def test_a_damaged_file_raises():
    table = HashTable(100, WIDE, store=DiskStore("store", cache_bytes=1 << 20))
    for first in range(0, 6000, 100):
        insert(table, first)
    len(next(table.export_pages()))
    for path in Path("store").rglob("*.sst"):
        with path.open("r+b") as file:
            file.write(bytes(1 << 20))
    with pytest.raises(StoreError, match="Corruption"):
        table.find(np.arange(100))


def test_others_folders_are_refused_and_left_as_they_are():
    HashTable(10, 1).save("other")
    insert(table := HashTable(10, 1, store=DiskStore("store")), 0)
    with pytest.raises(StoreError, match="in use"):
        HashTable(10, 1, store=DiskStore("store", overwrite=True))
    del table
    before = contents(".")
    for make, cause in [
        (lambda: HashTable(10, 1, store=DiskStore("store")), "belongs to another table"),
        (lambda: HashTable.load("other", store=DiskStore("store")), "belongs to another table"),
        (lambda: HashTable(10, 1, store=DiskStore("other", overwrite=True)), "no DiskStore made"),
        (
            lambda: EmbeddingCollection({"t": TableConfig(10, 1, store=DiskStore("store"))}),
            "no collection's DiskStore made",
        ),
    ]:
        with pytest.raises(StoreError, match=cause):
            make()
    assert contents(".") == before
    assert len(HashTable(10, 1, store=DiskStore("store", overwrite=True))) == 0


def test_a_forked_worker_neither_uses_nor_keeps_the_store():
    insert(table := HashTable(10, 1, store=DiskStore("store")), 0)
    insert(table, 100)
    context = multiprocessing.get_context("fork")
    checked, done = context.Event(), context.Event()

    def work(table):
        with pytest.raises(StoreError, match="forked"):
            table.find([0])
        checked.set()
        done.wait()

    worker = context.Process(target=work, args=[table])
    worker.start()
    try:
        assert checked.wait(30)
        assert table.find([3])[0].tolist() == [[3]]
        del table
        HashTable(10, 1, store=DiskStore("store", overwrite=True))
    finally:
        done.set()
        worker.join()


def test_a_forked_child_can_exit_and_is_told_that_it_cannot_open_a_store():
    ended = run("""
import os, sys, emberkv
table = emberkv.HashTable(10, 1, store=emberkv.DiskStore("parent"))
if os.fork() == 0:
    try:
        emberkv.HashTable(10, 1, store=emberkv.DiskStore("child"))
    except emberkv.StoreError as error:
        print(error)
    sys.exit(7)
print(os.waitstatus_to_exitcode(os.wait()[1]))
""")
    assert ended.stdout.endswith('"spawn"\n7\n'), ended.stderr


def test_a_folder_that_was_deleted_under_a_table_can_be_made_anew():
    tables = []
    for _ in range(2):
        insert(table := HashTable(10, 1, store=DiskStore("store")), 0)
        tables.append(table)
        shutil.rmtree("store")
    assert len(table) == 100


def test_a_subclass_s_methods_are_called():
    class Counting(DiskStore):
        written = 0

        def put(self, keys, values):
            self.written += len(keys)
            super().put(keys, values)

    table = HashTable(100, 1, store=(store := Counting("store")))
    for first in (0, 100, 200):
        insert(table, first)
    assert sorted(table.export()[0]) == [*range(300)]
    assert store.written == 300
    assert pickle.loads(pickle.dumps(DiskStore("store"))).path == store.path
