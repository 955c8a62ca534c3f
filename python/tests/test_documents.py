"""The manual's snippets, and the small examples."""

import re
import runpy
from pathlib import Path

import numpy
import pytest
import torch
from archives import state_of
from support import step_on

import emberkv

ROOT = Path(__file__).resolve().parents[2]


def code_of(page):
    snippets = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    assert snippets
    return "".join(snippets)


@pytest.mark.parametrize(
    "page", ["README.md", "docs/pytorch.md", "docs/serving.md", "docs/store.md"]
)
def test_the_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code_of(page), {})


def test_numpy_and_json_alone_open_a_checkpoint(device, tmp_path):
    module = emberkv.torch.Embedding(10, 3, optimizer=emberkv.Adam(), device=device)
    step_on(module, module(torch.tensor([7, -3, 2**62], device=device)).square().sum())
    module.save(tmp_path)

    read = {"path": tmp_path}
    exec(code_of("docs/checkpoint-format.md"), read)
    assert isinstance(read["rows"], numpy.memmap)
    assert len(read["rows"]) == 3
    for column in ("scores", "state"):
        read[column] = numpy.load(read["data"] / read["chunk"][column]["file"])
    for column, saved in zip(("keys", "rows", "scores"), module.table.export(), strict=True):
        assert read[column].tolist() == saved.tolist()
    state = state_of(module)["tables.table.optimizer_state"]
    assert read["state"][read["keys"].argsort()].tolist() == state.tolist()


def test_the_example_of_prefetching_finds_more_rows_in_hbm(device, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["", "--device", device])
    runpy.run_path(str(ROOT / "examples/pytorch/prefetch.py"), run_name="__main__")
    without, ahead = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert 0.1 < without < 0.9 < ahead


def test_the_example_of_tensorboard_shows_which_table_is_too_small(tmp_path, monkeypatch):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    monkeypatch.setattr("sys.argv", ["", str(tmp_path)])
    runpy.run_path(str(ROOT / "examples/pytorch/tensorboard_statistics.py"), run_name="__main__")
    log = events.EventAccumulator(str(tmp_path)).Reload()
    small, large = (log.Scalars(f"victim_age/{name}")[-1] for name in ("too_small", "large_enough"))
    assert small.value < 40 < large.value
