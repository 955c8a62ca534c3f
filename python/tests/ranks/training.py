"""Sharded training against a local module that sees all ranks' samples."""

import copy

import pytest
import torch
import torch.distributed as dist
from archives import state_of
from harness import DEVICE, in_both_modes, on_each_group
from model import (
    FEATURES,
    SAMPLES,
    TABLES,
    assert_close,
    assert_is_share,
    batches,
    inputs_of,
    loss_of,
    own_samples,
    pair,
    random_batch,
    step_on,
    train_both,
)
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import emberkv
from emberkv.torch import Bags, EmbeddingBagCollection, TableConfig


def on_device(values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


@in_both_modes
def any_number_of_ranks_trains_the_same_model(team):
    sharded, local = pair(team)
    train_both(team, sharded, local, batches(6), weighted=["tags"])
    assert_is_share(team, sharded, local)
    assert 4000 <= sharded.tables["item"].capacity * team.size < 4800
    assert len(sharded.tables["item"]) > 10


@in_both_modes
def a_large_batch_with_hot_ids_gives_the_same_bits_every_time(team):
    tables = {
        name: TableConfig(40_000, dim, optimizer=emberkv.SGD(lr=1e-5))
        for name, dim in [("a", 32), ("b", 4)]
    }
    data = batches(2, features=tables, longest=2000, ids=20_000)
    exports = []
    for _ in range(2):
        sharded, local = pair(team, tables, None, "mean")
        train_both(team, sharded, local, data)
        assert_is_share(team, sharded, local)
        exports.append([table.export()[:2] for table in sharded.tables.values()])
    torch.testing.assert_close(*exports, rtol=0, atol=0)


@in_both_modes
def many_tables_with_few_ids_each(team):
    tables = {
        str(number): TableConfig(200, 4 * (1 + number % 3), dtype=dtype)
        for number, dtype in enumerate([torch.float32] * 29 + [torch.float16])
    }
    sharded, local = pair(team, tables, None, "mean")
    train_both(team, sharded, local, batches(2, features=[*tables][:-1], longest=1, ids=3))
    batch = random_batch(tables)
    with torch.no_grad():
        assert_close(sharded(inputs_of(batch)), local(inputs_of(batch)))


@in_both_modes
def steps_count_on_ranks_that_get_no_ids(team):
    sharded, local = pair(team)
    one_id, nothing = batches(2, ids=1), batches(1, longest=0)
    train_both(
        team, sharded, local, [*one_id, *nothing, *batches(1, features=["who"]), *batches(1)]
    )
    assert_is_share(team, sharded, local)
    assert state_of(sharded)["tables.item.steps"] == 4


@in_both_modes
def sequences_give_each_id_its_row(team):
    sharded = team.sequences(TABLES, FEATURES, seed=5)
    local = EmbeddingBagCollection(
        TABLES, FEATURES, seed=5, device=DEVICE, accumulate=team.accumulate
    )
    for step in range(4):
        ids = {name: torch.randint(-20, 20, (SAMPLES, 5)).to(DEVICE) for name in FEATURES}
        samples = own_samples(team, step)
        ours = sharded({name: each[samples] for name, each in ids.items()})
        theirs = local({name: each.view(-1, 1) for name, each in ids.items()})
        assert_close(ours, {name: theirs[name].view(SAMPLES, 5, -1)[samples] for name in ids})
        step_on(sharded, loss_of(ours, team))
        step_on(local, loss_of(theirs))
    assert_is_share(team, sharded, local)


class Model(nn.Module):
    def __init__(self, embeddings):
        super().__init__()
        torch.manual_seed(1)
        self.embeddings = embeddings
        self.top = nn.Linear(27, 1).to(DEVICE)

    def forward(self, inputs):
        return self.top(torch.cat([*self.embeddings(inputs).values()], dim=1)).square().sum()


@in_both_modes
def ddp_scales_dense_and_sparse_gradients_alike(team):
    sharded, local = pair(team)
    ours = DistributedDataParallel(Model(sharded), process_group=team.group)
    theirs = Model(local)
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.01) for model in (ours, theirs)]
    for step, batch in enumerate(batches()):
        inputs = inputs_of(batch, own_samples(team, step))
        ours(sharded.route(inputs) if step % 2 else inputs).backward()
        (theirs(inputs_of(batch)) / team.size).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(ours.module.top.weight, theirs.top.weight)
    assert_is_share(team, sharded, local)


