import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import assert_close, assert_equal

import emberkv
from emberkv import HashTable, Outcome


@pytest.fixture(params=["numpy", "torch"])
def array(request, device):
    """Makes arguments of one kind."""
    if request.param == "numpy":
        return np.asarray
    return lambda values, dtype=None: torch.tensor(np.asarray(values, dtype), device=device)


def rows_for(keys, dim=2):
    return (np.asarray(keys)[:, None] * 10 + np.arange(dim)).astype(np.float32)


def filled(device, keys, capacity=100, **options):
    table = HashTable(capacity, 2, device=device, **options)
    table.insert_or_assign(keys, rows_for(keys), keys if table.policy == "custom" else None)
    return table


def test_finds_what_was_inserted_and_gives_the_same_kind_back(device, array):
    table = HashTable(capacity=10, dim=2, device=device)
    outcomes = table.insert_or_assign(array([5, 7]), array(rows_for([5, 7])))
    values, found = table.find(array([7, 6, 5]))
    assert type(values) is type(found) is type(outcomes) is type(array([0]))
    assert outcomes.tolist() == [Outcome.INSERTED] * 2
    assert values.tolist() == [[70, 71], [0, 0], [50, 51]]
    assert found.tolist() == table.contains(array([7, 6, 5])).tolist() == [True, False, True]
    assert len(table) == 2


def test_no_key_is_reserved_and_the_last_repeat_wins(device, array):
    keys = [0, -1, -2, -(2**63), 2**63 - 1, 0]
    table = HashTable(10, 2, device=device)
    table.insert_or_assign(array(keys), array(rows_for(range(6))))
    assert table.find(array(keys))[0][:, 0].tolist() == [50, 10, 20, 30, 40, 50]
    assert table.contains(array([2**64 - 1], np.uint64)).tolist() == [True]


def test_hands_back_evicted_keys_then_refused_ones(device, array):
    table = filled(device, [10, 20, 30], capacity=3, policy="custom")
    keys, values, scores = table.insert_and_evict(
        array([1, 40]), array(rows_for([1, 40])), scores=array([1, 40])
    )
    assert type(keys) is type(values) is type(scores) is type(array([0]))
    assert keys.tolist() == scores.tolist() == [10, 1]
    assert values.tolist() == rows_for([10, 1]).tolist()


def test_an_oversized_batch_loses_nothing(device):
    table = HashTable(4096, 2, device=device)
    keys = np.arange(10_000)
    returned, returned_rows, _ = table.insert_and_evict(keys, rows_for(keys))
    kept, kept_rows, _ = table.export()
    assert len(kept) == 4096
    assert sorted([*kept, *returned]) == keys.tolist()
    np.testing.assert_array_equal(kept_rows, rows_for(kept))
    np.testing.assert_array_equal(returned_rows, rows_for(returned))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32, torch.int64])
def test_scatter_add_matches_index_add(device, dtype):
    expected = torch.zeros(50, 7, dtype=dtype, device=device)
    table = HashTable(50, 7, device=device, dtype=dtype)
    everyone = torch.arange(50, device=device)
    table.insert_or_assign(everyone, expected)
    for _ in range(5):
        keys = torch.randint(50, (1000,), device=device)
        deltas = (torch.randn(1000, 7, device=device) * 3).to(dtype)
        table.scatter_add(keys, deltas)
        expected.index_add_(0, keys, deltas)
    assert_close(table.find(everyone)[0], expected)


def test_find_or_insert_keeps_old_rows_and_leaves_its_argument_alone(device, array):
    table = filled(device, [1])
    defaults = array(rows_for([8, 9]))
    values, outcomes = table.find_or_insert(array([1, 2]), defaults)
    assert values.tolist() == rows_for([1, 9]).tolist()
    assert outcomes.tolist() == [Outcome.FOUND, Outcome.INSERTED]
    assert defaults.tolist() == rows_for([8, 9]).tolist()


def test_assign_inserts_nothing(device):
    table = filled(device, [1])
    assert table.assign([1, 2], rows_for([8, 9])).tolist() == [Outcome.FOUND, Outcome.ABSENT]
    assert table.find([1, 2])[0].tolist() == [[80, 81], [0, 0]]


def test_erase_spares_pinned_keys(device):
    table = filled(device, [1, 2, 3])
    table.pin([2])
    assert table.erase([1, 2, 4]).tolist() == [Outcome.FOUND, Outcome.REFUSED, Outcome.ABSENT]
    table.unpin([2])
    table.erase([2])
    assert table.export()[0].tolist() == [3]


