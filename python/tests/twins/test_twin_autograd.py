"""However the backwards come, a step makes one update from their sum."""

import gc

import pytest
import torch
from torch.nn.functional import logsigmoid
from torch.utils.checkpoint import checkpoint
from twinning import (
    DIM,
    IDS,
    adagrad,
    assert_rows_are,
    assert_twins,
    batches,
    is_ours,
    make_ours,
    one_batch,
    rows_of,
    sgd,
    train,
)


@pytest.mark.parametrize("mode", [None, "mean"])
@pytest.mark.parametrize("micro_batches", [2, 4, 150])
def test_accumulation(device, micro_batches, mode):
    def loop(model):
        optimizer = adagrad(model)
        for step, ids in enumerate(batches(model, 3 * micro_batches + 1), 1):  # One is left over.
            (model(ids) / micro_batches).backward()
            if step % micro_batches == 0:
                optimizer.step()
                optimizer.zero_grad()

    assert_twins(loop, device, mode=mode)


def test_accumulation_may_begin_late(device):
    def loop(model):
        train(model, optimizer := adagrad(model))
        for _ in range(2):
            optimizer.zero_grad()
            for ids in batches(model, 3):
                model(ids).backward()
            optimizer.step()

    assert_twins(loop, device)


def bytes_in_tensors():
    gc.collect()
    tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
    real = [each for each in tensors if not each.is_meta and not torch._is_functional_tensor(each)]
    return sum(each.nbytes for each in real if each.layout == torch.strided)


@pytest.mark.parametrize("discards", [False, True])
def test_memory_follows_the_distinct_ids(device, discards):
    model = make_ours(device)
    optimizer, ids = sgd(model), next(batches(model, size=1000))

    def memory_after(backwards):
        for _ in range(backwards):
            model(ids).backward()
            if discards:
                optimizer.zero_grad()
        counts = model.table.table.statistics()
        return bytes_in_tensors() + counts.device_bytes + counts.host_bytes

    early = memory_after(32)
    assert memory_after(320) - early < 20 * ids.numel() * DIM * 4


def test_one_module_called_twice(device):
    def loop(model):
        optimizer = adagrad(model)
        for ids in batches(model):
            optimizer.zero_grad()
            (-logsigmoid(model.score(ids) - model.score((ids + 1) % IDS))).mean().backward()
            optimizer.step()

    assert_twins(loop, device)


def test_forwards_may_run_ahead_of_steps(device):
    def loop(model):
        optimizer = adagrad(model)
        for output in [model.table(ids) for ids in batches(model)][::-1]:
            optimizer.zero_grad()
            output.sin().sum().backward()
            optimizer.step()

    assert_twins(loop, device)


def test_an_output_may_be_changed_in_place(device):
    def loop(model):
        optimizer = adagrad(model)
        for ids in batches(model):
            optimizer.zero_grad()
            model.table(ids).mul_(2).relu_().sum().backward()
            model.table(ids[0]).add_(1).square().sum().backward()
            optimizer.step()

    assert_twins(loop, device)


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph=True")
@pytest.mark.parametrize("option", ["retain_graph", "create_graph"])
def test_two_backwards_through_one_forward(device, option):
    def loop(model):
        optimizer = adagrad(model)
        for ids in batches(model):
            optimizer.zero_grad()
            scores = model.score(ids)
            scores.square().mean().backward(**{option: True})
            scores.sin().mean().backward(**{option: True})
            optimizer.step()

    assert_twins(loop, device)


def test_a_penalty_on_the_gradient_of_the_output(device):
    def loop(model):
        optimizer = adagrad(model)
        for ids in batches(model):
            optimizer.zero_grad()
            rows = model.table(ids)
            loss = model.head(rows.tanh()).square().mean()
            [slope] = torch.autograd.grad(loss, rows, create_graph=True)
            (loss + 10 * slope.square().sum()).backward()
            optimizer.step()

    assert_twins(loop, device)


def test_a_penalty_on_the_gradient_of_the_rows_raises(device):
    model = make_ours(device)
    optimizer, loss = sgd(model), model(one_batch(model))
    slopes = torch.autograd.grad(loss, [*model.parameters()], create_graph=True)
    with pytest.raises(RuntimeError, match="with respect to the module's output"):
        (loss + sum(each.square().sum() for each in slopes)).backward()
    optimizer.zero_grad()


