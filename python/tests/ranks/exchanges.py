"""What travels between the ranks, and when."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness import DEVICE, in_both_modes, on_each_group
from model import (
    FEATURES,
    TABLES,
    assert_close,
    assert_is_share,
    batches,
    inputs_of,
    loss_of,
    own_samples,
    pair,
    step_on,
    train_both,
)
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import emberkv
from emberkv.torch import EmbeddingCollection, FlatBatch, TableConfig

IDS, ROWS = torch.int64, torch.float32


@contextmanager
def watching_exchanges():
    """Gives a list with the dtype of each all-to-all, and its bytes for one rank."""
    seen, real = [], dist.all_to_all_single

    def watch(arrived, tensor, group):
        seen.append((tensor.dtype, tensor.nbytes // group.size()))
        return real(arrived, tensor, group=group)

    with mock.patch.object(dist, "all_to_all_single", watch):
        yield seen


def sequences(team, table, **options):
    sharded = team.sequences({"t": table}, seed=1, **options)
    return sharded, EmbeddingCollection(
        {"t": table}, seed=1, device=DEVICE, accumulate=team.accumulate
    )


def train_on_ids(team, sharded, local, by_rank):
    """Returns the exchanges."""
    with watching_exchanges() as seen:
        ours = sharded({"t": by_rank[team.rank].to(DEVICE)})
        step_on(sharded, loss_of(ours, team))
    theirs = local({"t": torch.cat(by_rank).to(DEVICE)})
    assert_close(ours["t"], theirs["t"].split([*map(len, by_rank)])[team.rank])
    step_on(local, loss_of(theirs))
    return seen


@in_both_modes
def a_steady_step_has_three_exchanges_and_any_other_is_still_right(team):
    if not team.always_routes:
        return
    sharded, local = sequences(team, TableConfig(100_000, 4, policy="lfu", lfu_half_life=0))
    all_ids = torch.arange(20_000)
    of_one_owner = all_ids[emberkv.Share(0, team.size).has(all_ids)]
    usual = [[torch.randint(20_000, (500,)) for _ in range(team.size)] for _ in range(4)]
    skewed = [of_one_owner[:900], *usual[0][1:]]
    larger = [*usual[0][1:], all_ids]
    counts = [len(train_on_ids(team, sharded, local, each)) for each in [*usual, skewed, larger]]
    assert counts == [5, 3, 3, 3, 5, 5]
    assert_is_share(team, sharded, local, also=["scores"])


@on_each_group
def the_bytes_follow_the_distinct_ids_of_the_latest_batches(team):
    if not team.always_routes:
        return
    table = TableConfig(100_000, 16, policy="lfu", optimizer=emberkv.SGD(lr=1e-6))
    sharded, local = sequences(team, table)
    train_on_ids(team, sharded, local, [torch.arange(40_000)] * team.size)
    ids = torch.cat([torch.arange(8_000), torch.zeros(8_000, dtype=torch.int64)]).to(DEVICE)
    with torch.no_grad():
        for _ in range(32):
            sharded({"t": ids})
    with watching_exchanges() as seen:
        step_on(sharded, loss_of(sharded({"t": ids})))
    least = 8_000 / team.size * (8 + 4 + 2 * 16 * 4)
    assert least < sum(size for _, size in seen) < 1.2 * least


@in_both_modes
def the_next_ids_travel_during_this_step(team):
    tiered = {name: replace(table, hbm_budget=1000) for name, table in TABLES.items()}
    for tables in (TABLES, tiered):
        sharded, local = pair(team, tables)
        data = batches(5)
        inputs = [inputs_of(batch, own_samples(team, step)) for step, batch in enumerate(data)]
        coming = sharded.route(inputs[0])
        for step, batch in enumerate(data[:-1]):
            with watching_exchanges() as ahead:
                current, coming = coming, sharded.route(inputs[step + 1])
            with watching_exchanges() as seen:
                step_on(sharded, loss_of(sharded(current), team))
            step_on(local, loss_of(local(inputs_of(batch))))
        assert_is_share(team, sharded, local)
        dtypes = [[dtype for dtype, _ in each] for each in (ahead, seen)]
        assert dtypes == ([[IDS], [ROWS, ROWS]] if team.always_routes else [[], []])
    assert sharded.tables["item"].statistics().host_tier.hits > 0


def flat(inputs):
    """Of Bags whose offsets leave out the end."""
    sizes = torch.tensor([0, *[len(each.ids) for each in inputs.values()]]).cumsum(0).tolist()
    starts = [each.offsets + size for each, size in zip(inputs.values(), sizes, strict=False)]
    offsets = torch.cat([*starts, torch.tensor(sizes[-1:], device=DEVICE)])
    return FlatBatch(torch.cat([each.ids for each in inputs.values()]), offsets, features=[*inputs])


@in_both_modes
def a_flat_batch_gives_the_joined_output(team):
    tables = TABLES | {"tag": replace(TABLES["tag"], padding_idx=-3 * 0x123456789ABC)}
    sharded, local = pair(team, tables)
    for step, batch in enumerate(batches()):
        samples = own_samples(team, step)
        own = flat(inputs_of(batch, samples))
        ours = sharded(sharded.route(own) if step % 2 else own)
        theirs = local(inputs_of(batch))
        assert_close(ours, torch.cat([*theirs.values()], 1)[samples])
        step_on(sharded, loss_of({"all": ours}, team))
        step_on(local, loss_of(theirs))
    assert_is_share(team, sharded, local)

    sharded, local = sequences(team, TableConfig(100, 3))
    ids = torch.randint(50, (1, 6, 2)).to(DEVICE)
    assert_close(sharded(FlatBatch(ids)), local(FlatBatch(ids)))


@in_both_modes
def the_ranks_may_look_up_different_features(team):
    sharded, local = pair(team)
    train_both(team, sharded, local, batches(1))
    for batch in batches(3):
        inputs = inputs_of(batch)
        own = [*FEATURES][team.rank]
        step_on(sharded, loss_of(sharded({own: inputs[own]}), team))
        step_on(local, loss_of(local({name: inputs[name] for name in [*FEATURES][: team.size]})))
    assert_is_share(team, sharded, local)


@in_both_modes
def rows_and_gradients_can_travel_in_16_bits(team):
    if not team.always_routes:
        return
    ids = torch.arange(100, device=DEVICE)
    for dtype in (torch.float16, torch.bfloat16):
        for dim in (3, 8):
            table = TableConfig(200, dim, optimizer=emberkv.SGD(lr=2**20))
            sharded, local = sequences(team, table, wire_dtype=dtype)
            first, slopes = local({"t": ids})["t"].detach(), torch.rand(100, dim).to(DEVICE) / 2**30
            with watching_exchanges() as seen:
                output = sharded({"t": ids})["t"]
                step_on(sharded, (output * slopes).sum())
            assert torch.equal(output, first.to(dtype).float())
            assert [kind for kind, _ in seen[-2:]] == [dtype, torch.bfloat16]
            keys, rows, _ = sharded.tables["t"].export()
            assert_close(rows, (first - 2**20 * slopes.bfloat16().float())[keys])
    with pytest.raises(ValueError, match="wire_dtype"):
        sequences(team, table, wire_dtype=torch.int8)


class Towers(nn.Module):
    """Each tower has a module of its own. A rank looks up both, but may use only one."""

    def __init__(self, team):
        super().__init__()
        torch.manual_seed(1)
        self.tables = nn.ModuleList(
            [team.bags({"t": TableConfig(200, 4)}, mode="sum") for _ in "ab"]
        )
        self.towers = nn.ModuleList([nn.Linear(4, 1).to(DEVICE) for _ in "ab"])
        self.positions = nn.Parameter(torch.rand(3).to(DEVICE))

    def forward(self, ids, used, others=1):
        """`others` is the factor of an unused tower, unless that is left out."""
        inputs = {"t": (ids, None, self.positions.expand(len(ids), 3))}
        pooled = [table(inputs)["t"] for table in self.tables]
        factors = {n: 1 if n in used else others for n in range(2) if n in used or others == 0}
        return sum(by * self.towers[n](pooled[n]).square().sum() for n, by in factors.items())


def train_towers(team, how, **ddp):
    model = Towers(team)
    wrapped = DistributedDataParallel(model, process_group=team.group, bucket_cap_mb=1e-5, **ddp)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    random = torch.Generator().manual_seed(team.rank)
    for step in range(4):
        optimizer.zero_grad()
        how(wrapped, torch.randint(20, (5, 3), generator=random).to(DEVICE), step).backward()
        optimizer.step()
    with torch.no_grad():
        rows = [table({"t": torch.arange(20, device=DEVICE)[:, None]}) for table in model.tables]
    return rows, model.towers.state_dict(), model.positions


@in_both_modes
def a_rank_may_skip_a_tower_under_find_unused_parameters(team):
    if not team.always_routes:
        return

    def used(step):
        return [[0, 1], [0], [1]][(team.rank + step) % 3]

    skipping = train_towers(
        team, lambda model, ids, step: model(ids, used(step)), find_unused_parameters=True
    )
    assert_close(skipping, train_towers(team, lambda model, ids, step: model(ids, used(step), 0)))


@in_both_modes
def a_rank_may_have_no_samples_for_learned_weights_under_ddp(team):
    def loss(model, ids, step, empty):
        has_none = team.rank == step % team.size
        return model(ids[:0] if has_none and empty else ids, [0, 1]) * (not has_none)

    assert_close(*[train_towers(team, lambda *a, e=e: loss(*a, e)) for e in (True, False)])


@on_each_group
def many_micro_batches_are_summed_while_they_wait(team):
    sharded, local = pair(team)
    train_both(team, sharded, local, batches(12, longest=2), steps=False)
    assert sharded._engine.pending._accumulation._batches < 8
    for module in (sharded, local):
        module.optimizer.step()
    assert_is_share(team, sharded, local)
