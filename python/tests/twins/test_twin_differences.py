"""The four ways in which a table is stated to differ from nn.Embedding."""

import math

import pytest
import torch
from torch import optim
from twinning import (
    IDS,
    adagrad,
    assert_alike,
    assert_rows_are,
    batches,
    make_ours,
    make_twins,
    rows_of,
    sgd,
    train,
)


@pytest.mark.parametrize("kind", [optim.SGD, optim.Adagrad, optim.Adam, optim.AdamW])
def test_rows_that_a_step_does_not_name_stay_as_they_are(device, kind):
    ours, theirs = make_twins(device)
    for model in (ours, theirs):
        train(model, optimizer := kind(model.parameters(), 0.05, weight_decay=0.1), every_row=True)
        before = rows_of(model)
        optimizer.zero_grad()
        model(torch.arange(6, device=device).view(2, 3)).backward()
        optimizer.step()
        assert torch.equal(rows_of(model)[6:], before[6:]) == (model is ours)
    torch.testing.assert_close(rows_of(ours)[:6], rows_of(theirs)[:6])


def test_a_step_uses_up_the_gradient(device):
    ours, theirs = make_twins(device)
    train(theirs, adagrad(theirs.table))
    optimizer = adagrad(ours.table)
    for ids in batches(ours):
        ours(ids).backward()
        optimizer.step()
        optimizer.step()
        assert ours.table.anchor.grad.norm() == 0
    assert_alike(ours, theirs)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_row_whose_gradient_is_not_finite_is_skipped_and_counted(device, bad):
    ours, theirs = make_twins(device)
    ids, slopes = torch.arange(IDS, device=device), torch.ones_like(rows_of(ours))
    slopes[3, 1] = bad
    for model, named in ((ours, ids), (theirs, ids[ids != 3])):
        optimizer = adagrad(model)
        (model.table(named) * slopes[named]).sum().backward()
        optimizer.step()
        train(model, optimizer, every_row=True)
    assert_alike(ours, theirs)
    assert ours.table.table.statistics().skipped_updates == 1


@pytest.mark.parametrize("kind", [optim.Adagrad, optim.Adam])
def test_a_new_optimizer_of_the_same_kind_goes_on_from_the_state(device, kind):
    ours, theirs = make_twins(device)
    kept = kind(theirs.table.parameters(), lr=0.05)
    for _ in range(2):
        train(ours, kind(ours.table.parameters(), lr=0.05), every_row=True)
        train(theirs, kept, every_row=True)
    assert_alike(ours, theirs)


@pytest.mark.parametrize("kind", [optim.Adam, optim.SGD])
def test_another_kind_raises(device, kind):
    model = make_ours(device)
    train(model, adagrad(model))
    rows = rows_of(model)
    with pytest.raises(RuntimeError, match=r"reset_optimizer_state\(\)"):
        train(model, kind(model.parameters()))
    assert_rows_are(model, rows)


@pytest.mark.parametrize("kind", [optim.Adagrad, optim.Adam, optim.SGD])
def test_after_a_reset_any_kind_starts_afresh(device, kind):
    ours, theirs = make_twins(device)
    for model in (ours, theirs):
        train(model, optim.Adam(model.parameters(), lr=0.05), every_row=True)
        if model is ours:
            ours.table.reset_optimizer_state()
        train(model, kind(model.parameters(), lr=0.05), every_row=True)
    assert_alike(ours, theirs)


def test_sgd_leaves_no_state_to_reset(device):
    ours, theirs = make_twins(device)
    for model in (ours, theirs):
        train(model, sgd(model))
        train(model, optim.Adam(model.parameters(), lr=0.05), every_row=True)
    assert_alike(ours, theirs)
