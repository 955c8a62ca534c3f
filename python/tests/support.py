"""Made-up batches, and PyTorch's own modules as references."""

import torch
from torch import nn

import emberkv
from emberkv.torch import Embedding, EmbeddingBag

IDS = 40
DIM = 6


def make_embedding(device, **options):
    return Embedding(IDS, DIM, device=device, **{"optimizer": emberkv.SGD(lr=0.1), **options})


def make_bag(device, **options):
    defaults = {"mode": "sum", "optimizer": emberkv.SGD(lr=0.1)}
    return EmbeddingBag(IDS, DIM, device=device, **(defaults | options))


def random_ids(device, *shape):
    """Low ids repeat often, and high ones seldom come up."""
    return (torch.rand(shape) ** 2 * IDS).long().to(device)


def random_bags(device, ids=30, bags=9):
    """Some of the bags are empty."""
    offsets = torch.randint(ids + 1, (bags,)).sort().values
    offsets[:2] = 0
    return random_ids(device, ids), offsets.to(device)


def rows_of(module):
    """The embedding of every id, whether it has been inserted or not."""
    ids = torch.arange(IDS, device=module.table.device)
    with torch.no_grad():
        return module(ids[:, None]).reshape(IDS, DIM)


def reference_for(module, **options):
    kind = nn.EmbeddingBag if isinstance(module, EmbeddingBag) else nn.Embedding
    return kind.from_pretrained(rows_of(module), freeze=False, **options)


def loss_of(output):
    """Gives each element a gradient of its own."""
    slopes = torch.arange(output.numel(), device=output.device).view(output.shape).cos()
    return (output * slopes + output**2).sum()


def train(module, batches):
    for batch in batches:
        step_on(module, loss_of(module(*batch)))


def step_on(module, loss):
    loss.backward()
    module.optimizer.step()


def assert_close(actual, expected, **options):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, **options)


def assert_equal(actual, expected, **options):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, **options)
