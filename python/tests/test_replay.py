import gzip
import json
import signal
import subprocess
import sys
import threading
from collections import OrderedDict

import numpy as np
import pandas as pd
import pytest

import emberkv

pytest.importorskip("duckdb")

IDS = np.random.default_rng(0).zipf(1.2, 3000) % 500


def exact_lru(ids, capacity):
    cache, hits = OrderedDict(), 0
    for each in ids:
        hits += cache.pop(each, 0)
        cache[each] = 1
        if len(cache) > capacity:
            cache.popitem(last=False)
    return hits / len(ids)


@pytest.fixture
def replay(command):
    def run(path, *options, column="id", capacity=50, batch=1):
        sizes = ("--capacity", capacity, "--batch", batch)
        return json.loads(
            command("replay", path, "--column", column, *sizes, "--json", *options)[0]
        )

    return run


@pytest.fixture
def log(tmp_path):
    def write(text, name="log.csv"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return write


def lines(*rows):
    return "".join(f"{row}\n" for row in rows)


def test_hit_rates_are_those_of_exact_lru(replay, log):
    results = replay(log(lines("id", *IDS)), "--policy", "lru,LFU", capacity="100, 20")
    assert [(r["policy"], r["capacity"]) for r in results] == [
        ("lru", 20),
        ("lru", 100),
        ("lfu", 20),
        ("lfu", 100),
    ]
    for result in results[:2]:
        assert result["hit_rate"] == pytest.approx(exact_lru(IDS, result["capacity"]), abs=1e-9)
        assert result["evictions"] == round(3000 * (1 - result["hit_rate"])) - result["capacity"]
    assert results[2]["hit_rate"] > results[0]["hit_rate"]


def test_repeats_within_a_batch_are_hits_wherever_the_file_is_cut(replay, log):
    [result] = replay(log(lines("id", *np.arange(210_000) // 7)), batch=7, capacity=1)
    assert (result["lookups"], result["hit_rate"]) == (210_000, pytest.approx(6 / 7, abs=1e-9))


def test_memory_is_that_of_a_real_table(replay, log):
    [result] = replay(log(lines("id", 1)), "--dim", 16, capacity=10_000)
    real = emberkv.HashTable(10_000, 16).statistics().host_bytes
    assert result["memory_bytes"] == pytest.approx(real, rel=0.01)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("log.csv", {"sep": ";", "encoding": "utf-8-sig", "lineterminator": "\r\n"}),
        ("log.tsv.gz", {"sep": "\t"}),
        ("it's [a] *log?", {"quoting": 1}),
        ("id=5/LOG.PARQUET", None),
        ("log.parquet.gzip", None),
    ],
)
def test_every_kind_of_file_gives_the_same(replay, tmp_path, name, options):
    times = np.random.default_rng(1).integers(5, 200, len(IDS))  # Many ties, and unequal lengths.
    frame = pd.DataFrame({"note": 'a "b", c', "Item ID": IDS, 't"; --': times})
    path = tmp_path / name
    path.parent.mkdir(exist_ok=True)
    frame.to_csv(path, index=False, **options) if options else frame.to_parquet(path)
    [result] = replay(path, "--order-by", 't"; --', column="item_id")
    assert result["hit_rate"] == pytest.approx(exact_lru(IDS[times.argsort(kind="stable")], 50))


def test_ids_that_differ_stay_apart(replay, log):
    ids = [
        7,
        "007",
        "7.0",
        "-7",
        "#7",
        "a",
        "A",
        "é",
        "NULL",
        2**63 - 1,
        2**63,
        2**64 + 7,
        -(2**63),
    ]
    ids += [f"aaaaaaa{i}aaaaaaa{j}aaaaaaaa" for i in "0123456789abcdef" for j in "0123456789abcdef"]
    [result] = replay(log(lines("id,x", *(f"{each},1" for each in [*ids, " 7 "]))), capacity=1000)
    assert result["size"] == len(ids) == result["lookups"] - 1


@pytest.mark.parametrize(
    ("times", "options"),
    [
        (["1700000000000000003", "1700000000000000001", "1700000000000000002"], []),
        (["1e1", "-2", "9.5"], []),
        (["2024-01-02", "2024-01-01T12:00:00+09:00", "2024-01-01 04:00:00Z"], []),
        (["01/03/2024", "03/01/2024", "02/02/2024"], ["--time-format", "%d/%m/%Y"]),
    ],
)
def test_times_sort_by_value(replay, log, times, options):
    path = log(lines("id,time", *map(",".join, zip("aba", times, strict=True))))
    [result] = replay(path, "--order-by", "time", *options, capacity=1)
    assert result["hit_rate"] == pytest.approx(1 / 3)


def test_options_describe_other_files(replay, log):
    path = log(lines("A title,", "é,1", "è,2", "é,3").encode("latin-1"))
    [result] = replay(path, "--skip", 1, "--no-header", "--encoding", "latin-1", column="column0")
    assert (result["lookups"], result["size"]) == (3, 2)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_log_may_have_another_encoding(replay, log, encoding):
    path = log(gzip.compress(lines("id", "5 €", "6 €", "5 €").encode(encoding)), "log.csv.gz")
    assert replay(path, "--encoding", encoding)[0]["size"] == 2


def test_a_given_separator_keeps_ids_whole(replay, log):
    path = log(lines("id", *(f"auth0|{number}" for number in range(30))))
    assert replay(path, "--separator", ",")[0]["size"] == 30


def test_lines_that_a_stray_quote_swallows_are_reported(command, replay, log):
    path = log(lines("id\tquery", '1\t"foo', "2\tbar", '3\t27"'), "log.tsv")
    for order in ([], ["--order-by", "id"]):
        _, err = command("replay", path, "--column", "id", "--capacity", 5, *order)
        assert "2 lines went on with a quoted cell" in err
    assert replay(path, "--no-quotes")[0]["size"] == 3


def test_empty_cells_are_left_out_and_reported(command, log):
    path = log(lines("id,time", "1,1", ",2", " ,3", "2,", "1,5"))
    out, err = command("replay", path, "--column", "id", "--order-by", "time", "--capacity", 5)
    assert "left out 3 of 5 rows" in err
    assert out.splitlines()[1].split()[:3] == ["lru", "5", "0.5000"]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "user,time\n1,2\n", "no column named 'id'; found 'user', 'time'"),
        ("a.csv", "I D,i_d,time\n1,2,3\n", "several columns named 'id'; found 'I D', 'i_d'"),
        ("a.csv", "id,time\n", "no ids"),
        ("a.csv", "id,time\n1,01/02/2024\n", '"01/02/2024" is no number or ISO date'),
        ("a.csv", "id,time\n1,31/12/23\n", '"31/12/23" is no number or ISO date'),
        ("a.csv", "id,time\n1,nan\n", '"nan" is no number'),
        ("a.csv", "id,time\né,1\n".encode("latin-1"), "not utf-8"),
        ("a.csv", "id,time\n" + "1,2\n" * 30_000 + "1,2,3\n", "Line: 30002"),
        ("a.csv", "id,time\n1,2\n  \n3,4\n", "the same number of cells"),
        ("a.csv.gz", gzip.compress(b"id,time\n1,2\n")[:-8], "Truncated"),
        ("a.parquet", "id,time\n1,2\n3,4\n", "magic bytes"),
        ("a.csv.bz2", "", "must be a file of Parquet, CSV"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_bad_log_is_an_error_that_names_the_cause(command, log, name, text, cause):
    options = ("--column", "id", "--order-by", "time", "--capacity", 5)
    assert cause in command("replay", log(text, name), *options, status=1)[1]


@pytest.mark.parametrize(
    "option",
    [
        ("--capacity", "1,x"),
        ("--batch", 0),
        ("--policy", "custom"),
        ("--plot", "a.txt"),
        ("--encoding", "x"),
    ],
)
def test_a_bad_option_is_a_usage_error(command, log, option):
    arguments = ("replay", log("id\n1\n"), "--column", "id", "--capacity", 5, *option)
    assert option[0] in command(*arguments, status=2)[1]


@pytest.mark.parametrize(("name", "cause"), [("absent.csv", "No such file"), (".", "be a file")])
def test_a_log_that_is_no_file_is_a_failure(command, tmp_path, name, cause):
    arguments = ("replay", tmp_path / name, "--column", "id", "--capacity", 5)
    assert cause in command(*arguments, status=1)[1]


def test_the_plot_has_a_curve_for_each_policy(replay, log, tmp_path):
    path, plot = log(lines("$\\id$", *IDS)), tmp_path / "plot.svg"
    replay(path, "--policy", "lru,lfu", "--plot", plot, column="$\\id$", capacity="10,20")
    assert all(word in plot.read_text() for word in ("lru", "lfu", "$\\id$"))


def test_the_command_starts_without_its_heavier_libraries():
    script = """if True:
        import runpy, sys
        sys.modules.update(dict.fromkeys(["duckdb", "matplotlib", "pyarrow", "torch"]))
        runpy.run_module("emberkv", run_name="__main__")"""
    assert "replay" in subprocess.check_output([sys.executable, "-c", script], text=True)


def test_ctrl_c_stops_a_query_that_would_not_end(command, log, monkeypatch):
    def endless_query(*_):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return "SELECT bit_xor(n) FROM range(1000000000000000) numbers(n)"

    monkeypatch.setattr("emberkv._command.log.Log._query", endless_query)
    _, err = command("replay", log("id\n1\n"), "--column", "id", "--capacity", 5, status=130)
    assert "interrupted" in err