@pytest.mark.parametrize(
    ("conditions", "erased"),
    [
        ({"max_score": 3}, [1, 3]),
        ({"min_score": 5, "max_key": 6}, [5, 6]),
        ({"min_key": 7}, [7, 8]),
        ({"key_mask": 2**63 + 1, "key_pattern": 0}, [4, 6, 8]),
    ],
)
def test_erase_if_takes_the_unpinned_keys_that_meet_all_conditions(device, conditions, erased):
    table = filled(device, keys := np.arange(1, 9), policy="custom")
    table.pin([2])
    assert table.erase_if(**conditions) == len(erased)
    assert keys[~table.contains(keys)].tolist() == erased


@pytest.mark.parametrize("conditions", [{}, {"key_mask": 1}, {"max_key": 2**63}, {"max_score": -1}])
def test_erase_if_refuses_what_might_erase_more_than_was_meant(conditions):
    table = filled("cpu", [1])
    with pytest.raises((TypeError, ValueError), match=next(iter(conditions), "clear")):
        table.erase_if(**conditions)
    assert len(table) == 1


def test_find_and_update_keeps_keys_from_eviction(device, array):
    table = filled(device, [1], capacity=2)
    table.insert_or_assign([2], rows_for([2]))
    rows, found = table.find_and_update(array([1, 9]))
    assert (rows.tolist(), found.tolist()) == ([[10, 11], [0, 0]], [True, False])
    assert table.insert_and_evict([3], rows_for([3]))[0].tolist() == [2]


def test_evict_takes_the_coldest_and_clear_the_rest(device):
    table = filled(device, [4, 1, 3, 2], policy="custom")
    assert sorted(table.evict(2)[0]) == [1, 2]
    table.clear()
    statistics = table.statistics()
    assert (statistics.size, statistics.inserts, statistics.evictions) == (0, 4, 2)


def test_keys_expire_by_epoch(device):
    table = filled(device, [1], policy="epoch_lru")
    table.set_epoch(5)
    table.insert_or_assign([2], rows_for([2]))
    table.expire(3)
    assert table.export()[0].tolist() == [2]


def test_grows_to_its_max_capacity(device):
    table = filled(device, np.arange(20), capacity=4, max_capacity=100)
    assert len(table) == 20
    table.reserve(100)
    assert table.capacity == table.max_capacity == 100


def test_exports_a_large_table_in_pages(device):
    table = HashTable(5000, 4096, device=device, dtype=np.int8)
    keys = np.arange(5000)
    table.insert_or_assign(keys, np.broadcast_to(keys.astype(np.int8)[:, None], (5000, 4096)))
    exported, rows, _ = table.export()
    assert len(list(table.export_pages())) > 1
    assert sorted(exported) == keys.tolist()
    assert (rows == exported.astype(np.int8)[:, None]).all()


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float64", "int8", "uint8", "bool"])
def test_stores_rows_of_any_dtype(device, name):
    dtype = getattr(torch, name)
    rows = (torch.rand(9, 3, device=device) * 9).to(dtype)
    table = HashTable(9, 3, device=device, dtype=dtype)
    table.insert_or_assign(torch.arange(9, device=device), rows)
    keys, exported, _ = table.export()
    assert_equal(exported, rows[keys])


def test_numpy_scores_use_all_64_bits(device):
    table = HashTable(4, 2, device=device, policy="custom")
    table.insert_or_assign([1], rows_for([1]), np.array([2**64 - 1], np.uint64))
    assert table.export()[2].tolist() == [2**64 - 1]


def test_takes_strided_narrow_and_mixed_arguments(device, array):
    table = HashTable(10, 2, device=device)
    read_only = rows_for([0, 2, 4])
    read_only.flags.writeable = False
    trainable = torch.ones(2, 3, device=device, requires_grad=True).T
    keys = array(range(6), np.int32)[::2]
    table.insert_or_assign(keys, read_only)
    table.scatter_add(keys, trainable)
    assert table.find(np.arange(5)[::-2])[0].tolist() == [[41, 42], [21, 22], [1, 2]]


def test_takes_empty_batches(device, array):
    table = filled(device, [1])
    keys, rows = array([], np.int64), array(np.zeros((0, 2), np.float32))
    assert [len(part) for part in table.insert_and_evict(keys, rows)] == [0, 0, 0]
    assert table.find(keys)[0].shape == table.find([])[0].shape == (0, 2)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"keys": np.ones(2)}, TypeError, "keys must have an integer dtype"),
        ({"keys": np.ones((2, 1), int)}, ValueError, "keys must have one dimension"),
        ({"keys": torch.ones(2, device="meta").long()}, ValueError, "keys is on meta"),
        ({"values": np.ones((2, 2))}, TypeError, "values must have dtype float32, not float64"),
        ({"values": rows_for([1])}, ValueError, r"values must have shape \(2, 2\), not \(1, 2\)"),
        ({"values": torch.ones(2, 2, device="meta")}, ValueError, "values is on meta"),
        ({"scores": None}, ValueError, "scores are needed"),
        ({"scores": [1]}, ValueError, "scores must have shape"),
        ({"scores": [1, -1]}, ValueError, "scores must not be negative"),
    ],
)
def test_a_bad_argument_is_named_and_changes_nothing(device, arguments, error, message):
    table = HashTable(10, 2, policy="custom", device=device)
    good = {"keys": [1, 2], "values": rows_for([1, 2]), "scores": [1, 2]}
    with pytest.raises(error, match=message):
        table.insert_or_assign(**(good | arguments))
    assert len(table) == 0


