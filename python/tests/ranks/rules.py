"""One loop under DistributedDataParallel, on sharded modules and on their torch.nn twins."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from archives import state_of
from harness import DEVICE, FOLDER, on_each_group
from model import assert_close, pair
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import emberkv
from emberkv.torch import TableConfig

IDS, PADDING = 16, 3
SGD = partial(optim.SGD, lr=0.05)
ADAGRAD = partial(optim.Adagrad, lr=0.1, initial_accumulator_value=0.01)


def everyone():
    return torch.arange(IDS, device=DEVICE)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.top = nn.Linear(10, 1).to(DEVICE)
        self.positions = nn.Parameter(torch.rand(4).to(DEVICE))

    def forward(self, ids):
        outputs = self.embed(ids, self.positions.expand(len(ids), 4))
        return (self.top(torch.cat(outputs, dim=1)) - 1).square().sum()


class Ours(Model):
    def __init__(self, team, **options):
        super().__init__()
        table = partial(TableConfig, 8 * IDS, initializer=emberkv.Normal(std=0.5), **options)
        tables = {"sum": table(4), "mean": table(3, padding_idx=PADDING)}
        self.bags = team.bags(tables, mode={name: name for name in tables})
        self.sequences = team.sequences({"last": table(3, padding_idx=PADDING)})

    def embed(self, ids, weights):
        pooled = self.bags({"sum": (ids, None, weights), "mean": ids})
        return *pooled.values(), self.sequences({"last": ids[:, -1]})["last"]

    def tables(self):
        return self.bags.tables | self.sequences.tables

    @torch.no_grad()
    def rows(self):
        pooled = self.bags(dict.fromkeys(self.bags.tables, everyone()[:, None]))
        return pooled | self.sequences({"last": everyone()})


class Theirs(Model):
    def __init__(self, rows):
        super().__init__()
        self.sum = nn.EmbeddingBag.from_pretrained(rows["sum"], False, mode="sum")
        self.mean = nn.EmbeddingBag.from_pretrained(rows["mean"], False, padding_idx=PADDING)
        self.last = nn.Embedding.from_pretrained(rows["last"], False, PADDING)

    def embed(self, ids, weights):
        return self.sum(ids, None, weights), self.mean(ids), self.last(ids[:, -1])

    def rows(self):
        return {name: getattr(self, name).weight.detach() for name in ("sum", "mean", "last")}


def batches(team, count=3):
    """Each rank has ids and a number of samples of its own."""
    random = torch.Generator().manual_seed(team.rank)
    return torch.randint(IDS, (count, 2 + team.rank, 4), generator=random).to(DEVICE)


def assert_twins(team, loop, make_optimizer=ADAGRAD, prepare=None, tables=None, **ddp):
    """`loop` may yield what else must be the same. Returns our model."""
    ours = Ours(team, **(tables or {}))
    first, theirs = ours.rows(), Theirs(ours.rows())
    results = []
    for model in (ours, theirs):
        if prepare:
            prepare(model)
        wrapped = DistributedDataParallel(model, process_group=team.group, **ddp)
        seen = [*(loop(wrapped, make_optimizer(wrapped.parameters())) or ())]
        results.append([model.rows(), model.top.state_dict(), model.positions, seen])
    assert_close(*results)
    assert (ours.rows()["sum"] - first["sum"]).abs().max() > 1e-4
    return ours


def plain_loop(data):
    def loop(model, optimizer):
        scheduler = optim.lr_scheduler.LinearLR(optimizer)
        for ids in data:
            optimizer.zero_grad()
            model(ids).backward()
            optimizer.step()
            scheduler.step()

    return loop


@on_each_group
def only_the_step_writes(team):
    model, [ids] = Ours(team, admit_after=2, admission_counters=256), batches(team, 1)
    before = {name: tensor.clone() for name, tensor in state_of(model).items()}
    optimizer = SGD(model.parameters())
    model(ids)
    model(ids).backward()
    torch.testing.assert_close(state_of(model), before, rtol=0, atol=0)
    optimizer.zero_grad()
    optimizer.step()
    torch.testing.assert_close(state_of(model), before, rtol=0, atol=0)


@on_each_group
def the_tables_follow_the_users_optimizer_and_scheduler(team):
    assert_twins(team, plain_loop(batches(team)), SGD)
    assert_twins(team, plain_loop(batches(team)), ADAGRAD)
    every_row = [torch.cat([ids, everyone()[:, None].expand(-1, 4)]) for ids in batches(team)]
    assert_twins(team, plain_loop(every_row), partial(optim.AdamW, lr=0.05, weight_decay=0.1))


@on_each_group
def with_both_optimizers_the_gradient_is_applied_once(team):
    def loop(model, optimizer):
        for ids in batches(team):
            optimizer.zero_grad()
            model(ids).backward()
            if isinstance(model.module, Ours):
                model.module.bags.optimizer.step()
            optimizer.step()

    assert_twins(team, loop)
    assert_twins(team, loop, SGD, tables={"optimizer": emberkv.SGD(lr=0.05)})


@on_each_group
def an_overflow_on_one_rank_skips_the_step_on_all(team):
    def loop(model, optimizer, clips):
        scaler = torch.amp.GradScaler(torch.device(DEVICE).type, init_scale=1024)
        for step, ids in enumerate(batches(team)):
            optimizer.zero_grad()
            overflows = step == 1 and team.rank == team.size - 1
            scaler.scale(model(ids) * (torch.inf if overflows else 1)).backward()
            if clips:
                scaler.unscale_(optimizer)
                clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 512

    for fused, clips in [(False, False), (False, True), (True, False), (True, True)]:
        ours = assert_twins(team, partial(loop, clips=clips), partial(SGD, fused=fused))
        assert state_of(ours)["bags.tables.sum.steps"] == 2


@on_each_group
def an_overflow_in_one_owners_rows_alone_skips_the_step_on_all(team):
    for fused in (False, True):
        module = team.sequences({"t": TableConfig(8 * IDS, 2)})
        optimizer = SGD(module.parameters(), fused=fused)
        scaler = torch.amp.GradScaler(torch.device(DEVICE).type, init_scale=4)
        slopes = torch.ones(IDS, 1, device=DEVICE)
        slopes[5] = torch.inf if team.rank == 0 else 1
        scaler.scale((module({"t": everyone()})["t"] * slopes).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert (scaler.get_scale(), len(module.tables["t"])) == (2, 0)


@on_each_group
def without_a_scaler_only_the_rows_that_are_not_finite_are_skipped(team):
    module = team.sequences({"t": TableConfig(8 * IDS, 2, initializer=emberkv.Constant(0))})
    slopes = torch.ones(IDS, 1, device=DEVICE)
    slopes[5] = torch.nan if team.rank == 0 else 1
    (module({"t": everyone()})["t"] * slopes).sum().backward()
    optim.SGD(module.parameters(), lr=1).step()
    assert module({"t": everyone()})["t"][:, 0].tolist() == [-1] * 5 + [0] + [-1] * (IDS - 6)
    assert module.tables["t"].statistics().skipped_updates == team.share.has([5])[0]


@on_each_group
def clipping_goes_by_the_gradient_of_all_ranks(team):
    def loop(model, optimizer, clip):
        for ids in batches(team):
            optimizer.zero_grad()
            model(ids).backward()
            yield clip(model.parameters(), 0.5)
            optimizer.step()

    for clip in (clip_grad_norm_, partial(clip_grad_norm_, foreach=False), clip_grad_value_):
        assert_twins(team, partial(loop, clip=clip), SGD)
    by_largest = partial(loop, clip=partial(clip_grad_norm_, norm_type=torch.inf))
    if team.size == 1:
        assert_twins(team, by_largest, SGD)
    else:
        sharded, _ = pair(team, accumulate=True)
        with pytest.raises(RuntimeError, match="all of its rows"):
            sharded.anchor.norm()
        with pytest.raises(RuntimeError, match="all of its gradient"):
            assert_twins(team, by_largest, SGD)


@on_each_group
def a_rank_without_samples_or_rows_has_the_norm_too(team):
    module = team.sequences({"t": TableConfig(8 * IDS, 4)})
    module({"t": everyone()[: int(team.rank == 0)]})["t"].sum().backward()
    assert clip_grad_norm_(module.parameters(), 9).item() == pytest.approx(2 / team.size)
    module.optimizer.step()


@on_each_group
def micro_batches_make_one_update(team):
    def loop(model, optimizer, no_sync, set_to_none):
        for parts in batches(team, 9).split(3):
            for number, ids in enumerate(parts):
                with model.no_sync() if no_sync and number < 2 else nullcontext():
                    (model(ids) / 3).backward()
            yield clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad(set_to_none)

    for no_sync, set_to_none, as_view in [
        (False, True, False),
        (True, False, False),
        (False, False, True),
        (True, True, True),
    ]:
        how = partial(loop, no_sync=no_sync, set_to_none=set_to_none)
        assert_twins(team, how, gradient_as_bucket_view=as_view)


@on_each_group
def ddps_other_options_change_nothing(team):
    for option in ("gradient_as_bucket_view", "find_unused_parameters", "static_graph"):
        assert_twins(team, plain_loop(batches(team, 4)), **{option: True})


@on_each_group
def discarded_gradients_and_autograd_grad_train_nothing(team):
    def loop(model, optimizer):
        for step, (discarded, kept) in enumerate(batches(team, 4).split(2)):
            model(discarded).backward()
            optimizer.zero_grad(set_to_none=step == 0)
            model(kept).backward()
            inner = model.module
            yield torch.autograd.grad(inner(discarded), [*inner.parameters()])[0]
            optimizer.step()

    assert_twins(team, loop, SGD)


@on_each_group
def under_eval_the_rows_that_exist_train(team):
    def loop(model, optimizer):
        plain_loop([everyone()[:, None].expand(-1, 4)])(model, optimizer)
        plain_loop(batches(team))(model.eval(), optimizer)

    ours = assert_twins(team, loop)
    sizes = [*map(len, ours.tables().values())]
    plain_loop(batches(team) + IDS)(ours, ADAGRAD(ours.parameters()))
    assert [*map(len, ours.tables().values())] == sizes


@on_each_group
def a_frozen_module_or_table_stays_as_it_is(team):
    def freeze(model):
        if isinstance(model, Ours):
            model.bags.requires_grad_(False, table="mean")
            model.sequences.requires_grad_(False)
        else:
            model.mean.requires_grad_(False)
            model.last.requires_grad_(False)

    def loop(model, optimizer):
        for ids in batches(team):
            optimizer.zero_grad()
            model(ids).backward()
            yield clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()

    tables = assert_twins(team, loop, prepare=freeze).tables()
    assert len(tables["mean"]) == len(tables["last"]) == 0


@on_each_group
def weights_learn_over_a_frozen_module(team):
    ours, [ids] = Ours(team), batches(team, 1)
    theirs = Theirs(ours.rows())
    ours.bags.requires_grad_(False)
    ours.sequences.requires_grad_(False)
    for model in (ours, theirs):
        model(ids).backward()
    assert_close(ours.positions.grad, theirs.positions.grad)


@on_each_group
def each_rank_shows_the_gradient_of_the_rows_that_it_owns(team):
    def loop(model, optimizer):
        model(batches(team)[0]).backward()
        if isinstance(model.module, Ours):
            ids, sums = model.module.bags.gradient("mean")
            assert team.share.has(ids.cpu()).all()
            assert PADDING not in ids
            whole = sums.new_zeros(IDS, 3).index_copy_(0, ids, sums)
            dist.all_reduce(whole, group=team.group)
            yield whole
        else:
            yield model.module.mean.weight.grad
        optimizer.step()

    assert_twins(team, loop)


@on_each_group
def a_padding_id_is_never_inserted(team):
    tables = assert_twins(team, plain_loop([everyone().view(-1, 4)])).tables()
    present = [bool(table.contains(everyone())[PADDING]) for table in tables.values()]
    assert present == [team.share.has([PADDING])[0], False, False]


@on_each_group
def a_row_that_was_stored_for_the_padding_id_is_read_as_a_local_module_reads_it(team):
    tables = {"t": TableConfig(8 * IDS, 2, padding_idx=PADDING)}
    ids = everyone()[[PADDING, 5, PADDING]]
    sequences, bags = team.sequences(tables), team.bags(tables, mode="mean")
    for module in (sequences, bags):
        own = ids[:2][torch.from_numpy(team.share.has(ids[:2].cpu()))]
        module.tables["t"].insert_or_assign(own, own[:, None].expand(-1, 2).float())
    output = sequences({"t": ids})["t"]
    assert output[:, 0].tolist() == ids.tolist()
    assert bags({"t": ids[None]})["t"].tolist() == [[5, 5]]
    output.sum().backward()
    optim.SGD(sequences.parameters(), lr=1).step()
    assert sequences({"t": ids})["t"][:, 0].tolist() == [PADDING, 4, PADDING]


@on_each_group
def narrow_outputs_are_casts_of_the_wide_ones(team):
    tables, [ids] = {"t": TableConfig(8 * IDS, 5)}, batches(team, 1)
    narrow, wide = team.bags(tables, seed=1, output_dtype=torch.bfloat16), team.bags(tables, seed=1)
    outputs = [narrow({"t": ids})["t"], wide({"t": ids})["t"].bfloat16()]
    torch.testing.assert_close(*outputs, rtol=0, atol=0)
    for module, output in zip((narrow, wide), outputs, strict=True):
        output.square().sum().backward()
        optim.SGD(module.parameters(), lr=1).step()
    assert_close(state_of(narrow), state_of(wide))


@on_each_group
def gradients_that_nothing_applies_fail_a_save_on_all_ranks(team):
    module = team.sequences({"t": TableConfig(8 * IDS, 2)})
    module({"t": everyone()})["t"].sum().backward()
    with pytest.raises(RuntimeError, match="accumulate=False"):
        module.save(FOLDER / "neglected")
    assert not (FOLDER / "neglected").exists()
    module.optimizer.step()
