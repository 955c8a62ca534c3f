"""One small model in two forms: on our module, and on its torch.nn twin with the same rows."""

import copy
import subprocess
import sys
import textwrap

import torch
from torch import nn

import emberkv
from emberkv.torch import Embedding, EmbeddingBag

IDS, DIM = 24, 5
SPREAD = emberkv.Normal(std=0.5)


class Model(nn.Module):
    def __init__(self, table, head):
        super().__init__()
        self.table = table
        self.head = head

    def score(self, ids):
        rows = self.table(ids)
        return self.head((rows.sum(1) if rows.ndim == 3 else rows).tanh()).squeeze(1)

    def forward(self, ids):
        """Returns the loss."""
        return (self.score(ids).float() - ids.sum(1).cos()).square().mean()


def is_ours(model):
    return isinstance(model.table, Embedding | EmbeddingBag)


def device_of(model):
    return model.head.weight.device


def rows_of(model):
    """Of every id, whether it has been inserted or not."""
    with torch.no_grad():
        ids = torch.arange(IDS, device=device_of(model))
        return model.table(ids[:, None]).reshape(IDS, DIM)


def make_ours(device, mode=None, capacity=IDS, **options):
    kind, pooling = (Embedding, {}) if mode is None else (EmbeddingBag, {"mode": mode})
    table = kind(capacity, DIM, initializer=SPREAD, device=device, **pooling, **options)
    return Model(table, nn.Linear(DIM, 1).to(device))


def make_twins(device, mode=None, sparse=False, **options):
    ours = make_ours(device, mode, **options)
    kind, pooling = (nn.Embedding, {}) if mode is None else (nn.EmbeddingBag, {"mode": mode})
    table = kind.from_pretrained(
        rows_of(ours), False, sparse=sparse, padding_idx=options.get("padding_idx"), **pooling
    )
    return ours, Model(table, copy.deepcopy(ours.head))


def batches(model, count=5, every_row=False, size=8):
    """The same for both twins. Adam and decay need `every_row`, as they move unnamed dense rows."""
    generator = torch.Generator().manual_seed(count)
    for _ in range(count):
        ids = (torch.rand(size, 3, generator=generator) ** 2 * IDS).long()
        if every_row:
            ids = torch.cat([ids, torch.randperm(IDS, generator=generator).view(-1, 3)])
        yield ids.to(device_of(model))


def one_batch(model):
    return next(batches(model, 1))


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), **{"lr": 0.3} | options)


def adagrad(model, **options):
    """Shows both how the gradients were summed and, with this first value, how they were scaled."""
    defaults = {"lr": 0.1, "initial_accumulator_value": 0.01}
    return torch.optim.Adagrad(model.parameters(), **defaults | options)


def train(model, optimizer, before_step=lambda model: None, **options):
    """Returns what `before_step` did."""
    seen = []
    for ids in batches(model, **options):
        optimizer.zero_grad()
        model(ids).backward()
        seen.append(before_step(model))
        optimizer.step()
    return seen


def assert_alike(ours, theirs, tolerance=2e-5):
    torch.testing.assert_close(rows_of(ours), rows_of(theirs), rtol=tolerance, atol=tolerance)
    heads = ours.head.state_dict(), theirs.head.state_dict()
    torch.testing.assert_close(*heads, rtol=tolerance, atol=tolerance)


def assert_rows_are(model, rows):
    torch.testing.assert_close(rows_of(model).cpu(), rows.cpu(), rtol=0, atol=0)


def assert_twins(loop, device, moves=True, tolerance=2e-5, **options):
    """Runs the loop on both. Rows, dense weights and what it returns must agree. Returns ours."""
    ours, theirs = make_twins(device, **options)
    first = rows_of(ours).cpu()
    torch.testing.assert_close(loop(ours), loop(theirs), rtol=tolerance, atol=tolerance)
    assert_alike(ours, theirs, tolerance)
    if moves:
        assert (rows_of(ours).cpu() - first).abs().max() > max(5 * tolerance, 1e-3)
    else:
        assert_rows_are(ours, first)
    return ours


def run_program(text, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(text), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)