@pytest.mark.parametrize(
    "option",
    [
        {"capacity": -1},
        {"capacity": 2**40},
        {"dim": 0},
        {"max_capacity": 5},
        {"policy": "fifo"},
        {"device": "tpu"},
        {"dtype": np.complex64},
    ],
)
def test_a_bad_option_is_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        HashTable(**({"capacity": 10, "dim": 2} | option))


def test_a_table_too_large_for_the_device_is_a_memory_error(device):
    with pytest.raises(MemoryError, match="cannot allocate"):
        HashTable(2**31, 2**20, device=device)


def test_a_missing_gpu_is_a_runtime_error():
    with pytest.raises(RuntimeError, match="no GPU"):
        HashTable(10, 2, device=f"cuda:{emberkv.gpu_count()}")


def test_threads_share_a_growing_table(device):
    table = HashTable(1, 2, max_capacity=100_000, device=device)

    def insert(keys):
        table.insert_or_assign(keys, rows_for(keys))
        return table.capacity >= len(keys) and table.contains(keys).all()

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(insert, np.arange(100_000).reshape(50, -1)))
    assert len(table) == 100_000


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr("emberkv._entries._PAGE_ELEMENTS", 10 * (2 + 4))


def test_export_gives_one_moment_while_another_thread_writes(device, small_pages, monkeypatch):
    keys = np.arange(100)
    table = filled(device, keys)
    arrays_for_page = table._own_arrays

    def write_before_page():
        writer.submit(table.scatter_add, keys, np.ones((100, 2), np.float32))
        assert reader.submit(table.contains, keys).result().all()
        return arrays_for_page()

    monkeypatch.setattr(table, "_own_arrays", write_before_page)
    with ThreadPoolExecutor(1) as writer, ThreadPoolExecutor(1) as reader:
        exported, rows, _ = table.export()
    assert sorted(exported) == list(keys)
    assert np.array_equal(rows, rows_for(exported))
    assert np.array_equal(table.find(keys)[0], rows_for(keys) + 10)


def test_export_pages_allows_reads_and_raises_after_a_write(device, small_pages):
    table = filled(device, np.arange(100))
    assert sum(table.find(keys)[1].sum() for keys, _, _ in table.export_pages()) == 100
    pages = table.export_pages()
    next(pages)
    table.erase([99])
    with pytest.raises(RuntimeError, match="written to during export_pages"):
        next(pages)


def test_progress_may_read_the_table_that_is_being_saved(device, tmp_path):
    table, sizes = filled(device, [1, 2]), set()
    table.save(tmp_path, progress=lambda *_: sizes.update([len(table), len(table.export()[0])]))
    assert sizes == {2}
    with pytest.raises(RuntimeError, match="inside its own save"):
        table.save(tmp_path, progress=lambda *_: table.clear())
    with pytest.raises(RuntimeError, match="one of its own calls"):
        table.load_from(tmp_path, progress=lambda *_: len(table))
    assert len(table) == 2


@pytest.mark.parametrize(("child", "error"), [("pass", ""), ("len(table)", "was forked during")])
def test_a_child_forked_during_a_save_ends(child, error, tmp_path):
    program = f"""
import os, signal, sys, threading, emberkv
table = emberkv.HashTable(4, 1)
saving, forked = threading.Event(), threading.Event()
pause = lambda *_: (saving.set(), forked.wait())
threading.Thread(target=lambda: table.save(sys.argv[1], progress=pause)).start()
saving.wait()
if os.fork() == 0:
    signal.alarm(60)
    {child}
    sys.exit()
forked.set()
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    ended = subprocess.run(
        [sys.executable, "-c", program, tmp_path], capture_output=True, text=True
    )
    assert ended.returncode == bool(error)
    assert error in ended.stderr


def test_pytorch_is_imported_only_when_asked_for():
    program = """
import sys, emberkv
table = emberkv.HashTable(4, 1)
table.insert_or_assign([1], [[2]])
assert table.export()[1].tolist() == [[2]] and "torch" not in sys.modules
assert emberkv.torch.EmbeddingBag.__name__ == "EmbeddingBag"
"""
    subprocess.run([sys.executable, "-c", program], check=True)
