"""Dry runs of the benchmarks, on the CPU and at a tiny size."""

import json
import subprocess
import sys
from pathlib import Path

BENCHMARKS = Path(__file__).resolve().parents[1] / "benchmarks"


def run(script, *arguments):
    command = [sys.executable, BENCHMARKS / script, "--device", "cpu", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_training_benchmark_runs_every_case(tmp_path):
    path = tmp_path / "results.json"
    printed = run("training_step.py", "--only=.", "--shrink=4096", "--rounds=1", "--json", path)
    cases = json.loads(path.read_text())["cases"]
    assert len(cases) == 8
    assert all(case["times"]["step, eager"]["EmberKV"]["us"] > 0 for case in cases.values())
    assert cases["B_sgd"]["times"]["step, eager"]["nn.EmbeddingBag"]["us"] > 0
    for row in (
        "Evaluation, `C_2048`",
        "scaled and clipped",
        "ids new",
        "2-D bags",
        "over a store",
    ):
        assert row in printed


def test_the_serving_benchmark_runs():
    printed = run("serving.py", "--shrink=4096", "--rounds=1")
    for row in ("B_sgd", "C_2048", "nn.EmbeddingBag", "longest"):
        assert row in printed


def test_the_training_benchmark_reports_no_time_for_a_wrong_step(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    import measurement
    import on_emberkv

    monkeypatch.setattr(on_emberkv, "LR", 2 * on_emberkv.LR)
    settings = measurement.Settings("cpu", ("emberkv", "torch"), 4096, 1, 1, profile=False)
    result = measurement.measure("B_sgd", settings)
    assert "wrong in the output after the first step" in result["errors"]["EmberKV"]
    assert [*result["times"]["step, eager"]] == ["nn.EmbeddingBag"]
