"""Runs the programs in ranks/ under torchrun. Starting is slow, so each launch has many checks."""

import functools
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
import pytest
import torch
from conftest import needs_gpu
from hosts import run_as_hosts

from emberkv.torch import EmbeddingCollection, TableConfig

RANKS = Path(__file__).parent / "ranks"
ROOT = Path(__file__).resolve().parents[2]


def checks_in(program):
    return re.findall(
        r"^@(?:on_each_group|in_both_modes|on_all_ranks)\ndef (\w+)", program.read_text(), re.M
    )


def torchrun(ranks, device, *arguments):
    """Returns all that the ranks have printed."""
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    env["OMP_NUM_THREADS"] = "1"
    env["PYTHONPATH"] = os.pathsep.join([str(RANKS.parent), *sys.path])
    if device == "cpu":
        env["CUDA_VISIBLE_DEVICES"] = ""
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    ended = subprocess.run(
        [*launcher, *loopback, *arguments],
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    return f"{ended.stdout}\nexit status {ended.returncode}\n"


@functools.cache
def launch(program, backend, ranks, device):
    with tempfile.TemporaryDirectory() as folder:
        return torchrun(ranks, device, RANKS / program, backend, device, folder)


def assert_passed(check, printed, ranks):
    """The first failure ends a launch, and is shown once."""
    if printed.count(f"passed {check}\n") == ranks:
        return
    if f"began {check}\n" in printed or "began " not in printed:
        pytest.fail(printed, pytrace=False)
    pytest.fail("an earlier check has ended the launch", pytrace=False)


def assert_ended_well(printed):
    assert printed.endswith("exit status 0\n"), printed[-4000:]
    assert "never been stepped" not in printed


LAUNCHES = [
    ("gloo", 4, "cpu"),
    pytest.param("nccl", 1, "cuda:0", marks=needs_gpu),
    pytest.param("nccl", 2, "cuda:0", marks=needs_gpu),
    pytest.param("nccl", 4, "cuda:0", marks=needs_gpu),
    pytest.param("gloo", 2, "cuda:0", marks=needs_gpu),
]
PROGRAMS = re.findall(r"^import (\w+)  # noqa", (RANKS / "main.py").read_text(), re.M)
CHECKS = [check for program in PROGRAMS for check in checks_in(RANKS / f"{program}.py")]
needs_torchrec = pytest.mark.skipif(
    not importlib.util.find_spec("torchrec"), reason="needs torchrec"
)


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize(("backend", "ranks", "device"), LAUNCHES)
def test_ranks(backend, ranks, device, check):
    assert_passed(check, launch("main.py", backend, ranks, device), ranks)


@pytest.mark.parametrize(("backend", "ranks", "device"), LAUNCHES)
def test_the_launch_ends_well(backend, ranks, device):
    assert_ended_well(launch("main.py", backend, ranks, device))


@pytest.mark.parametrize("mishap", ["death_in_a_step", "death_in_a_save", "silence"])
def test_a_rank_fails_when_another_is_gone(mishap):
    assert_passed(mishap, launch("main.py", *LAUNCHES[0]), 1)


@pytest.mark.parametrize(("backend", "ranks", "device"), [("gloo", 2, "cpu"), *LAUNCHES[2:4]])
def test_when_a_rank_dies_the_others_fail_and_the_checkpoint_loads(
    backend, ranks, device, tmp_path
):
    path = tmp_path / "saved"
    *others, _ = run_as_hosts(ranks, RANKS / "death.py", backend, device, path, seconds=200)
    for status, printed in others:
        assert status != 0
        assert re.search("has died or stalled|remote process exited|operation timeout", printed)
    keys, rows, _ = EmbeddingCollection.load(path).tables["item"].export()
    assert len(keys) == 1000
    assert (rows == -3).all()


def end(ending, folder):
    return run_as_hosts(2, RANKS / "endings.py", ending, folder, seconds=120)


@pytest.mark.parametrize("ending", ["writes", "writes_later"])
def test_rank_0_writes_the_keys_of_a_rank_that_has_ended(ending, tmp_path):
    assert [status for status, _ in end(ending, tmp_path)] == [0, 0]
    local = EmbeddingCollection({"item": TableConfig(2000, 4)})
    local.load_state_dict(torch.load(tmp_path / "state.pt"))
    assert len(local.tables["item"]) == 1000


def test_ranks_end_quietly_with_a_state_that_was_never_written(tmp_path):
    for status, printed in end("keeps", tmp_path):
        assert status == 0
        assert "TCPStore" not in printed


@pytest.mark.parametrize("ending", ["raises", "exits"])
def test_a_rank_that_fails_does_not_stay(ending, tmp_path):
    assert [status for status, _ in end(ending, tmp_path)] == [1, 1]


WITH_TORCHREC = [("gloo", 2, "cpu"), LAUNCHES[2]]


@needs_torchrec
@pytest.mark.parametrize("check", checks_in(RANKS / "with_torchrec.py"))
@pytest.mark.parametrize(("backend", "ranks", "device"), WITH_TORCHREC)
def test_torchrec(backend, ranks, device, check):
    assert_passed(check, launch("with_torchrec.py", backend, ranks, device), ranks)


@needs_torchrec
@pytest.mark.parametrize(("backend", "ranks", "device"), WITH_TORCHREC)
def test_the_launch_with_torchrec_ends_well(backend, ranks, device):
    assert_ended_well(launch("with_torchrec.py", backend, ranks, device))


@needs_torchrec
def test_the_manuals_snippets_run():
    printed = launch("manual.py", "gloo", 2, "cpu")
    assert_passed("the_snippets", printed, 2)
    assert_ended_well(printed)


def test_the_benchmark_runs():
    sizes = ["--resident=2000", "--batch=320", "--steps=1"]
    printed = torchrun(2, "cpu", ROOT / "python/benchmarks/sharded_step.py", "--device=cpu", *sizes)
    assert_ended_well(printed)
    assert printed.count("ids ahead") == 2


def test_the_example_reaches_one_auc_on_any_ranks_and_in_16_bits(tmp_path):
    users, movies = torch.randint(50, (2, 10_000))
    ratings = 2 + users % 3 + movies % 2 + torch.randn(10_000)
    path = tmp_path / "ratings.csv"
    pd.DataFrame({"userId": users, "movieId": movies, "rating": ratings}).to_csv(path, index=False)
    example = ROOT / "examples/pytorch/movielens_sharded.py", path, "--wire-dtype", "float32"
    printed = torchrun(1, "cpu", *example) + torchrun(2, "cpu", *example, "bfloat16")
    alone, *sharded = map(float, re.findall(r"test AUC (\S+)", printed))
    assert sharded == pytest.approx([alone] * 2, abs=0.002)
    assert alone > 0.75
