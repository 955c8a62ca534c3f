"""gradient(), and the count of rows whose gradient was not finite."""

import copy

import pytest
import torch
from archives import state_of
from support import (
    DIM,
    IDS,
    assert_close,
    assert_equal,
    loss_of,
    make_bag,
    make_embedding,
    random_bags,
    reference_for,
    rows_of,
    step_on,
)
from torch import nn

import emberkv
from emberkv.torch import EmbeddingCollection, TableConfig


def assert_is_empty(gradient, dim=DIM):
    ids, sums = gradient
    assert (ids.shape, ids.dtype, sums.shape, sums.dtype) == (
        (0,),
        torch.int64,
        (0, dim),
        torch.float32,
    )


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_it_is_the_dense_gradient_of_the_ids_that_were_used(device, mode):
    module = make_bag(device, mode=mode)
    reference, used = reference_for(module, mode=mode), set()
    for _ in range(3):
        batch = random_bags(device)
        (loss_of(module(*batch)) + loss_of(reference(*batch))).backward()
        used |= {*batch[0].tolist()}
        ids, sums = module.gradient()
        assert ids.tolist() == sorted(used)
        assert_close(sums, reference.weight.grad[ids])
    assert len(module.table) == 0
    module.optimizer.step()


def test_it_is_unscaled_and_clipped_as_far_as_the_parameters_is(device):
    module = make_embedding(device)
    scaler = torch.amp.GradScaler(device, init_scale=8)
    scaler.scale(module(torch.tensor([2**62, -5], device=device))[:, 0].sum() * 3).backward()
    ids, sums = module.gradient()
    assert (ids.tolist(), sums[:, 0].tolist()) == ([-5, 2**62], [24, 24])
    scaler.unscale_(module.optimizer)
    assert module.gradient()[1][:, 0].tolist() == [3, 3]
    nn.utils.clip_grad_norm_(module.parameters(), 2**0.5)
    assert module.gradient()[1][:, 0].tolist() == pytest.approx([1, 1])
    scaler.step(module.optimizer)


def test_reading_it_and_writing_to_the_result_change_no_step(device):
    module = make_bag(device, policy="lfu", admit_after=2, admission_counters=256)
    twin = copy.deepcopy(module)
    for _ in range(3):
        for batch in [random_bags(device) for _ in range(2)]:
            (loss_of(module(*batch)) + loss_of(twin(*batch))).backward()
            for tensor in module.gradient():
                tensor.zero_()
        module.optimizer.step()
        twin.optimizer.step()
    ours, theirs = (each.table.export() for each in (module, twin))
    assert_close(*([part[each[0].argsort()] for part in each] for each in (ours, theirs)))


@pytest.mark.parametrize("end", ["step", "zero_grad", "zeros"])
def test_it_is_empty_when_nothing_waits(device, end):
    module = make_embedding(device)
    optimizer = torch.optim.SGD(module.parameters())
    assert_is_empty(module.gradient())
    module(torch.tensor([1], device=device)).sum().backward()
    optimizer.step() if end == "step" else optimizer.zero_grad(set_to_none=end == "zero_grad")
    assert_is_empty(module.gradient())


def test_nothing_waits_where_backward_updates(device):
    module = make_embedding(device, accumulate=False)
    module(torch.tensor([1], device=device)).sum().backward()
    assert_is_empty(module.gradient())


def test_a_collection_has_one_for_each_table(device):
    tables = {"user": TableConfig(9, 2), "item": TableConfig(9, 3), "tag": TableConfig(9, 4)}
    features = {"who": "user", "seen": "item", "bought": "item"}
    collection = EmbeddingCollection(tables, features, device=device)
    ids = torch.tensor([4, 2], device=device)
    outputs = collection({"who": ids[:1], "seen": ids, "bought": ids[1:]})
    sum(output.sum() for output in outputs.values()).backward()
    assert [each.tolist() for each in collection.gradient("user")] == [[4], [[1, 1]]]
    assert [each.tolist() for each in collection.gradient("item")] == [[2, 4], [[2] * 3, [1] * 3]]
    assert_is_empty(collection.gradient("tag"), dim=4)
    for name in (None, "seen"):
        with pytest.raises(ValueError, match="table must be one of 'user', 'item', 'tag'"):
            collection.gradient(name)
    collection.optimizer.step()


@pytest.mark.parametrize("resident", [False, True])
def test_rows_whose_gradient_is_not_finite_are_skipped_and_counted(device, accumulate, resident):
    module = make_embedding(device, optimizer=emberkv.Adagrad(0.1), accumulate=accumulate)
    everyone, expected = torch.arange(IDS, device=device), rows_of(module)
    if resident:
        module.table.insert_or_assign(everyone, expected)
    slopes = torch.ones(5, DIM, device=device)
    slopes[0, 0], slopes[2, -1], slopes[3, 1] = torch.inf, torch.nan, -torch.inf
    step_on(module, (module(everyone[[1, 1, 2, 2, 3]]) * slopes).sum())
    expected[3] -= 0.1
    assert_close(rows_of(module), expected)
    assert module.table.statistics().skipped_updates == 2

    step_on(module, module(everyone[1:3]).sum())  # Their state is unharmed too.
    expected[1:3] -= 0.1
    assert_close(rows_of(module), expected)
    assert module.table.statistics().skipped_updates == 2


def test_a_step_that_a_scaler_skips_counts_no_row(device):
    module, scaler = make_embedding(device), torch.amp.GradScaler(device)
    before = state_of(module)
    scaler.scale(module(torch.tensor([1, 2], device=device)).sum() * torch.inf).backward()
    scaler.step(module.optimizer)
    assert_equal(state_of(module), before)
    assert module.table.statistics().skipped_updates == 0
    assert emberkv.HashTable(4, 2, device=device).statistics().skipped_updates == 0


def test_a_ctrl_c_as_the_tables_take_a_gradient_leaves_them_no_freed_tape(device):
    module = emberkv.torch.Embedding(10, 2, optimizer=emberkv.SGD(lr=1), device=device)
    core = module._engine.core

    class Interrupted:
        def __getattr__(self, name):
            return getattr(core, name)

        def keep(self, *arguments):
            core.keep(*arguments)
            raise KeyboardInterrupt

    module._engine.core = Interrupted()
    with pytest.raises(KeyboardInterrupt):
        module(torch.tensor([1], device=device)).sum().backward()
    module._engine.core = core
    module.optimizer.zero_grad()
    module(torch.tensor([2], device=device)).sum().backward()
    module.optimizer.step()
    assert module.table.export()[0].tolist() == [2]
