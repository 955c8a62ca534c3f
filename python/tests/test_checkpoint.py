"""Checkpoints of a HashTable. The C++ tests cover the format, and every way for a disk to fail."""

import errno
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

import emberkv
from emberkv import CheckpointError, HashTable, Share


def fill(table, keys, version=0):
    keys = np.asarray(keys)
    table.insert_or_assign(keys, np.stack([keys, keys + version], 1).astype(np.float32))
    return table


def make_table(device="cpu", keys=range(100), capacity=100, **options):
    table = HashTable(capacity, 2, device=device, **options)
    for part in np.array_split(np.asarray(keys), 10):  # So that their scores differ.
        fill(table, part)
    return table


def contents(table):
    keys, rows, scores = (array.tolist() for array in table.export())
    return {key: (row, score) for key, row, score in zip(keys, rows, scores, strict=True)}


def test_a_loaded_table_goes_on_as_the_saved_one(device, tmp_path):
    table = make_table(device, range(150), capacity=50, max_capacity=100, policy="lfu")
    table.save(tmp_path / "saved")
    for loaded in (HashTable.load(tmp_path / "saved", device=each) for each in ("cpu", device)):
        assert (loaded.capacity, loaded.max_capacity, loaded.policy) == (100, 100, "lfu")
        assert contents(loaded) == contents(table)
    assert loaded.device == table.device
    assert contents(fill(loaded, range(200, 230))) == contents(fill(table, range(200, 230)))


@pytest.mark.parametrize("dtype", ["uint8", "int16", "bool", "float16", "bfloat16", "float64"])
def test_every_dtype_comes_back(dtype, tmp_path):
    rows = torch.arange(6).view(2, 3).to(getattr(torch, dtype))
    table = HashTable(4, 3, dtype=dtype)
    table.insert_or_assign(torch.tensor([-1, 2**62]), rows)
    table.save(tmp_path)
    loaded = HashTable.load(tmp_path)
    assert loaded.dtype == table.dtype
    assert torch.equal(HashTable.load(tmp_path, dtype=rows.dtype).export()[1], rows)
    with pytest.raises(ValueError, match=f"'{dtype}', not 'float32'"):
        HashTable.load(tmp_path, dtype="float32")
    with pytest.raises(CheckpointError, match=f"type {dtype}"):
        HashTable(4, 3, dtype="int8").load_from(tmp_path)


def test_loading_replaces_or_merges(device, tmp_path):
    make_table(device, range(20)).save(tmp_path)
    table = fill(HashTable(100, 2, device=device), [5, 50], version=1)
    table.load_from(tmp_path, merge=True)
    assert (len(table), contents(table)[5][0], contents(table)[50][0]) == (21, [5, 5], [50, 51])
    table.load_from(tmp_path)
    assert sorted(contents(table)) == [*range(20)]


def test_a_smaller_table_must_ask_to_keep_the_highest(device, tmp_path):
    make_table(device).save(tmp_path)
    with pytest.raises(CheckpointError, match="room for 100 keys"):
        HashTable.load(tmp_path, device=device, capacity=30)
    small = HashTable.load(tmp_path, device=device, capacity=30, keep_highest=True)
    assert sorted(contents(small)) == [*range(70, 100)]


@pytest.mark.parametrize("by", ["hash", "remainder"])
def test_each_key_is_in_one_share(device, by, tmp_path):
    keys = np.arange(-50, 50)
    make_table(device, keys).save(tmp_path)
    shares = [Share(index, 3, by) for index in range(3)]
    for share in shares:
        loaded = HashTable.load(tmp_path, device=device, share=share)
        assert sorted(contents(loaded)) == keys[share.has(keys)].tolist()
        assert loaded.capacity == 70  # A third, and a margin for an uneven split.
    assert (sum(share.has(keys) for share in shares) == 1).all()
    with pytest.raises(ValueError, match="count must be at least 4"):
        Share(3, 3)


def test_a_replica_follows_deltas_in_order(device, tmp_path):
    table = make_table(device, track_changes=True)
    table.save(tmp_path / "0")
    fill(table, range(90, 120), version=1).save_delta(tmp_path / "1")
    table.erase(np.array([95]))
    table.save_delta_in_background(tmp_path / "2").wait()

    replica = HashTable.load(tmp_path / "0", device=device, track_changes=False)
    with pytest.raises(CheckpointError, match="needs delta 1 first"):
        replica.load_from(tmp_path / "2")
    replica.load_from(tmp_path / "1")
    replica.load_from(tmp_path / "2")
    assert contents(replica) == contents(table)
    with pytest.raises(ValueError, match="track_changes"):
        replica.save_delta(tmp_path / "3")


def test_a_background_save_holds_the_table_as_it_was(device, tmp_path):
    table = make_table(device)
    before = contents(table)
    saving = table.save_in_background(tmp_path)
    table.clear()
    del table
    saving.wait()
    assert saving.done()
    assert contents(HashTable.load(tmp_path)) == before


