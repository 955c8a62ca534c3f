"""Under torch.compile our module trains as its twin does without it."""

import pytest
import torch
from torch.nn.utils import clip_grad_norm_
from twinning import (
    DIM,
    IDS,
    SPREAD,
    adagrad,
    assert_twins,
    batches,
    is_ours,
    make_ours,
    one_batch,
    sgd,
)

from emberkv.torch import EmbeddingCollection, TableConfig


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled_for(model, function=None, **options):
    function = model if function is None else function
    return torch.compile(function, **options) if is_ours(model) else function


def test_inductor_with_a_scaler_accumulation_clipping_and_refilled_ids(device):
    def loop(model):
        forward, buffer = compiled_for(model, fullgraph=True), one_batch(model)
        optimizer, scaler, norms = adagrad(model), torch.amp.GradScaler(device), []
        for micro_batches in (1, 1, 1, 1, 3, 12, 1):
            for ids in batches(model, micro_batches):
                scaler.scale(forward(buffer.copy_(ids))).backward()
            buffer.zero_()
            scaler.unscale_(optimizer)
            norms.append(clip_grad_norm_(model.parameters(), 0.5))
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return norms

    assert_twins(loop, device)


@pytest.mark.parametrize("over", ["all", "head"])
def test_a_gradient_that_is_only_asked_for_trains_nothing(device, over):
    def loop(model):
        forward, optimizer = compiled_for(model, fullgraph=True), adagrad(model)
        for ids in batches(model):
            optimizer.zero_grad()
            forward(ids // 2).backward()
            torch.autograd.grad(
                forward(ids), [*(model if over == "all" else model.head).parameters()]
            )
            optimizer.step()

    assert len(assert_twins(loop, device).table.table) <= IDS // 2


def test_one_graph_for_bags_of_any_size(device):
    def loop(model):
        optimizer, table = (
            adagrad(model),
            compiled_for(model, model.table, dynamic=True, fullgraph=True),
        )
        for size in (8, 5, 300, 2000):
            ids = next(batches(model, size=size)).flatten().clone()
            optimizer.zero_grad()
            table(ids, torch.arange(0, len(ids), 4, device=device)).sin().mean().backward()
            optimizer.step()

    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_twins(loop, device, mode="mean")


def test_calls_that_are_repeated_or_unused(device):
    def loop(model):
        def loss_of(ids):
            model.table(ids // 2 + IDS // 2)
            return model(ids // 2) + model(ids // 2) * model(ids // 3)

        forward, optimizer = compiled_for(model, loss_of, fullgraph=True), adagrad(model)
        for ids in batches(model):
            optimizer.zero_grad()
            forward(ids).backward()
            optimizer.step()

    assert len(assert_twins(loop, device).table.table) <= IDS // 2


@pytest.mark.parametrize("compiles", [False, True])
def test_a_feature_whose_output_is_unused_is_not_trained(device, compiles):
    tables = dict.fromkeys(("used", "unused"), TableConfig(IDS, DIM, initializer=SPREAD))
    module, ids = EmbeddingCollection(tables, device=device), torch.arange(4, device=device)
    optimizer = torch.optim.AdamW(module.parameters())

    def loss_of(ids):
        return module({"used": ids, "unused": ids})["used"].sum()

    torch.compile(loss_of, fullgraph=True, disable=not compiles)(ids).backward()
    optimizer.step()
    assert [len(table) for table in module.tables.values()] == [4, 0]


@pytest.mark.parametrize("way", ["budget", "checkpoint"])
def test_a_forward_that_the_compiler_repeats_is_one_use(device, way):
    model = make_ours(device, admit_after=2)
    optimizer, ids = sgd(model), torch.arange(IDS, device=device).view(-1, 3)

    def checkpointed(ids):
        return torch.utils.checkpoint.checkpoint(model, ids, use_reentrant=False)

    forward = torch.compile(model if way == "budget" else checkpointed, fullgraph=True)
    with torch._functorch.config.patch(activation_memory_budget=0.5 if way == "budget" else 1.0):
        for size in (0, IDS):
            forward(ids).backward()
            optimizer.step()
            assert len(model.table.table) == size


@pytest.mark.parametrize("budget", [0.0, 0.5])
def test_a_memory_budget_changes_no_row(device, budget):
    def loop(model):
        forward, optimizer = compiled_for(model, fullgraph=True), adagrad(model)
        for ids in batches(model):
            optimizer.zero_grad()
            forward(ids).backward()
            optimizer.step()

    with torch._functorch.config.patch(activation_memory_budget=budget):
        assert_twins(loop, device)


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_compiled_optimizer_step(device, wrapped):
    def loop(model):
        optimizer = torch.optim.AdamW(model.parameters(), torch.tensor(0.02), eps=0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        step = (lambda: optimizer.step()) if wrapped else optimizer.step
        step = compiled_for(model, step, backend="aot_eager")
        for ids in batches(model, every_row=True):
            optimizer.zero_grad()
            model(ids).backward()
            step()
            scheduler.step()

    assert_twins(loop, device)


@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("habit", ["plain", "norm", "value", "divides", "reads", "scaler"])
def test_a_whole_compiled_step(device, habit, set_to_none):
    def loop(model):
        optimizer, scaler = sgd(model), torch.amp.GradScaler(device, enabled=habit == "scaler")

        def step(ids):
            optimizer.zero_grad(set_to_none)
            scaler.scale(loss := model(ids)).backward()
            if habit == "norm":
                loss = clip_grad_norm_(model.parameters(), 0.1)
            elif habit == "value":
                torch.nn.utils.clip_grad_value_(model.parameters(), 0.01)
            elif habit == "divides":
                for parameter in model.parameters():
                    parameter.grad /= 4
                    parameter.grad = 2 * parameter.grad * 3 / 5
                    parameter.grad.data.mul_(0.5)
            elif habit == "reads":
                gradient = next(model.parameters()).grad
                loss = (gradient**2).sum() + (-gradient).abs().max() + gradient.data.norm()
            scaler.step(optimizer)
            scaler.update()
            return loss.detach()

        inductor = habit == "norm" and set_to_none
        step = compiled_for(model, step, backend="inductor" if inductor else "aot_eager")
        return [step(ids) for ids in batches(model)]

    assert_twins(loop, device)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_forwards_share_one_backward(device, backend):
    def loop(model):
        forward, optimizer = compiled_for(model, backend=backend, fullgraph=True), adagrad(model)
        sum(forward(ids) for ids in batches(model)).backward()
        optimizer.step()

    assert_twins(loop, device)


def test_a_compiled_module_follows_eval_and_freezing(device):
    def loop(model):
        forward, optimizer = compiled_for(model, backend="aot_eager", fullgraph=True), sgd(model)
        for training, learns in [(True, True), (False, True), (True, False), (True, True)]:
            model.train(training).table.requires_grad_(learns)
            for ids in batches(model, 2, every_row=True):
                optimizer.zero_grad()
                forward(ids).backward()
                optimizer.step()

    assert_twins(loop, device)
