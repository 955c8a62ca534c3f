"""padding_idx, against torch.nn."""

import copy

import pytest
import torch
from support import (
    DIM,
    IDS,
    assert_close,
    assert_equal,
    loss_of,
    make_bag,
    make_embedding,
    random_bags,
    random_ids,
    reference_for,
    rows_of,
    step_on,
    train,
)
from torch import nn

import emberkv
from emberkv.torch import Embedding, EmbeddingBag, EmbeddingBagCollection, TableConfig

PADDING = 0  # The commonest of the random ids.


def train_both(module, reference, batches):
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.1)
    for batch in batches:
        output, expected = module(*batch), reference(*batch)
        assert_close(output, expected)
        step_on(module, (loss_of(output) + loss_of(expected)) / 10)
        optimizer.step()
        optimizer.zero_grad()
    keys, rows, _ = module.table.export()
    assert len(keys) > 10
    assert_close(rows, reference.weight[keys])


def test_an_embedding_reads_zeros_for_it_and_never_inserts_it(device, accumulate):
    module = make_embedding(device, padding_idx=PADDING, accumulate=accumulate)
    reference = reference_for(module, padding_idx=PADDING)
    train_both(module, reference, [(random_ids(device, 4, 5),) for _ in range(10)])
    assert module.padding_idx == PADDING
    assert not rows_of(module)[PADDING].any()
    assert PADDING not in module.table.export()[0]


@pytest.mark.parametrize("pooling", ["sum", "mean", "weighted"])
@pytest.mark.parametrize("form", ["offsets", "matrix"])
def test_a_bag_leaves_it_out(device, accumulate, pooling, form):
    def batch():
        ids, offsets = (
            random_bags(device) if form == "offsets" else (random_ids(device, 9, 3), None)
        )
        ids[0] = PADDING  # In a matrix, that is a bag with nothing else.
        return ids, offsets, torch.rand(ids.shape, device=device) if pooling == "weighted" else None

    mode = "mean" if pooling == "mean" else "sum"
    module = make_bag(device, mode=mode, padding_idx=PADDING, accumulate=accumulate)
    reference = reference_for(module, mode=mode, padding_idx=PADDING)
    train_both(module, reference, [batch() for _ in range(10)])
    assert PADDING not in module.table.export()[0]


@pytest.mark.parametrize("freeze", [False, True])
def test_its_weight_gets_no_gradient(device, freeze):
    rows = torch.randn(IDS, DIM, device=device)
    options = {"mode": "sum", "padding_idx": PADDING, "freeze": freeze}
    module, reference = (
        k.from_pretrained(rows, **options) for k in (EmbeddingBag, nn.EmbeddingBag)
    )
    ids, offsets = random_bags(device)
    weights = torch.rand(30, device=device).repeat(2, 1).requires_grad_()
    step_on(module, loss_of(module(ids, offsets, weights[0])))
    loss_of(reference(ids, offsets, weights[1])).backward()
    assert (ids == PADDING).any()
    assert_close(weights.grad[0], weights.grad[1])


@pytest.mark.parametrize("padding", [PADDING, -IDS])
@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag"])
def test_a_pretrained_row_for_it_stays_as_it_is(device, accumulate, kind, padding):
    """An Embedding reads that row, and a bag does not."""
    rows = torch.randn(IDS, DIM, device=device)
    options = {"padding_idx": padding, "freeze": False}
    module = getattr(emberkv.torch, kind).from_pretrained(
        rows, optimizer=emberkv.SGD(lr=0.1), accumulate=accumulate, **options
    )
    reference = getattr(nn, kind).from_pretrained(rows.clone(), **options)
    train_both(module, reference, [(random_ids(device, 4, 5),) for _ in range(10)])
    assert_equal(module.table.find(torch.tensor([PADDING], device=device))[0][0], rows[PADDING])


@pytest.mark.parametrize("padding", [-1, -(2**63), 2**63 - 1])
def test_any_id_can_be_the_padding(device, accumulate, padding):
    module = Embedding(4, DIM, padding, device=device, accumulate=accumulate)
    output = module(torch.tensor([padding, 3, 0], device=device))
    step_on(module, output.sum())
    assert output.any(1).tolist() == [False, True, True]
    assert sorted(module.table.export()[0].tolist()) == [0, 3]


def test_it_is_no_part_of_the_gradient_or_of_its_norm(device):
    module = make_embedding(device, padding_idx=PADDING)
    module(torch.tensor([PADDING, 5, PADDING], device=device)).sum().backward()
    assert module.gradient()[0].tolist() == [5]
    assert nn.utils.clip_grad_norm_(module.parameters(), 9).item() == pytest.approx(DIM**0.5)
    module.optimizer.step()


def test_it_takes_no_row_and_counts_as_no_miss(device, accumulate):
    module = Embedding(1, DIM, PADDING, device=device, accumulate=accumulate)
    train(module, [(torch.tensor(ids, device=device),) for ids in ([5], [PADDING] * 3)])
    counts = module.table.statistics()
    assert module.table.export()[0].tolist() == [5]
    assert (counts.misses, counts.evictions, counts.refusals) == (1, 0, 0)


def test_each_table_of_a_collection_has_its_own(device):
    ones = emberkv.Constant(1)
    paddings = {"a": 1, "b": 2, "c": None}
    tables = {k: TableConfig(9, 1, padding_idx=v, initializer=ones) for k, v in paddings.items()}
    collection = EmbeddingBagCollection(tables, mode="sum", device=device)
    outputs = collection(dict.fromkeys(tables, torch.tensor([[1, 1, 2]], device=device)))
    step_on(collection, sum(outputs.values()))
    assert [output.item() for output in outputs.values()] == [1, 2, 3]
    keys = [sorted(table.export()[0].tolist()) for table in collection.tables.values()]
    assert keys == [[2], [1], [1, 2]]


@pytest.mark.parametrize("padding", [PADDING, -(2**63), None])
def test_checkpoints_and_copies_keep_it(device, padding, tmp_path):
    module = make_bag(device, mode="mean", padding_idx=padding)
    train(module, [random_bags(device)])
    module.save(tmp_path)
    ids = torch.tensor([[padding or 0, 3]], device=device)
    for other in (EmbeddingBag.load(tmp_path, device=device), copy.deepcopy(module)):
        assert other.padding_idx == padding
        assert_equal(other(ids), module(ids))
    assert EmbeddingBag.load(tmp_path, padding_idx=3).padding_idx == 3
