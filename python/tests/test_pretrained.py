"""from_pretrained."""

import numpy as np
import pytest
import torch
from support import DIM, IDS, assert_close, assert_equal, loss_of, random_ids, rows_of, train
from torch import nn

import emberkv
from emberkv.torch import Embedding, EmbeddingBag

KEYS = [7, -3, 2**62]


@pytest.mark.parametrize(
    ("ours", "theirs"), [(Embedding, nn.Embedding), (EmbeddingBag, nn.EmbeddingBag)]
)
def test_rows_alone_train_as_in_pytorch(device, ours, theirs):
    rows = torch.randn(IDS, DIM, device=device)
    modules = ours.from_pretrained(rows, False), theirs.from_pretrained(rows.clone(), False)
    batches = [random_ids(device, 4, 3) for _ in range(5)]
    for module in modules:
        optimizer = torch.optim.Adagrad(module.parameters(), lr=0.1)
        for ids in batches:
            loss_of(module(ids)).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_close(rows_of(modules[0]), modules[1].weight)
    assert not torch.equal(modules[1].weight, rows)


def test_it_is_frozen_by_default(device):
    rows = torch.randn(3, DIM, device=device)
    module = Embedding.from_pretrained(torch.tensor(KEYS), rows)
    output = module(torch.tensor([*KEYS, 99], device=device))
    assert not output.requires_grad
    assert_equal(output[:3], rows)
    assert (len(module.table), module.embedding_dim) == (3, DIM)


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor])
def test_takes_lists_arrays_and_tensors(convert):
    rows = [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]
    module = Embedding.from_pretrained(convert(KEYS), convert(rows))
    assert module(torch.tensor(KEYS)).tolist() == rows


def test_takes_unsigned_keys_and_another_modules_weight():
    source = nn.Embedding(2, DIM)
    module = Embedding.from_pretrained(np.array([2**64 - 1, 5], np.uint64), source.weight)
    assert_equal(module(torch.tensor([-1, 5])), source.weight.detach())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_rows_give_a_narrow_table_and_outputs(device, dtype):
    rows, ids = torch.randn(IDS, DIM, device=device).to(dtype), random_ids(device, 9)
    module = Embedding.from_pretrained(rows)
    assert module.table.dtype == dtype
    assert_equal(module(ids), nn.Embedding.from_pretrained(rows)(ids))
    wide = Embedding.from_pretrained(rows, dtype=torch.float32, output_dtype=torch.float32)
    assert_equal(wide.table.find(ids)[0], rows[ids].float())
    assert_equal(wide(ids), rows[ids].float())


def test_new_ids_evict_nothing_unless_a_capacity_says_so(device):
    rows = torch.randn(IDS, DIM, device=device)
    for options, size in [({}, 100 + IDS), ({"capacity": 50}, 50), ({"max_capacity": 60}, 60)]:
        module = Embedding.from_pretrained(rows, freeze=False, **options)
        train(module, [(ids,) for ids in torch.arange(IDS, IDS + 100, device=device).split(10)])
        assert len(module.table) == size


@pytest.mark.parametrize(
    "options",
    [
        {"policy": "custom"},
        {"admit_after": 3, "admission_counters": 256},
        {"hbm_budget": 1000, "capacity": 70_000},
        {"capacity": 1, "max_capacity": 70_000, "optimizer": emberkv.Adam()},
    ],
)
def test_every_row_arrives_under_any_options(device, options):
    keys, rows = torch.randperm(70_000).to(device) << 33, torch.randn(70_000, 2, device=device)
    assert_equal(Embedding.from_pretrained(keys, rows, **options)(keys), rows)


def test_no_rows_give_an_empty_table():
    module = Embedding.from_pretrained(torch.empty(0, DIM))
    assert (len(module.table), module.embedding_dim) == (0, DIM)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        (([1, 2], torch.ones(3, 2)), {}, ValueError, r"not \(2,\) and \(3, 2\)"),
        ((torch.ones(3),), {}, ValueError, "must have the shapes"),
        (([1, 1], torch.ones(2, 2)), {}, ValueError, "more than once"),
        (([0.5, 1.5], torch.ones(2, 2)), {}, TypeError, "keys must have an integer dtype"),
        ((torch.ones(3, 2),), {"capacity": 2}, ValueError, "3 keys, but the capacity is 2"),
        ((torch.ones(3, 2),), {"dim": 5}, ValueError, "must have shape"),
        ((torch.ones(3, 2),), {"padding_idx": -4}, ValueError, "padding_idx"),
    ],
)
def test_bad_arguments_are_named(arguments, options, error, message):
    with pytest.raises(error, match=message):
        Embedding.from_pretrained(*arguments, **options)