@in_both_modes
def counts_and_scores_see_every_use(team):
    tables = {
        "lfu": TableConfig(4000, 4, policy="lfu"),
        "custom": TableConfig(4000, 2, policy="custom"),
        "epoch_lfu": TableConfig(4000, 4, policy="epoch_lfu"),
        "admits": TableConfig(4000, 4, policy="lfu", admit_after=3),
    }
    sharded, local = pair(team, tables, None, "mean")
    train_both(team, sharded, local, batches(features=tables), scored=["custom"])
    assert_is_share(team, sharded, local, also=["scores"])

    sharded, local = pair(team, {"admits": TableConfig(4000, 4, admit_after=3)}, None, "mean")
    train_both(team, sharded, local, batches(features=["admits"]))
    assert_is_share(team, sharded, local)
    assert local.tables["admits"].statistics().refusals > 0


@in_both_modes
def weights_get_their_gradients(team):
    sharded, local = pair(team)
    batch, samples = random_batch(), own_samples(team, 1)
    weights = [batch[name][2].requires_grad_() for name in ("tags", "who")]
    how = {"weighted": ["tags", "who"]}
    step_on(sharded, loss_of(sharded(inputs_of(batch, samples, **how)), team))
    ours = torch.cat([torch.zeros_like(w) if w.grad is None else w.grad for w in weights])
    dist.all_reduce(ours, group=team.group)
    theirs = torch.autograd.grad(loss_of(local(inputs_of(batch, **how))), weights)
    assert_close(ours / team.size, torch.cat(theirs))


@in_both_modes
def evaluation_inserts_nothing(team):
    sharded, local = pair(team, include_last_offset=True)
    inputs = {
        "seen": Bags(on_device([7, 8, 7, -1]), on_device([0, 1, 1, 4])),
        "who": on_device([[1]]),
    }
    outputs = sharded.eval()(inputs)
    assert_close(outputs, local.eval()(inputs))
    assert outputs["seen"].requires_grad == team.accumulate
    if team.accumulate:
        step_on(sharded, loss_of(outputs))
    assert [*map(len, sharded.tables.values())] == [0, 0, 0]


@on_each_group
def accumulation_makes_one_update_or_none_on_any_rank(team):
    sharded, local = pair(team)
    for _ in range(2):
        train_both(team, sharded, local, batches(2), steps=False)
        sharded.optimizer.step()
        local.optimizer.step()
    assert_is_share(team, sharded, local)

    # One rank overflows, on an id that only one rank owns.
    inputs = {"who": on_device([[team.rank]])}
    scaler = torch.amp.GradScaler(torch.device(DEVICE).type, init_scale=4)
    scaler.scale(sharded(inputs)["who"].sum() * (torch.inf if team.rank == 0 else 1)).backward()
    scaler.step(sharded.optimizer)
    scaler.update()
    assert scaler.get_scale() == 2
    assert state_of(sharded)["tables.user.steps"] == 2


@in_both_modes
def torch_compile_leaves_the_exchange_out_of_its_graphs(team):
    if team.size == 1:
        sharded, local = pair(team)
        train_both(team, torch.compile(sharded, backend="eager"), local, batches(2))
        assert_is_share(team, sharded, local)


@in_both_modes
def bad_offsets_raise_on_every_rank_and_only_for_their_batch(team):
    if not team.always_routes:
        return
    sharded, local = pair(team)
    last = team.size - 1
    offsets = on_device([0, 9 if team.rank == last else 1])
    bad = sharded.route({"who": on_device([[1]]), "seen": Bags(on_device([1, 2]), offsets)})
    train_both(team, sharded, local, batches(1))
    with pytest.raises(ValueError, match=rf"on rank {last}, the offsets of features\[1\]"):
        sharded(bad)
    train_both(team, sharded, local, batches(1))
    assert_is_share(team, sharded, local)


@in_both_modes
def misuse_is_named(team):
    sharded, _ = pair(team)
    inputs = inputs_of(random_batch())
    with pytest.raises(ValueError, match="no feature"):
        sharded({})
    with pytest.raises(ValueError, match="name no bag"):
        sharded({"who": Bags(on_device([1]), on_device([]))})
    with pytest.raises(ValueError, match="another module"):
        pair(team)[0](sharded.route(inputs))
    with torch.no_grad():
        routed = sharded.route(inputs)
    with pytest.raises(ValueError, match="cannot train"):
        sharded(routed)
    with pytest.raises(TypeError, match="cannot be pickled"):
        copy.deepcopy(sharded)
    if team.size > 1:
        with pytest.raises(RuntimeError, match="only one is training"):
            sharded.train(team.rank != 1)(inputs)
        with pytest.raises(ValueError, match="differ in their tables"):
            team.bags({"a": TableConfig(10, 1 + team.rank)})
