"""What is done to the parameter's .grad happens to the rows' gradient, or raises."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from twinning import (
    adagrad,
    assert_rows_are,
    assert_twins,
    batches,
    make_ours,
    make_twins,
    one_batch,
    rows_of,
    sgd,
    train,
)


@pytest.mark.parametrize("foreach", [None, False, True])
@pytest.mark.parametrize("order", [2, 1, 3, math.inf])
@pytest.mark.parametrize("limit", [0.05, 100])
def test_clipping_by_norm(device, limit, order, foreach):
    def clip(model):
        return clip_grad_norm_(model.parameters(), limit, order, foreach=foreach)

    assert_twins(lambda model: train(model, adagrad(model), clip), device)


@pytest.mark.parametrize("foreach", [None, False, True])
def test_clipping_by_value(device, foreach):
    def clip(model):
        clip_grad_value_(model.parameters(), 0.01, foreach)

    assert_twins(lambda model: train(model, adagrad(model), clip), device)


def test_clippings_in_a_row(device):
    def clip(model):
        first = clip_grad_norm_(model.parameters(), 0.5)
        clip_grad_value_(model.parameters(), 0.01)
        return (
            first,
            clip_grad_norm_(model.parameters(), 0.02),
            clip_grad_norm_(model.parameters(), 1),
        )

    assert_twins(lambda model: train(model, adagrad(model), clip), device)


@pytest.mark.parametrize("size", [0.001, 100])
@pytest.mark.parametrize("own", [False, True])
def test_clipping_through_param_groups(device, own, size):
    def loop(model):
        users = torch.optim.SGD(model.table.parameters(), lr=10)
        optimizer = getattr(model.table, "optimizer", users) if own else users
        (model.table(one_batch(model)).sum() * size).backward()
        held = [each for group in optimizer.param_groups for each in group["params"]]
        norm = clip_grad_norm_(held, 0.1)
        optimizer.step()
        return norm

    assert_twins(loop, device)


def on_each(change):
    """`change` is a statement about the parameter `p`."""

    def run(model):
        for parameter in model.parameters():
            with torch.no_grad():
                exec(change, {"p": parameter, "torch": torch})

    return run


@pytest.mark.parametrize(
    "change",
    [
        "p.grad /= 4",
        "p.grad *= -0.5",
        "p.grad.neg_()",
        "p.grad = -p.grad",
        "p.grad = p.grad / 4",
        "p.grad = 0.25 * p.grad",
        "p.grad = p.grad.clone()",
        "p.grad = p.grad.detach()",
        "p.grad.data /= 4",
        "p.grad.data.mul_(0.25)",
        "p.grad.data = p.grad.data / 4",
        "p.grad.copy_(p.grad / 4)",
        "p.grad.detach().div_(torch.tensor(4.0))",
        "p.grad.div_(torch.tensor(4, device=p.device))",
        "p.grad.div_(p.grad.norm() + 1e-3)",
        "p.grad.view(-1).mul_(0.25)",
        "p.grad.reshape(-1).clamp_(-0.01, 0.01)",
        "p.grad[:] *= 0.25",
        "p.grad.data.clamp_(-0.01, 0.02)",
        "p.grad.clip_(max=0.01)",
        "p.grad.clone().mul_(100)",
        "torch._foreach_div_([p.grad], 4)",
        "torch._foreach_mul_([p.grad], [0.25])",
    ],
)
def test_a_change_that_is_exact(device, change):
    assert_twins(lambda model: train(model, adagrad(model), on_each(change)), device)


@pytest.mark.parametrize(
    "change",
    [
        "p.grad += 0.1",
        "p.grad.add_(torch.randn_like(p), alpha=0.1)",
        "p.grad.add_(p, alpha=0.1)",
        "p.grad = p.grad + 0.1 * p",
        "p.grad.sign_()",
        "p.grad.nan_to_num_()",
        "p.grad.fill_(1)",
        "p.grad.clamp_(min=0.1)",
        "p.grad[0] = 0",
        "p.grad[0].zero_()",
        "p.grad[p.grad > 0] = 0",
        "p.grad.view(-1).sign_()",
        "p.grad.data = p.grad.data.sign()",
        "p.grad.copy_(torch.ones_like(p))",
        "torch.sign(p.grad, out=p.grad)",
        "p.grad = p.grad.clamp(-1, 1)",
        "p.grad = p.grad.sign()",
        "p.grad = torch.nan_to_num(p.grad)",
        "p -= 0.1 * p.grad",
        "p.data = p.data - 0.1 * p.grad",
        "p.data.add_(p.grad, alpha=-0.1)",
    ],
)
def test_a_change_that_cannot_be_exact_raises(device, change):
    model = make_ours(device)
    rows = rows_of(model)
    with pytest.raises(RuntimeError, match="leave the module's parameter out"):
        train(model, sgd(model), on_each(change))
    assert_rows_are(model, rows)


def test_a_plain_tensor_in_its_place_raises(device):
    model = make_ours(device)
    with pytest.raises(RuntimeError, match=r"replaced by a plain tensor.*change it in place"):
        train(model, sgd(model), on_each("p.grad = torch.ones_like(p)"))


def test_writing_through_numpy_raises(device):
    model = make_ours(device)
    with pytest.raises(ValueError, match="read-only"):
        train(model, sgd(model), on_each("p.grad.numpy(force=True)[:] = 0"))


@pytest.mark.parametrize(
    "reading",
    [
        "g.norm()",
        "g.data.norm(2)",
        "g.detach().norm(1)",
        "g.norm().item()",
        "g.float().cpu().norm()",
        "g.double().norm()",
        "torch.linalg.norm(g)",
        "torch.norm(g, math.inf)",
        "g.pow(2).sum()",
        "(g * g).sum()",
        "(g / 2).abs().max()",
        "g.sum()",
        "g.abs().mean()",
        "g.abs().min()",
        "(g + 1).sum()",
        "g.std()",
        "g.view(-1).median()",
        "g.exp().norm()",
        "(g == 0).float().mean()",
        "g.sum(0)",
        "g.norm(dim=1).sort().values",
        "torch.histc(g, 5)",
        "g.isfinite().all()",
        "g.isnan().any()",
        "g.count_nonzero()",
        "torch.cat([g.view(-1), g.flatten()]).norm()",
        "float(abs(g.numpy(force=True)).sum())",
        "copy.deepcopy(g).norm()",
    ],
)
def test_reading(device, reading):
    def read(model):
        [parameter] = model.table.parameters()
        parameter.grad.mul_(3)
        return eval(reading, {"g": parameter.grad, "torch": torch, "math": math, "copy": copy})

    assert_twins(lambda model: train(model, adagrad(model), read), device)


def test_the_ids_and_their_sums_are_the_dense_gradient(device):
    ours, theirs = make_twins(device, mode="mean")
    for model in (ours, theirs):
        for ids in batches(model, 2):
            model(ids).backward()
        clip_grad_norm_(model.parameters(), 0.1)
    ids, sums = ours.table.gradient()
    dense = theirs.table.weight.grad
    assert ids.tolist() == dense.any(1).nonzero().flatten().tolist()
    torch.testing.assert_close(sums, dense[ids])
    ours.table.optimizer.zero_grad()
    assert len(ours.table.gradient()[0]) == 0


@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("by", ["model", "optimizer", "foreach"])
def test_a_discarded_gradient_is_never_applied(device, by, set_to_none):
    def loop(model, keeps):
        optimizer = sgd(model, foreach=by == "foreach")
        for ids in batches(model):
            (model(ids) * math.nan).backward()
            (model if by == "model" else optimizer).zero_grad(set_to_none)
            if keeps:
                model(ids // 2).backward()
            optimizer.step()

    assert_twins(lambda model: loop(model, True), device)
    assert len(assert_twins(lambda model: loop(model, False), device, moves=False).table.table) == 0


def test_skipping_a_step_after_a_norm_that_is_not_finite(device):
    def loop(model):
        optimizer = adagrad(model)
        for step, ids in enumerate(batches(model, 6)):
            optimizer.zero_grad()
            (model(ids) * (math.nan if step % 3 == 1 else 1)).backward()
            if clip_grad_norm_(model.parameters(), 0.1).isfinite():
                optimizer.step()

    assert_twins(loop, device)


def test_scaling_between_micro_batches_touches_only_the_earlier_ones(device):
    def loop(model):
        optimizer = adagrad(model)
        for step, ids in enumerate(batches(model, 9), 1):
            model(ids).backward()
            clip_grad_norm_(model.parameters(), 0.2)
            if step % 3 == 0:
                optimizer.step()
                optimizer.zero_grad()

    assert_twins(loop, device)


@pytest.mark.parametrize("alias", [lambda g: g, torch.Tensor.detach], ids=["itself", "detached"])
def test_a_gradient_that_is_kept_from_step_to_step_stays_the_parameters(device, alias):
    def loop(model):
        optimizer, kept = adagrad(model), None
        for ids in batches(model):
            model(ids).backward()
            kept = kept or [alias(each.grad) for each in model.parameters()]
            model(ids // 2).backward()
            torch._foreach_div_(kept, 8)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)

    assert_twins(loop, device)


@pytest.mark.parametrize("change", ["backward", "clamp", "step"])
def test_a_copy_cannot_outlast_a_change_of_the_gradient(device, change):
    model = make_ours(device)
    optimizer, ids = sgd(model), one_batch(model)
    model(ids).backward()
    saved = model.table.anchor.grad.clone()
    changes = {
        "backward": lambda: model(ids).backward(),
        "clamp": lambda: clip_grad_value_(model.parameters(), 0.01),
        "step": optimizer.step,
    }
    changes[change]()
    with pytest.raises(RuntimeError, match=r"copy.*gradient\(\)"):
        saved.norm()


def test_a_hook_on_the_output_reaches_the_rows(device):
    def loop(model):
        def hook(module, inputs, output):
            if output.requires_grad:
                output.register_hook(lambda gradient: gradient.sign() / 50)

        model.table.register_forward_hook(hook)
        train(model, sgd(model))

    assert_twins(loop, device)


@pytest.mark.parametrize("later", [False, True])
def test_a_hook_on_the_parameter_sees_the_gradient_of_each_backward(device, later):
    def loop(model):
        def measure(gradient):
            return gradient.norm(), gradient.abs().mean()

        [parameter], optimizer, seen = model.table.parameters(), adagrad(model), []
        parameter.register_hook(lambda g: seen.append(g.detach() if later else measure(g)))
        for step, ids in enumerate(batches(model, 6), 1):
            (model(ids) + model(ids // 2)).backward()
            if step % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
        return [*map(measure, seen[1::2])] if later else seen

    assert_twins(loop, device)


@pytest.mark.parametrize("hook", ["g.clamp(-1, 1)", "g.mul_(2)", "g.data.mul_(2) is None or None"])
def test_a_hook_on_the_parameter_may_only_look(device, hook):
    model = make_ours(device)
    model.table.anchor.register_hook(eval(f"lambda g: {hook}"))
    with pytest.raises(RuntimeError, match=r"Hook the module's output|Work on its output"):
        train(model, sgd(model))


def test_losses_weighed_by_the_gradients_that_autograd_grad_gives(device):
    def loop(model):
        [parameter], optimizer = model.table.parameters(), adagrad(model)
        for ids in batches(model):
            scores = model.score(ids)
            losses = scores.square().mean(), scores.sin().mean()
            a, b = [torch.autograd.grad(each, parameter, retain_graph=True)[0] for each in losses]
            optimizer.zero_grad()
            (losses[0] / a.norm() + losses[1] * (a * b).sum().sign() / b.abs().max()).backward()
            optimizer.step()

    assert_twins(loop, device)


def test_the_norm_covers_several_modules(device):
    def loop(pair):
        optimizer, norms = adagrad(pair), []
        for ids in batches(pair[0]):
            optimizer.zero_grad()
            (pair[0](ids) * pair[1](ids // 2)).backward()
            norms.append(clip_grad_norm_(pair.parameters(), 0.1))
            optimizer.step()
        return norms, [rows_of(each) for each in pair]

    pairs = zip(make_twins(device), make_twins(device, "mean"), strict=True)
    torch.testing.assert_close(*[loop(nn.ModuleList(pair)) for pair in pairs])
