"""A write to the parameter cannot reach the rows, so it raises. What changes no weight passes."""

import copy

import pytest
import torch
from torch import nn
from twinning import (
    assert_alike,
    assert_rows_are,
    assert_twins,
    make_ours,
    make_twins,
    one_batch,
    rows_of,
    sgd,
    train,
)

from emberkv.torch._saving.in_memory import move

WAY_OUT = r"train with a torch\.optim optimizer.*table\.assign"

ALIASES = ["p", "p.data", "p.detach()", "p.data.view(-1, p.shape[1])", "p.detach().data"]
UPDATES = [
    "a = {}; a -= 0.1 * g",
    "{}.add_(g, alpha=-0.1)",
    "{}.addcdiv_(g, g.abs() + 1)",
    "{}.copy_(p - 0.1 * g)",
    "torch._foreach_add_([{}], [g], alpha=-0.1)",
]
REPLACEMENTS = [
    "p.data -= 0.1 * g",
    "p.data = p.data - 0.1 * g",
    "[p.data] = torch._foreach_sub([p.data], [g])",
]
CONSTRAINTS = [
    "{}.mul_(0.5)",
    "{}.clamp_(-0.1, 0.1)",
    "{}.abs_()",
    "{}.renorm_(2, 0, 0.1)",
    "{}[p < 0] = 0",
    "{}.copy_(other)",
    "{}.lerp_(other, 0.5)",
    "torch.clamp(p, min=0, out={})",
    "torch._foreach_clamp_max_([{}], 0.1)",
    "torch._foreach_copy_([{}], [other])",
]


def through_aliases(statements):
    return [each.format(alias) for each in statements for alias in ALIASES]


def write(model, statement, **names):
    [parameter] = model.table.parameters()
    with torch.no_grad():
        exec(statement, {"p": parameter, "torch": torch, **names})


def assert_changes_rows_and_raises(change, device):
    def change_and_use(model):
        change(model)
        return rows_of(model)

    ours, theirs = make_twins(device)
    first = rows_of(theirs)
    assert not torch.equal(change_and_use(theirs), first)
    with pytest.raises(RuntimeError, match=WAY_OUT):
        change_and_use(ours)


@pytest.mark.parametrize("source", ["autograd.grad", "backward"])
@pytest.mark.parametrize("statement", [*through_aliases(UPDATES), *REPLACEMENTS])
def test_an_update_by_hand_raises(device, statement, source):
    def update(model):
        [parameter], loss = model.table.parameters(), model(one_batch(model))
        sgd(model).step()
        if source == "backward":
            loss.backward()
        [g] = [parameter.grad] if source == "backward" else torch.autograd.grad(loss, parameter)
        write(model, statement, g=g)

    assert_changes_rows_and_raises(update, device)


@pytest.mark.parametrize(
    "statement",
    [
        *through_aliases(CONSTRAINTS),
        "p.data = p.data.clamp(-0.1, 0.1)",
        "p.data = other.data",
        "p.data = torch.ones(24, 5, device=p.device)",
        "torch.nn.utils.vector_to_parameters(p.flatten().relu(), [p])",
    ],
)
def test_a_constraint_or_a_copy_raises(device, statement):
    def change(model):
        [other] = make_twins(device)[isinstance(model.table, nn.Embedding)].table.parameters()
        write(model, statement, other=other)

    assert_changes_rows_and_raises(change, device)


@pytest.mark.parametrize("statement", ["p.data.numpy()[:] = 1", "p.detach().numpy()[:] *= 1"])
def test_a_write_through_numpy_raises(statement):
    with pytest.raises(ValueError, match="read-only"):
        write(make_ours("cpu"), statement)


@pytest.mark.parametrize("statement", ["p.data.clamp_(0, 1)", "p.data = p.data.clamp(0, 1)"])
def test_a_compiled_write_raises(device, statement):
    def change(model):
        exec(f"def constrain(p): {statement}", names := {})
        torch.compiler.reset()
        torch.compile(names["constrain"], backend="aot_eager")(*model.table.parameters())

    assert_changes_rows_and_raises(change, device)


def test_a_write_to_a_copy_raises(device):
    model = copy.deepcopy(make_ours(device))
    write(model, "p.data.abs_()")
    with pytest.raises(RuntimeError, match=WAY_OUT):
        rows_of(model)


AFTERWARDS = {
    "save": lambda model, path: model.table.save(path),
    "state_dict": lambda model, path: model.state_dict(),
    "move": lambda model, path: (
        move(model.table._engine, model.table.table.device),
        rows_of(model),
    ),
    "load_of_others": lambda model, path: (model.load_state_dict({}, strict=False), rows_of(model)),
}


@pytest.mark.parametrize("way", AFTERWARDS)
def test_a_write_is_not_forgotten(device, way, tmp_path):
    write(model := make_ours(device), "p.data.abs_()")
    with pytest.raises(RuntimeError, match=WAY_OUT):
        AFTERWARDS[way](model, tmp_path)


@pytest.mark.parametrize("source", ["ours", "theirs"])
@pytest.mark.parametrize("statement", ["p.data.abs_()", "p.data = p.new_ones(3, 2)"])
def test_a_load_of_all_rows_makes_up_for_a_write(device, statement, source):
    ours, theirs = make_twins(device)
    state = (ours if source == "ours" else theirs).state_dict()
    write(ours, statement)
    ours.load_state_dict(state)
    for model in (ours, theirs):
        train(model, sgd(model))
    assert_alike(ours, theirs)


def test_the_way_out_changes_the_rows(device):
    ours, theirs = make_twins(device)
    for model in (ours, theirs):
        train(model, sgd(model), every_row=True)
    expected = rows_of(ours).clamp(-0.1, 0.1)
    write(ours, "p.data.clamp_(-0.1, 0.1)")
    with pytest.raises(RuntimeError, match=WAY_OUT):
        rows_of(ours)
    ids, rows, _ = ours.table.table.export()
    ours.table.table.assign(ids, rows.clamp(-0.1, 0.1))
    assert_rows_are(ours, expected)


@pytest.mark.parametrize(
    "statement",
    [
        "p.data = p.data.to(torch.float32)",
        "p.data = p.data.contiguous()",
        "p.data.clone().mul_(2)",
        "p.detach().cpu().numpy().sum()",
        "p.data.norm(), repr(p)",
        "p.share_memory_()",
        "p.detach().data = p.new_ones(1)",
    ],
)
def test_what_changes_no_weight_passes(device, statement):
    assert_twins(
        lambda model: train(model, sgd(model), lambda _: write(model, statement) or 0), device
    )


def test_lightning_may_take_the_parameter_out_of_shared_memory():
    launcher = pytest.importorskip("lightning.fabric.strategies.launchers.multiprocessing")

    def loop(model):
        launcher._disable_module_memory_sharing(model.share_memory())
        train(model, sgd(model))

    assert_twins(loop, "cpu")


@pytest.mark.parametrize(
    ("compiled", "given"), [("p", "p"), ("p.data", "p"), ("p.detach()", "p"), ("p", "p.data")]
)
def test_a_compiled_read_passes(device, compiled, given):
    def log_norm(model):
        norm = torch.compile(eval(f"lambda p: {compiled}.norm()"), backend="aot_eager")
        norm(eval(given, {"p": next(model.table.parameters())}))
        return 0

    torch.compiler.reset()
    assert_twins(lambda model: train(model, sgd(model), log_norm), device)
