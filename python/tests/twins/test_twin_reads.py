"""The parameter reads as the rows that the table holds."""

import copy

import numpy as np
import pytest
import torch
from torch.distributed.optim import _apply_optimizer_in_backward
from twinning import IDS, assert_twins, make_ours, rows_of, sgd, train


def fill(model):
    """After this a table holds all the rows that its twin has."""
    train(model, sgd(model), count=1, every_row=True)


@pytest.mark.parametrize(
    "reading",
    [
        "p.norm()",
        "p.data.norm(1)",
        "torch.norm(p.detach())",
        "torch.linalg.vector_norm(p, float('inf'))",
        "torch._foreach_norm([p])",
        "torch.nn.utils.get_total_norm([p])",
        "p.pow(2).mean()",
        "(p**2).sum()",
        "p.norm() / p.numel() ** 0.5",
        "p.data.abs().nelement()",
        "p.std()",
        "p.mean(0)",
        "p.norm(dim=1).max()",
        "p.view(-1).abs().median()",
        "p.data.cpu().double().max()",
        "p.isfinite().all()",
        "torch.nn.utils.parameters_to_vector([p]).sum()",
        "float(abs(p.detach().cpu().numpy()).sum())",
        "float(np.asarray(p.data.cpu()).max())",
        "sorted(p.tolist())",
        "copy.deepcopy(p.data).norm()",
        "p.data.clone().mul_(2).sum()",
    ],
)
@pytest.mark.parametrize("compiled", [False, True])
def test_a_statistic_is_that_of_the_rows(device, reading, compiled):
    def loop(model):
        read = eval(f"lambda p: {reading}", {"torch": torch, "np": np, "copy": copy})
        read = torch.compile(read, backend="eager") if compiled and "norm(" in reading else read
        fill(model)
        return train(model, sgd(model), lambda _: read(*model.table.parameters()), count=2)

    torch.compiler.reset()
    assert_twins(loop, device)


def test_listing_it_twice_does_not_clip_it_twice(device):
    def loop(model):
        own = [*model.table.parameters()] if hasattr(model.table, "anchor") else []
        listed = [*model.parameters(), *own]
        return train(model, sgd(model), lambda _: torch.nn.utils.clip_grad_norm_(listed, 0.01))

    assert_twins(loop, device)


def test_its_attributes_do_not_break_a_graph(device):
    model = make_ours(device)

    @torch.compile(backend="eager", fullgraph=True)
    def ones():
        first = next(model.parameters())
        return torch.ones(first.ndim, dtype=first.dtype, device=first.device) * first.requires_grad

    assert ones().tolist() == [1, 1]


def test_clipping_by_the_size_of_the_weights(device):
    def clip(model):
        for p in model.parameters():
            p.grad.mul_((0.01 * p.detach().norm() / p.grad.norm()).clamp(max=1))

    def loop(model):
        fill(model)
        train(model, sgd(model), clip)

    assert_twins(loop, device)


def test_the_gradient_counts_the_elements_of_all_rows(device):
    def normalize(model):
        for p in model.parameters():
            p.grad.mul_(0.1 * p.grad.numel() ** 0.5 / p.grad.norm())

    assert_twins(lambda model: train(model, sgd(model), normalize), device)


def test_a_view_leads_to_its_place_in_the_graph(device):
    """That is how an optimizer is made to step in the backward pass."""

    def loop(model):
        _apply_optimizer_in_backward(torch.optim.SGD, model.parameters(), {"lr": 0.1})
        for first in range(3):
            model(torch.arange(first, first + 6, device=device).view(2, 3)).backward()

    assert_twins(loop, device)


def test_a_copy_shows_how_far_the_rows_have_moved(device):
    def loop(model):
        fill(model)
        [parameter] = model.table.parameters()
        before = parameter.detach().clone()
        same = torch.equal(before, parameter)
        train(model, sgd(model))
        return same, torch.equal(before, parameter), (parameter - before).norm()

    assert_twins(loop, device)


def test_it_has_only_the_rows_that_were_inserted(device):
    model = make_ours(device)
    before = model.table.anchor.detach().clone()
    assert before.norm() == 0
    ids = torch.arange(6, device=device)
    model(ids.view(2, 3)).backward()
    model.table.optimizer.step()
    torch.testing.assert_close(model.table.anchor.norm(), rows_of(model)[:6].norm())
    assert not torch.equal(before, model.table.anchor)


@pytest.mark.parametrize("reading", ["p[0]", "p[ids]", "p.T", "p * rows", "p - before", "rows @ p"])
def test_what_depends_on_the_order_of_the_rows_raises(device, reading):
    model = make_ours(device)
    names = {"p": model.table.anchor, "before": model.table.anchor.detach().clone()}
    fill(model)
    names |= {"ids": torch.arange(IDS, device=device), "rows": rows_of(model)}
    with pytest.raises(RuntimeError, match="leave the module's parameter out"):
        eval(reading, names)


def test_a_loss_may_mention_it_with_a_factor_of_zero(device):
    def loop(model):
        optimizer = sgd(model)
        for _ in range(3):
            optimizer.zero_grad()
            ids = torch.arange(6, device=device).view(2, 3)
            (model(ids) + 0 * sum(p.sum() for p in model.parameters())).backward()
            optimizer.step()

    assert_twins(loop, device)
