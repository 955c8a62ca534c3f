"""The modules against PyTorch's own, over many steps."""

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
)
from torch import nn

import emberkv
from emberkv.torch import Bags, EmbeddingBagCollection, TableConfig

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")

OPTIMIZERS = pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (emberkv.SGD(lr=0.01), torch.optim.SGD),
        (emberkv.Adagrad(lr=0.1), torch.optim.Adagrad),
        (emberkv.Adam(lr=0.01), torch.optim.SparseAdam),
    ],
    ids=["sgd", "adagrad", "adam"],
)


def train_both(module, reference, optimizer, batches):
    for batch in batches:
        output, expected = module(*batch), reference(*batch)
        assert_close(output, expected)
        optimizer.zero_grad()
        step_on(module, loss_of(output) + loss_of(expected))
        optimizer.step()
    assert_close(rows_of(module), reference.weight.detach())


@OPTIMIZERS
def test_embedding_follows_pytorch(device, accumulate, ours, theirs):
    module = make_embedding(device, optimizer=ours, accumulate=accumulate)
    reference = reference_for(module, sparse=True)
    batches = [(random_ids(device, 4, 5),) for _ in range(50)]
    train_both(module, reference, theirs(reference.parameters(), lr=ours.lr), batches)


@OPTIMIZERS
@pytest.mark.parametrize("pooling", ["sum", "mean", "weighted"])
def test_embedding_bag_follows_pytorch(device, accumulate, ours, theirs, pooling):
    mode = "mean" if pooling == "mean" else "sum"
    module = make_bag(device, mode=mode, optimizer=ours, accumulate=accumulate)
    reference = reference_for(module, mode=mode, sparse=True)
    batches = [
        (*random_bags(device), torch.rand(30, device=device) if pooling == "weighted" else None)
        for _ in range(50)
    ]
    train_both(module, reference, theirs(reference.parameters(), lr=ours.lr), batches)


@pytest.mark.parametrize("include_last_offset", [False, True])
def test_takes_every_form_of_input_that_pytorch_takes(device, accumulate, include_last_offset):
    module = make_bag(device, include_last_offset=include_last_offset, accumulate=accumulate)
    reference = reference_for(module, mode="sum", include_last_offset=include_last_offset)
    offsets = torch.tensor([0, 3, 3, 10], device=device)
    batches = [
        (random_ids(device, 20).int()[::2], offsets.int()),
        (random_ids(device, 0), offsets * 0),
    ]
    if not include_last_offset:  # With it, PyTorch 2.8 loses the last row of a matrix of ids.
        batches.append((random_ids(device, 5, 3),))
        batches.append((random_ids(device, 3, 5).T, None, torch.rand(3, 5, device=device).T))
    train_both(module, reference, torch.optim.SGD(reference.parameters(), lr=0.1), batches)


@pytest.mark.parametrize("training", [True, False])
def test_per_sample_weights_get_their_gradient(device, accumulate, training):
    """Under eval() the step inserts nothing, so no row exists to be trained."""
    module = make_bag(device, accumulate=accumulate).train(training)
    reference = reference_for(module, mode="sum")
    batch = random_bags(device)
    weights = torch.rand(30, device=device).repeat(2, 1).requires_grad_()
    step_on(module, loss_of(module(*batch, weights[0])))
    loss_of(reference(*batch, weights[1])).backward()
    assert_close(weights.grad[0], weights.grad[1])
    assert_close(rows_of(module), reference.weight - training * 0.1 * reference.weight.grad)


def test_takes_gradients_of_any_layout(device, accumulate):
    module = make_embedding(device, accumulate=accumulate)
    reference = reference_for(module)
    ids = random_ids(device, 8)
    for model in (module, reference):
        beside = torch.cat([model(ids), model(ids[:1]).expand(8, DIM)], dim=1)
        (loss_of(beside) + model(ids).sum() + loss_of(model(ids).T)).backward()
    module.optimizer.step()
    assert_close(rows_of(module), reference.weight - 0.1 * reference.weight.grad)


def test_a_collection_trains_each_table_by_its_own_options(device, accumulate):
    collection = EmbeddingBagCollection(
        {
            "user": TableConfig(
                IDS, 3, optimizer=emberkv.SGD(lr=0.01), initializer=emberkv.Constant(1)
            ),
            "item": TableConfig(
                IDS, 8, optimizer=emberkv.Adagrad(lr=0.1), initializer=emberkv.Constant(2)
            ),
        },
        features={"who": "user", "seen": "item", "bought": "item"},
        mode={"who": "sum", "seen": "mean", "bought": "sum"},
        device=device,
        accumulate=accumulate,
    )
    user = nn.Parameter(torch.full((IDS, 3), 1.0, device=device))
    item = nn.Parameter(torch.full((IDS, 8), 2.0, device=device))
    optimizers = [torch.optim.SGD([user], lr=0.01), torch.optim.Adagrad([item], lr=0.1)]
    pool = nn.functional.embedding_bag
    for _ in range(20):
        who, seen, bought = random_ids(device, 9, 1), random_bags(device), random_bags(device)
        weights = torch.rand(30, device=device)
        outputs = collection({"seen": seen, "who": who, "bought": Bags(*bought, weights)})
        expected = {
            "seen": pool(seen[0], item, seen[1], mode="mean"),
            "who": pool(who, user, mode="sum"),
            "bought": pool(bought[0], item, bought[1], mode="sum", per_sample_weights=weights),
        }
        assert_close(outputs, expected)
        sum(map(loss_of, [*outputs.values(), *expected.values()])).backward()
        for optimizer in (*optimizers, collection.optimizer):
            optimizer.step()
            optimizer.zero_grad()
    for name, weight in {"user": user, "item": item}.items():
        keys, rows, _ = collection.tables[name].export()
        assert_close(rows, weight[keys])


def test_a_gradient_never_lands_on_the_id_that_took_the_row(device):
    module = emberkv.torch.Embedding(
        1, DIM, device=device, optimizer=emberkv.SGD(lr=1), accumulate=False
    )
    evicted = module(torch.tensor([1], device=device))
    successor = module(torch.tensor([2], device=device))
    evicted.sum().backward()
    assert_equal(module.table.export()[1], successor.detach())


def test_a_step_trains_an_id_whose_row_another_has_taken_since_its_forward(device):
    module = emberkv.torch.Embedding(1, DIM, device=device, optimizer=emberkv.SGD(lr=1))
    one, two = torch.tensor([[1], [2]], device=device)
    module.table.insert_or_assign(one, module(one).detach())
    early = module(one)
    step_on(module, module(two).sum())
    step_on(module, early.sum())
    assert_close(module.table.export()[:2], (one, early.detach() - 1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_rows_keep_steps_smaller_than_their_precision(device, accumulate, dtype):
    module = emberkv.torch.Embedding(
        100,
        64,
        dtype=dtype,
        device=device,
        initializer=emberkv.Constant(1),
        optimizer=emberkv.SGD(lr=1e-4),
        accumulate=accumulate,
    )
    ids = torch.arange(100, device=device)
    for _ in range(100):
        step_on(module, module(ids).sum())
    assert module.table.export()[1].dtype == dtype
    assert module(ids).mean().item() == pytest.approx(0.99, abs=1e-3)