@pytest.mark.parametrize(
    "start", ["save()", "multiprocessing.get_context('fork').Process(target=save).start()"]
)
def test_a_background_save_is_finished_at_exit(start, tmp_path):
    script = f"""if True:
        import multiprocessing, sys, numpy, emberkv
        def save():
            global table
            table = emberkv.HashTable(100_000, 64)
            table.insert_or_assign(numpy.arange(100_000), numpy.ones((100_000, 64), "float32"))
            table.save_in_background(sys.argv[1])
        {start}"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert len(HashTable.load(tmp_path)) == 100_000


@pytest.mark.parametrize(
    "start",
    [
        "save()",
        "child = multiprocessing.get_context('fork').Process(target=save); "
        "child.start(); child.join(); sys.exit(child.exitcode)",
    ],
)
def test_a_background_failure_that_nobody_waits_for_fails_the_process(start, tmp_path):
    script = f"""if True:
        import multiprocessing, resource, sys, numpy, emberkv
        def save():
            resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
            table = emberkv.HashTable(1000, 64)
            table.insert_or_assign(numpy.arange(1000), numpy.ones((1000, 64), "float32"))
            table.save_in_background(sys.argv[1])
        {start}"""
    ended = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert ended.stderr.count(os.strerror(errno.EFBIG)) == 1
    assert ended.returncode == 1


def test_ctrl_c_cancels_and_changes_nothing(device, tmp_path):
    def interrupt(done, total):
        signal.raise_signal(signal.SIGINT)

    make_table(device, range(10)).save(tmp_path)
    files = sorted(tmp_path.rglob("*"))
    table = make_table(device)
    for call in (table.save, table.load_from, HashTable.load):
        with pytest.raises(KeyboardInterrupt):
            call(tmp_path, progress=interrupt)
    assert sorted(tmp_path.rglob("*")) == files
    assert (len(table), len(HashTable.load(tmp_path))) == (100, 10)


def test_a_save_inside_a_save_raises_rather_than_hangs(tmp_path):
    table = make_table()
    with pytest.raises(RuntimeError, match="inside another"):
        table.save(tmp_path / "a", progress=lambda *_: table.save(tmp_path / "b"))


def test_threads_that_save_and_write_do_not_deadlock(device, tmp_path):
    table = make_table(device)
    saver = threading.Thread(target=lambda: [table.save(tmp_path) for _ in range(5)])
    saver.start()
    while saver.is_alive():
        fill(table, range(100), version=1)
    assert len(HashTable.load(tmp_path)) == 100


def test_progress_reaches_its_total(tmp_path):
    table, seen = make_table(), []
    for call in (table.save, table.load_from, HashTable.load):
        call(tmp_path, progress=lambda *both: seen.append(both))
        assert seen[-1][0] == seen[-1][1] > 1600
        seen.clear()


def test_errors_are_pythons_own_and_name_the_file(tmp_path):
    table, path = make_table(), tmp_path / os.fsdecode(b"not \xff UTF-8")
    with pytest.raises(FileNotFoundError, match="UTF-8"):
        HashTable.load(path)
    with pytest.raises(TypeError, match="PathLike"):
        table.save(5)
    table.save(path)
    with pytest.raises(emberkv.CheckpointError, match=tmp_path.name):
        table.save(tmp_path)  # It holds something else.

    [rows] = path.rglob("*rows*.npy")
    rows.write_bytes(rows.read_bytes()[:-1] + b"x")
    before = contents(fill(table, [7], version=1))
    with pytest.raises(CheckpointError, match=rows.name):
        table.load_from(path)
    assert contents(table) == before


@pytest.mark.parametrize("child", ["pass", "table.save(sys.argv[1] + '/child')"])
def test_a_forked_child_does_not_wait_for_its_parents_threads(child, tmp_path):
    script = f"""if True:
        import os, sys, numpy, emberkv
        table = emberkv.HashTable(200_000, 64)
        table.insert_or_assign(numpy.arange(200_000), numpy.ones((200_000, 64), "float32"))
        saving = table.save_in_background(sys.argv[1] + "/parent")
        if os.fork() == 0:
            import signal
            signal.alarm(30)
            {child}
            sys.exit(0)
        saving.wait()
        sys.exit(os.wait()[1] != 0)"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    sizes = [len(HashTable.load(path)) for path in tmp_path.iterdir()]
    assert sizes == [200_000] * (1 if child == "pass" else 2)


def test_a_load_stays_with_its_checkpoint_when_a_link_moves(tmp_path):
    def publish(done, total):
        latest.unlink()
        latest.symlink_to("new")

    old, replica, latest = make_table(), make_table(keys=[]), tmp_path / "latest"
    old.save(tmp_path / "old")
    make_table(keys=range(500, 520)).save(tmp_path / "new")
    latest.symlink_to("old")
    replica.load_from(latest, progress=publish)
    assert np.array_equal(replica.export()[1], old.export()[1])
