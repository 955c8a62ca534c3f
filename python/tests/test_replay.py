"""What `emberkv replay` reports. Other files test how it reads logs and ids."""

import signal
import subprocess
import sys
import threading
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from replays import IDS, exact_lru, lines, log, replay

import emberkv
from emberkv._optimizers import OPTIMIZERS

__all__ = ["log", "replay"]  # Fixtures.


def simulate(ids, capacity, policy, batch):
    """The contract's exact eviction. Of two equally cold keys, that in the lower row goes."""
    rows, scores, refused = [], {}, Counter()
    hits = evictions = refusals = uses = 0
    for clock, first in enumerate(range(0, len(ids), batch), 1):
        call = ids[first : first + batch]
        counts = Counter(call)
        new = [key for key in reversed(dict.fromkeys(reversed(call))) if key not in scores]
        before = {key: scores.get(key, refused.pop(key, 0)) for key in counts}
        after = {key: before[key] + n if policy == "lfu" else clock for key, n in counts.items()}
        excess = max(len(rows) + len(new) - capacity, 0)
        if policy == "no_eviction":
            losers = new[len(new) - excess :]
        else:
            rivals = [key for key in rows if key not in counts] + new
            losers = sorted(rivals, key={**scores, **after}.get)[:excess]
        admitted = [key for key in new if key not in losers]
        refused.update({key: after[key] for key in new if key in losers})
        taken = [rows.index(key) for key in losers if key in rows]
        if policy != "lru" or excess > len(rows) // 8:  # Only the shortlist goes by score.
            taken.sort()
        for key, row in zip(admitted, [*range(len(rows), capacity), *taken], strict=False):
            rows[row : row + 1] = [key]
        scores = {key: after[key] if key in after else scores[key] for key in rows}

        hits += sum(n - (key in new) for key, n in counts.items() if key in scores)
        refusals += len(new) - len(admitted)
        evictions += excess - (len(new) - len(admitted))
        uses += len(call)
        if policy == "lfu" and uses >= 16 * capacity:
            scores, uses = {key: score // 2 for key, score in scores.items()}, 0
            refused = Counter({key: count // 2 for key, count in refused.items()})
    counts = {"lookups": len(ids), "size": len(rows), "evictions": evictions, "refusals": refusals}
    return {"hit_rate": pytest.approx(hits / len(ids), abs=1e-12), **counts}


@pytest.mark.parametrize("seed", range(12))
def test_every_policy_agrees_with_a_simulation(replay, tmp_path, seed):
    random = np.random.default_rng(seed)
    rows, batch = 300, [1, 3, 16, 100][seed % 4]

    def draw(count):
        return (random.zipf(1.3, count) + random.integers(0, 3, count) * seed) % 80

    frame = pd.DataFrame(
        {
            "user": np.repeat(draw(rows), random.integers(1, 4, rows))[:rows],
            "history": [[f"N{n}" for n in draw(random.integers(0, 6))] for _ in range(rows)],
            "time": random.integers(0, 50, rows),
        }
    )
    path = tmp_path / ["log.parquet", "log.jsonl", "log.csv"][seed % 3]
    options = ["--column", "history", "--order-by", "time", "--policy", "lru,lfu,no_eviction"]
    if path.suffix == ".parquet":
        frame.to_parquet(path)
    elif path.suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        frame.assign(history=frame.history.str.join(" ")).to_csv(path, index=False)
        options += ["--split", "history", " "]
    capacities = f"1,2,{random.integers(3, 10)},{random.integers(10, 40)},100"
    results = replay(path, *options, column="user", capacity=capacities, batch=batch)

    frame = frame.sort_values("time", kind="stable")
    ids = {"user": [*frame.user], "history": [each for some in frame.history for each in some]}
    assert len(results) == 2 * 3 * 5
    for result in results:
        expected = simulate(ids[result["column"]], result["capacity"], result["policy"], batch)
        assert {name: result[name] for name in expected} == expected, result
    refusing = {result["policy"] for result in results if result["refusals"]}
    assert refusing == ({"lfu", "no_eviction"} if batch == 1 else {"lru", "lfu", "no_eviction"})


@pytest.mark.parametrize("policy", ["lru", "lfu", "no_eviction"])
def test_a_table_that_samples_its_victims_agrees_with_its_outcomes(replay, log, policy):
    ids = np.random.default_rng(0).zipf(1.05, 40_000) % 20_000
    table, misses = emberkv.HashTable(5000, 1, policy=policy), 0
    for call in np.split(ids, 400):
        _, outcomes = table.find_or_insert(call, np.zeros((100, 1), np.float32))
        misses += len({*call[outcomes == emberkv.Outcome.INSERTED]})
        misses += (outcomes == emberkv.Outcome.REFUSED).sum()
    [result] = replay(log(lines("id", *ids)), "--policy", policy, capacity=5000, batch=100)
    assert result["hit_rate"] == pytest.approx(1 - misses / len(ids), abs=1e-12)


def test_repeats_of_a_refused_id_are_misses(replay, log):
    path = log(lines("id", 1, 1, *[2] * 8))
    [result] = replay(path, "--policy", "no_eviction", capacity=1, batch=10)
    assert (result["hit_rate"], result["refusals"]) == (pytest.approx(0.1), 1)


def test_a_batch_may_be_longer_than_many_pieces_of_the_log(replay, log):
    [result] = replay(log(lines("id", *np.arange(100_000) % 3)), capacity=1, batch=60_000)
    assert (result["lookups"], result["refusals"]) == (100_000, 4)


@pytest.mark.parametrize("dim", [1, 5, 6, 16, 17, 100])
def test_memory_is_that_of_a_real_table(replay, log, dim):
    for result in replay(log(lines("id", 1)), "--dim", dim, capacity="1,77,10000"):
        real = emberkv.HashTable(result["capacity"], dim)
        assert result["memory_bytes"] == real.statistics().host_bytes


@pytest.mark.parametrize("dim", [3, 17])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_memory_with_an_optimizer_is_that_of_a_real_module(replay, log, dim, optimizer):
    path = log(lines("id", 1))
    for result in replay(path, "--dim", dim, "--optimizer", optimizer, capacity="640,10001"):
        real = emberkv.torch.Embedding(
            result["capacity"], dim, optimizer=OPTIMIZERS[optimizer](), device="cpu"
        )
        # An array of one float a key is padded to the table's alignment.
        padding = 256 if optimizer == "rowwiseadagrad" and result["capacity"] % 64 else 0
        assert 0 <= real.table.statistics().host_bytes - result["memory_bytes"] <= padding


def test_several_columns_are_named_in_the_table_and_the_plot(command, log, tmp_path):
    path, plot = log(lines("user,item", "1,1", "1,2")), tmp_path / "plot.svg"
    columns = ("--column", "user", "--column", "item")
    out, _ = command("replay", path, *columns, "--capacity", 5, "--plot", plot)
    assert [line.split()[:4] for line in out.splitlines()[1:]] == [
        ["user", "lru", "5", "0.5000"],
        ["item", "lru", "5", "0.0000"],
    ]
    assert all(f"<!-- {name} -->" in plot.read_text() for name in ("user", "item"))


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


@pytest.mark.parametrize(
    "option",
    [
        ("--capacity", "1,x"),
        ("--batch", 0),
        ("--policy", "custom"),
        ("--plot", "a.txt"),
        ("--encoding", "x"),
        ("--split", "other", ","),
        ("--split", "id", ""),
        ("--whole", "other"),
    ],
)
def test_a_bad_option_is_a_usage_error(command, log, option):
    arguments = ("replay", log("id\n1\n"), "--column", "id", "--capacity", 5, *option)
    assert option[0] in command(*arguments, status=2)[1]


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


def test_it_predicts_the_disk_reads_of_a_table_over_a_store(replay, log, command):
    path = log(lines("id", *IDS))
    [result] = replay(path, "--store", batch=20)
    table = emberkv.HashTable(50, 4, store=emberkv.DiskStore(path.parent / "store"))
    for keys in np.split(IDS, 150):
        table.find_or_insert(keys, np.zeros((20, 4), np.float32))
    counts = table.statistics()
    assert result["disk_reads_per_batch"] == pytest.approx(counts.store.hits / 150, rel=0.02)
    assert result["disk_writes_per_batch"] == pytest.approx(counts.store.writes / 150, rel=0.02)
    assert (result["size"], result["refusals"]) == (len({*IDS}), 0)
    assert result["hit_rate"] == pytest.approx(replay(path, batch=20)[0]["hit_rate"], abs=0.01)
    shown, _ = command("replay", path, "--column", "id", "--capacity", "50,90", "--store")
    assert "disk reads a batch" in shown
