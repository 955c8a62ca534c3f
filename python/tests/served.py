"""Trained modules of every kind, and batches of every form that has ids they have not seen."""

import torch
from support import loss_of, random_bags, random_ids, step_on
from torch.utils._pytree import tree_leaves

import emberkv
from emberkv.torch import (
    Bags,
    Embedding,
    EmbeddingBag,
    EmbeddingBagCollection,
    EmbeddingCollection,
    FlatBatch,
    TableConfig,
)

ADAM = emberkv.Adam(lr=0.1)
TABLES = {
    "user": TableConfig(30, 8, optimizer=ADAM, initializer=emberkv.Normal(std=0.5), padding_idx=1),
    "item": TableConfig(
        100,
        5,
        optimizer=ADAM,
        initializer=emberkv.TruncatedNormal(std=0.5, low=-0.3, high=1),
        dtype=torch.float16,
    ),
}
FEATURES = {"user": "user", "seen": "item", "friend": "user"}


def any_ids(device, *shape):
    """A quarter are from anywhere among the 64-bit numbers, and some are the very ends."""
    ends = torch.tensor([-(2**63), 2**63 - 1, -1])[torch.randint(3, shape)]
    wild = torch.where(torch.rand(shape) < 0.2, ends, torch.randint(-(2**63), 2**63 - 1, shape))
    return torch.where(torch.rand(shape) < 0.25, wild, random_ids("cpu", *shape)).to(device)


def _bags(device, bags, end=False):
    ids, offsets = any_ids(device, 3 * bags), random_bags(device, 3 * bags, bags)[1]
    return ids, torch.cat([offsets, offsets.new_full((1,), len(ids))]) if end else offsets


def _weighted(ids, offsets=None):
    return ids, offsets, torch.rand(ids.shape, device=ids.device)


def _bag_collection(device, mode=None):
    mode = mode or {"user": "sum", "seen": "mean", "friend": "mean"}
    return EmbeddingBagCollection(TABLES, FEATURES, mode=mode, device=device)


def _collection(device):
    return EmbeddingCollection(TABLES, FEATURES, device=device)


#: A function that makes a module, and one that makes its arguments for `n` samples.
KINDS = {
    "rows": (
        lambda d: Embedding(30, 6, 2, optimizer=ADAM, dtype=torch.bfloat16, device=d),
        lambda d, n: (any_ids(d, n, 3),),
    ),
    "weighted": (
        lambda d: EmbeddingBag(99, 8, mode="sum", padding_idx=0, optimizer=ADAM, device=d),
        lambda d, n: _weighted(*_bags(d, n)),
    ),
    "with_end": (
        lambda d: EmbeddingBag(30, 3, include_last_offset=True, optimizer=ADAM, device=d),
        lambda d, n: _bags(d, n, end=True),
    ),
    "listed": (
        _bag_collection,
        lambda d, n: (
            {
                "seen": _bags(d, n),
                "user": Bags(*_weighted(any_ids(d, n, 2))),
                "friend": any_ids(d, n, 4),
            },
        ),
    ),
    "flat": (_bag_collection, lambda d, n: (FlatBatch(*_bags(d, 3 * n, end=True)),)),
    "flat_and_even": (
        lambda d: _bag_collection(d, "sum"),
        lambda d, n: (FlatBatch(*_weighted(any_ids(d, 2, n, 3)), features=["seen", "user"]),),
    ),
    "sequences": (_collection, lambda d, n: ({"seen": any_ids(d, n, 2), "user": any_ids(d, n)},)),
    "flat_sequences": (
        _collection,
        lambda d, n: (FlatBatch(*_bags(d, 2 * n, end=True), features=["friend", "user"]),),
    ),
}


def trained(kind, device):
    """The module, a function that makes its arguments, and one that trains it further."""
    make, make_batch = KINDS[kind]
    module = make(device)

    def batch(samples=9):
        return make_batch(device, samples)

    def train():
        module.train()
        for _ in range(3):
            step_on(module, sum(map(loss_of, tree_leaves(module(*batch())))))
        module.eval()

    train()
    return module, batch, train
