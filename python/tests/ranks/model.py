"""One model and its batches, for a team to share out, or for a local module to take whole."""

from itertools import pairwise

import torch
from archives import state_of
from harness import DEVICE

import emberkv
from emberkv.torch import Bags, EmbeddingBagCollection, TableConfig

SAMPLES = 24

# The dims are out of order, and one of them misaligns the other tables' rows.
TABLES = {
    "item": TableConfig(4000, 8, optimizer=emberkv.Adam(lr=0.01, eps=1e-3)),
    "user": TableConfig(4000, 3, optimizer=emberkv.RowwiseAdagrad(lr=0.1)),
    "tag": TableConfig(4000, 8, optimizer=emberkv.SGD(lr=0.001, weight_decay=0.1)),
}
FEATURES = {"seen": "item", "who": "user", "tags": "tag", "bought": "item"}
MODES = {"seen": "mean", "who": "sum", "tags": "sum", "bought": "sum"}


def pair(team, tables=TABLES, features=FEATURES, mode=MODES, **options):
    """A sharded module and a local one. Only rank 0 is given the right seed."""
    options = {"accumulate": team.accumulate} | options
    sharded = team.bags(tables, features, mode=mode, seed=5 + team.rank, **options)
    return sharded, EmbeddingBagCollection(
        tables, features, mode=mode, seed=5, device=DEVICE, **options
    )


def random_batch(features=FEATURES, longest=12, ids=300):
    """For each feature: ids, of which a few are hot; where the bags start and end; and numbers."""
    batch = {}
    for name in features:
        edges = torch.randint(longest + 1, (SAMPLES + 1,)).cumsum(0)
        edges -= edges[0].item()
        keys = ((torch.rand(edges[-1]) ** 6 * ids).long() - 3) * 0x123456789ABC
        batch[name] = keys.to(DEVICE), edges.to(DEVICE), torch.rand(len(keys)).to(DEVICE)
    return batch


def batches(count=4, **options):
    return [random_batch(**options) for _ in range(count)]


def own_samples(team, step):
    """The ranks take turns to have no samples, and the others have uneven numbers of them."""
    sizes = [(rank + step) % team.size for rank in range(team.size)] if team.size > 1 else [1]
    cuts = [SAMPLES * sum(sizes[:rank]) // sum(sizes) for rank in range(team.size + 1)]
    return slice(*[*pairwise(cuts)][team.rank])


def inputs_of(batch, samples=slice(0, SAMPLES), weighted=(), scored=()):
    inputs = {}
    for name, (ids, edges, numbers) in batch.items():
        own = slice(int(edges[samples.start]), int(edges[samples.stop]))
        inputs[name] = Bags(
            ids[own],
            edges[samples] - own.start,
            numbers[own] if name in weighted else None,
            (numbers[own] * 1000).long() if name in scored else None,
        )
    return inputs


def loss_of(outputs, team=None):
    """A team's losses have the local one as their mean."""
    total = sum((output + 1).square().sum() for output in outputs.values())
    return total * team.size if team else total


def step_on(module, loss):
    loss.backward()
    module.optimizer.step()


def train_both(team, sharded, local, batches, steps=True, **how):
    for step, batch in enumerate(batches):
        samples = own_samples(team, step)
        ours, theirs = sharded(inputs_of(batch, samples, **how)), local(inputs_of(batch, **how))
        assert_close(ours, {name: output[samples] for name, output in theirs.items()})
        loss_of(ours, team).backward()
        loss_of(theirs).backward()
        if steps:
            sharded.optimizer.step()
            local.optimizer.step()


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def assert_is_share(team, sharded, local, also=()):
    """The rank has the keys that it owns and no others, with the local module's rows and state."""
    ours, theirs = state_of(sharded), state_of(local)
    for table in local.tables:
        prefix = f"tables.{table}."
        our_order, their_order = ours[prefix + "keys"].argsort(), theirs[prefix + "keys"].argsort()
        owned = torch.from_numpy(team.share.has(theirs[prefix + "keys"][their_order].numpy()))
        for column in ("keys", "rows", "optimizer_state", *also):
            actual, expected = ours[prefix + column], theirs[prefix + column]
            if column in ("keys", "scores"):
                assert actual[our_order].tolist() == expected[their_order[owned]].tolist()
            else:
                assert_close(actual[our_order], expected[their_order[owned]])
        assert ours[prefix + "steps"] == theirs[prefix + "steps"]
