"""The manual's snippets, and the example."""

import re
import runpy
from pathlib import Path

import pandas as pd
import pytest
import torch

ROOT = Path(__file__).resolve().parents[2]


@pytest.mark.parametrize("page", ["README.md", "docs/pytorch.md"])
def test_the_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    snippets = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    assert snippets
    exec("".join(snippets), {})


def test_the_example_matches_nn_embedding(device, tmp_path, monkeypatch, capsys):
    users, movies = torch.randint(30, (2, 3000))
    ratings = {"rating": 1 + users % 3 + movies % 2, "movieId": movies << 40, "userId": users}
    pd.DataFrame(ratings).to_csv(tmp_path / "ratings.csv", sep=";", index=False)
    monkeypatch.setattr("sys.argv", ["", str(tmp_path / "ratings.csv"), "--device", device])
    runpy.run_path(str(ROOT / "examples/pytorch/movielens.py"), run_name="__main__")
    theirs, ours = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert ours == pytest.approx(theirs, abs=1e-3)
    assert ours < 0.3  # Always guessing the mean would give 0.96.
