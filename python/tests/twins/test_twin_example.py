"""The example's stock loop, on made-up ratings."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

EXAMPLE = Path(__file__).resolve().parents[3] / "examples/pytorch/movielens.py"


@pytest.fixture
def run_on(device, tmp_path, monkeypatch, capsys):
    def run(columns):
        pd.DataFrame(columns).to_csv(tmp_path / "ratings.csv", sep=";", index=False)
        monkeypatch.setattr("sys.argv", ["", str(tmp_path / "ratings.csv"), "--device", device])
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        return [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]

    return run


def test_both_models_reach_one_auc(run_on):
    users, movies = torch.randint(50, (2, 10_000))
    ratings = 2 + users % 3 + movies % 2 + torch.randn(10_000)
    theirs, ours = run_on({"rating": ratings, "movieId": movies << 40, "userId": users})
    assert ours == pytest.approx(theirs, abs=0.002)
    assert ours > 0.75


def test_a_replica_in_another_process_reaches_the_trainers_auc(device, tmp_path):
    users, movies = torch.randint(50, (2, 5_000))
    ratings = 2 + users % 3 + movies % 2 + torch.randn(5_000)
    path = tmp_path / "ratings.csv"
    pd.DataFrame({"userId": users, "movieId": movies, "rating": ratings}).to_csv(path)
    script = EXAMPLE.with_name("movielens_serving.py")
    printed = subprocess.check_output([sys.executable, script, path, "--device", device], text=True)
    trainer, replica = map(float, re.findall(r"AUC ([\d.]+)", printed))
    assert replica == pytest.approx(trainer, abs=0.002)
    assert trainer > 0.75


def test_a_file_without_ratings_is_refused(run_on):
    with pytest.raises(SystemExit, match="must name the columns"):
        run_on({"userId": [1, 2], "movieId": [3, 4]})


def test_rows_with_a_cell_more_than_the_header_are_not_shifted(tmp_path):
    (path := tmp_path / "ratings.csv").write_text("userId,movieId,rating\n" + "1,2,3,\n" * 1000)
    with pytest.raises(ValueError, match="Expected 3 fields"):
        runpy.run_path(str(EXAMPLE))["read_ratings"](path)