@pytest.mark.parametrize("over", ["all", "head", "inputs"])
def test_a_gradient_that_is_only_asked_for_trains_nothing(device, over):
    def loop(model, trains):
        optimizer, head = adagrad(model), [*model.head.parameters()]
        for ids in batches(model):
            optimizer.zero_grad()
            if trains:
                model(ids // 2).backward()
            if over == "inputs":
                model(ids).backward(inputs=head)
            else:
                torch.autograd.grad(model(ids), head if over == "head" else [*model.parameters()])
            optimizer.step()

    assert_twins(lambda model: loop(model, True), device)
    assert len(assert_twins(lambda model: loop(model, False), device, moves=False).table.table) == 0


@pytest.mark.parametrize("by_hand", [False, True])
def test_training_from_autograd_grad_raises(device, by_hand):
    def loop(model):
        optimizer, parameters = sgd(model), [*model.parameters()]
        for ids in batches(model):
            gradients = torch.autograd.grad(model(ids), parameters)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                if by_hand:
                    parameter.detach().sub_(gradient, alpha=0.1)
                else:
                    parameter.grad = gradient
            if not by_hand:
                optimizer.step()

    with pytest.raises(RuntimeError, match=r"Let backward\(\) set it|train with a torch.optim"):
        loop(make_ours(device))


def test_a_backward_that_failed_leaves_nothing_behind(device):
    def fail(_):
        raise ArithmeticError

    def loop(model):
        optimizer = adagrad(model)
        for ids in batches(model):
            early = model.table(ids // 2)
            early.register_hook(fail)
            with pytest.raises(ArithmeticError):
                (early.sum() + model(ids)).backward()
            optimizer.zero_grad()
            model(ids).backward()
            optimizer.step()

    assert_twins(loop, device)


@pytest.mark.parametrize("micro_batches", [1, 3])
def test_inputs_are_refilled_before_the_step(device, micro_batches):
    def loop(model):
        optimizer = adagrad(model)
        ids = torch.empty(24, dtype=torch.int64, device=device)
        offsets, weights = torch.zeros_like(ids[:4]), torch.empty(24, device=device)
        for step, fresh in enumerate(batches(model, 12), 1):
            ids.copy_(fresh.flatten())
            offsets[1:] = fresh[0].sort().values
            weights.copy_(ids.cos() + step / 10)
            model.table(ids, offsets, weights).sin().sum().backward()
            for buffer in (ids, offsets, weights):
                buffer.zero_()
            if step % micro_batches == 0:
                optimizer.step()
                optimizer.zero_grad()

    assert_twins(loop, device, mode="sum")


@pytest.mark.parametrize("micro_batches", [1, 3])
def test_a_buffer_of_gradients_is_refilled_before_the_step(device, micro_batches):
    def loop(model):
        optimizer, buffer = adagrad(model), torch.empty(8, 3, DIM, device=device)
        for step, ids in enumerate(batches(model, 15), 1):
            output = model.table(ids)
            output.backward(buffer.copy_(output.detach().cos()))
            buffer.zero_()
            if step % micro_batches == 0:
                optimizer.step()
                optimizer.zero_grad()

    assert_twins(loop, device)


def test_a_buffer_that_was_left_alone_for_long_is_missed_once(device):
    def loop(model):
        train(model, optimizer := sgd(model))
        ids, buffer = one_batch(model), torch.empty(8, 3, DIM, device=device)

        def step():
            optimizer.zero_grad()
            model.table(ids).backward(buffer.fill_(0.1))
            buffer.zero_()
            optimizer.step()

        if is_ours(model):
            with pytest.raises(RuntimeError, match=r"changed in place.*Repeat the backward"):
                step()
        step()

    assert_twins(loop, device)


def test_learned_weights_get_their_gradient_and_count_no_hits(device):
    def loop(model):
        optimizer, ids = adagrad(model), torch.arange(IDS, device=device).view(-1, 3)
        weights = ids.cos().requires_grad_()
        model.table(ids, per_sample_weights=weights).sin().sum().backward()
        assert not is_ours(model) or model.table.table.statistics().hits == 0
        optimizer.step()
        return weights.grad

    assert_twins(loop, device, mode="sum")


def checkpointed(model, ids, reentrant):
    """The reentrant kind needs an input that has a gradient."""
    one = torch.ones((), device=ids.device, requires_grad=True)
    return checkpoint(lambda ids, one: model(ids) * one, ids, one, use_reentrant=reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, reentrant):
    def loop(model):
        optimizer = adagrad(model)
        for ids in batches(model):
            optimizer.zero_grad()
            inside = checkpointed(model, ids // 2, reentrant)
            (inside + model(ids) + checkpointed(model, ids // 3, reentrant)).backward()
            optimizer.step()

    assert_twins(loop, device)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_repeated_forward_is_one_use(device, reentrant):
    model = make_ours(device, admit_after=2)
    optimizer, ids = sgd(model), torch.arange(6, device=device).view(2, 3)
    first = rows_of(model)
    checkpointed(model, ids, reentrant).backward()
    optimizer.step()
    assert len(model.table.table) == 0
    assert_rows_are(model, first)
    checkpointed(model, ids, reentrant).backward()
    optimizer.step()
    assert len(model.table.table) == 6
