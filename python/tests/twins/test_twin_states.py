"""What programs do to a model's weights as a whole either reaches the rows or raises."""

import pytest
import torch
from torch.func import functional_call
from twinning import (
    adagrad,
    assert_alike,
    assert_rows_are,
    make_ours,
    make_twins,
    one_batch,
    rows_of,
    sgd,
    train,
)


def trained(device):
    """Returns a model, and a moving average of its parameters."""
    model = make_ours(device)
    train(model, sgd(model), every_row=True)
    average = {name: each.detach().clone() for name, each in model.named_parameters()}
    train(model, sgd(model))
    for name, each in model.named_parameters():
        average[name].lerp_(each.detach(), 0.1)
    return model, average


def test_loading_an_average_of_parameters_raises(device):
    model, average = trained(device)
    with pytest.raises(RuntimeError, match=r"averaged.*table\.export"):
        model.load_state_dict(model.state_dict() | average)


@torch.no_grad()
def test_a_call_with_other_parameters_raises_and_one_with_its_own_passes(device):
    with torch.enable_grad():
        model, average = trained(device)
    ids, own = one_batch(model), {name: each.detach() for name, each in model.named_parameters()}
    assert functional_call(model, own, ids) == model(ids)
    with pytest.raises(RuntimeError, match="functional_call"):
        functional_call(model, average, ids)


def test_a_state_that_was_filtered_of_its_rows_raises(device):
    state, model = trained(device)[0].state_dict(), make_ours(device)
    own = model.state_dict()
    alike = {name: each for name, each in state.items() if each.shape == own[name].shape}
    with pytest.raises(RuntimeError, match="keep it when you filter"):
        model.load_state_dict(alike, strict=False)
    del alike["table.anchor"]
    assert "table.anchor" in model.load_state_dict(alike, strict=False).missing_keys


def test_the_twins_state_may_be_laid_over_ours(device):
    ours, theirs = make_twins(device)
    train(theirs, sgd(theirs))
    ours.load_state_dict(ours.state_dict() | theirs.state_dict(), strict=False)
    assert_alike(ours, theirs)


def test_reset_parameters_starts_training_anew(device):
    ours, theirs = make_twins(device)
    first = rows_of(ours)
    train(ours, torch.optim.Adam(ours.table.parameters()))
    ours.table.reset_parameters()
    assert_rows_are(ours, first)
    for model in (ours, theirs):
        train(model, adagrad(model))
    assert_alike(ours, theirs)
