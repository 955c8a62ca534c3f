"""A GradScaler unscales the rows' gradient once, and an overflow anywhere skips the whole step."""

import math
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.amp import GradScaler
from twinning import adagrad, assert_twins, batches, is_ours, make_ours, one_batch

import emberkv

KINDS = {
    "sgd": partial(optim.SGD, lr=0.3),
    "adagrad": partial(optim.Adagrad, lr=0.1, initial_accumulator_value=0.01),
    "adamw": partial(optim.AdamW, lr=0.02, eps=0.01),
}
WAYS = {"single": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}


def loss_of(model, ids, overflow):
    """`overflow` says whose gradient is not finite, if any is."""
    loss = model(ids)
    if overflow == "rows":
        return loss + math.inf * model.table(ids[:1, :1]).sum()
    return loss + math.inf * model.head.bias.sum() if overflow == "head" else loss


def train_scaled(model, optimizers, overflow=None, clips=False, unscaled=None):
    """Returns the scales, and the finite norms."""
    scaler, seen = GradScaler(model.head.weight.device.type, growth_interval=2), []
    for step, ids in enumerate(batches(model, 7, every_row=True)):
        model.zero_grad(set_to_none=step % 2 == 0)
        scaler.scale(loss_of(model, ids, overflow if step in (1, 4) else None)).backward()
        if clips:
            for optimizer in unscaled or optimizers:
                scaler.unscale_(optimizer)
            seen.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1).nan_to_num(-1, -1))
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        seen.append(scaler.get_scale())
    return seen


@pytest.mark.parametrize("clips", [False, True], ids=["", "clips"])
@pytest.mark.parametrize("overflow", [None, "rows", "head"])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", KINDS)
def test_the_stock_loop(device, kind, way, overflow, clips):
    if (kind, way) == ("adagrad", "fused") and device != "cpu":
        pytest.skip("not every PyTorch fuses Adagrad on a GPU")

    def loop(model):
        return train_scaled(model, [KINDS[kind](model.parameters(), **WAYS[way])], overflow, clips)

    assert_twins(loop, device)


@pytest.mark.parametrize("unscales", ["neither", "both", "users", "own"])
@pytest.mark.parametrize("overflow", [None, "rows"])
@pytest.mark.parametrize("own_first", [False, True], ids=["own-last", "own-first"])
@pytest.mark.parametrize("way", ["foreach", "fused"])
def test_both_optimizers_unscale_and_apply_once(device, way, own_first, overflow, unscales):
    def loop(model):
        held = model.table if unscales == "own" else model  # Or the head would be clipped scaled.
        model.head.requires_grad_(held is model)
        users = KINDS["adamw"](held.parameters(), **WAYS[way])
        own = model.table.optimizer if is_ours(model) else users
        both = [*dict.fromkeys([own, users] if own_first else [users, own])]
        unscaled = {"users": [users], "own": [own]}.get(unscales)
        return train_scaled(model, both, overflow, unscales != "neither", unscaled)

    assert_twins(loop, device)


@pytest.mark.parametrize("clips", [False, True], ids=["", "clips"])
@pytest.mark.parametrize("overflow", [None, "rows", "head"])
def test_an_optimizer_for_the_head_and_the_modules_own(device, overflow, clips):
    def loop(model):
        table = model.table
        own = table.optimizer if is_ours(model) else optim.SGD(table.parameters(), lr=0.3)
        return train_scaled(model, [optim.SGD(model.head.parameters(), 0.1), own], overflow, clips)

    assert_twins(loop, device, optimizer=emberkv.SGD(lr=0.3))


@pytest.mark.parametrize("fused", [False, True])
def test_a_skipped_step_inserts_nothing(device, fused):
    model, scaler = make_ours(device), GradScaler(device)
    optimizer = optim.Adam(model.parameters(), fused=fused)
    scaler.scale(loss_of(model, one_batch(model), "head")).backward()
    scaler.step(optimizer)
    assert len(model.table.table) == 0


@pytest.mark.parametrize("fused", [False, True])
def test_a_scale_that_has_grown_for_long_is_no_overflow(device, fused):
    def loop(model):
        scaler = GradScaler(device, init_scale=2.0**60)
        optimizer = optim.SGD(model.parameters(), lr=0.3, fused=fused)
        scaler.scale(model(one_batch(model))).backward()
        scaler.step(optimizer)
        scaler.update()
        return scaler.get_scale()

    assert_twins(loop, device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_with_accumulation_and_real_overflows(device, dtype):
    def loop(model):
        optimizer, scaler = adagrad(model), GradScaler(device, init_scale=2.0**22)
        for step, ids in enumerate(batches(model, 30), 1):
            with torch.autocast(device, dtype):
                loss = model(ids) / 2
            scaler.scale(loss).backward()
            if step % 2 == 0:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
        assert (scaler.get_scale() < 2**22) == (dtype == torch.float16)
        return scaler.get_scale()

    assert_twins(loop, device, tolerance=3e-3)


def test_a_scaler_is_refused_where_backward_updates(device):
    model, scaler = make_ours(device, accumulate=False), GradScaler(device)
    scaler.scale(model(one_batch(model))).backward()
    with pytest.raises(RuntimeError, match="a GradScaler needs accumulate=True"):
        scaler.step(model.table.optimizer)
