"""Checkpoints of several ranks."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from harness import DEVICE, FOLDER, Team, in_both_modes, on_all_ranks, on_each_group, teams
from model import (
    FEATURES,
    MODES,
    TABLES,
    assert_is_share,
    inputs_of,
    loss_of,
    pair,
    random_batch,
    step_on,
    train_both,
)

import emberkv
from emberkv.torch import EmbeddingBagCollection, ShardedEmbeddingCollection, TableConfig


def savers():
    return Team(min(3, dist.get_world_size()))


def path_of(team, name):
    return FOLDER / f"{name}-{team.size}-{team.always_routes}-{team.accumulate}"


def bytes_read():
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


@on_all_ranks
def three_ranks_save_and_any_number_goes_on_training():
    before, after = ([random_batch() for _ in range(3)] for _ in range(2))
    if (team := savers()).has_me:
        sharded, local = pair(team)
        train_both(team, sharded, local, before)
        sharded.save(FOLDER / "three")
    dist.barrier()

    for team in teams():
        local = EmbeddingBagCollection(TABLES, FEATURES, mode=MODES, seed=5, device=DEVICE)
        for batch in before:
            step_on(local, loss_of(local(inputs_of(batch))))
        if team.size == 1:
            assert_is_share(team, EmbeddingBagCollection.load(FOLDER / "three"), local)
        made, existing = team.load(FOLDER / "three"), team.bags(TABLES, FEATURES, mode=MODES)
        existing.load_from(FOLDER / "three")
        assert_is_share(team, existing, local)
        train_both(team, made, local, after)
        assert_is_share(team, made, local)


@on_all_ranks
def each_rank_reads_about_its_share():
    ids = torch.arange(48_000, device=DEVICE)
    for writers in (savers(), Team(1)):
        if writers.has_me:
            sharded = writers.sequences({"table": TableConfig(60_000, 64)})
            step_on(sharded, sharded({"table": ids[writers.rank :: writers.size]})["table"].sum())
            sharded.save(FOLDER / "large")
        dist.barrier()

        whole = sum(file.stat().st_size for file in (FOLDER / "large").rglob("*.npy"))
        for team in teams():
            totals, before = [], bytes_read() if DEVICE == "cpu" else 0
            loaded = team.load(
                FOLDER / "large",
                ShardedEmbeddingCollection,
                progress=lambda done, total, totals=totals: totals.append(total),
            )
            assert 0.9 < totals[-1] / (whole / team.size) < 1.2
            if DEVICE == "cpu":  # CUDA reads files of its own.
                assert 0.9 < (bytes_read() - before) / (whole / team.size) < 1.2
            keys = loaded.tables["table"].export()[0].sort().values
            assert keys.tolist() == ids.cpu().numpy()[team.share.has(ids.cpu().numpy())].tolist()
        dist.barrier()


@on_each_group
def ranks_load_what_a_local_module_has_saved(team):
    _, local = pair(team)
    step_on(local, loss_of(local(inputs_of(random_batch()))))
    if team.rank == 0:
        local.save(path_of(team, "local"))
    dist.barrier(team.group)
    loaded = team.load(path_of(team, "local"))
    train_both(team, loaded, local, [random_batch()])
    assert_is_share(team, loaded, local)


@in_both_modes
def deltas_follow_a_full_save(team):
    tables = {name: replace(table, track_changes=True) for name, table in TABLES.items()}
    sharded, local = pair(team, tables)
    for save, name in [(sharded.save, "full"), (sharded.save_delta, "delta")]:
        train_both(team, sharded, local, [random_batch(), random_batch()])
        save(path_of(team, name))
    loaded = team.load(path_of(team, "full"), capacity=8000)
    loaded.load_from(path_of(team, "delta"))
    assert_is_share(team, loaded, local)
    assert 8000 <= loaded.tables["item"].capacity * team.size < 9000


@on_each_group
def tables_that_follow_an_optimizer_go_on_from_its_state(team):
    def train(batch):
        train_both(team, sharded, local, [batch], steps=False)
        for optimizer in optimizers:
            optimizer.step()

    tables = {name: replace(table, optimizer=None, padding_idx=0) for name, table in TABLES.items()}
    (saved, local), existing = pair(team, tables), pair(team, tables)[0]
    sharded, path, batch = saved, path_of(team, "following"), random_batch()
    optimizers = [torch.optim.Adam(each.parameters(), 0.01, eps=1e-3) for each in (saved, local)]
    train(batch)
    saved.save(path)
    existing.load_from(path)
    state = local.state_dict()
    for sharded in (existing, team.load(path)):
        local.load_state_dict(state)
        optimizers[0] = torch.optim.Adam(sharded.parameters(), 0.01, eps=1e-3)
        train(batch)
        assert_is_share(team, sharded, local)


@on_each_group
def tables_given_to_a_load_are_for_all_ranks_together(team):
    sharded, _ = pair(team)
    sharded.save(path_of(team, "empty"))
    loaded = team.load(path_of(team, "empty"), tables=TABLES)
    assert loaded.tables["item"].capacity == sharded.tables["item"].capacity


@on_each_group
def a_save_that_fails_on_one_rank_fails_on_all_and_changes_nothing(team):
    sharded, local = pair(team)
    path = path_of(team, "failing")
    train_both(team, sharded, local, [random_batch()])
    sharded.save(path)
    dist.barrier(team.group)
    files = sorted(path.rglob("*"))
    step_on(sharded, loss_of(sharded(inputs_of(random_batch()))))

    def fill_the_disk(done, total):
        if team.rank == team.size - 1:
            raise OSError("the disk is full")

    with pytest.raises(OSError, match="the disk is full"):
        sharded.save(path, progress=fill_the_disk)
    sharded.load_from(path)
    assert sorted(path.rglob("*")) == files
    assert_is_share(team, sharded, local)
    with pytest.raises(OSError, match="missing"):
        sharded.load_from(path if team.rank else FOLDER / "missing")


@on_each_group
def a_path_for_each_rank_is_refused(team):
    if team.size > 1:
        with pytest.raises(emberkv.CheckpointError, match="give them one path"):
            pair(team)[0].save(path_of(team, f"rank-{team.rank}"))
        assert not path_of(team, f"rank-{team.rank}").exists()


@on_each_group
def a_damaged_file_fails_the_load_on_all_ranks(team):
    sharded, local = pair(team)
    path = path_of(team, "damaged")
    train_both(team, sharded, local, [random_batch()])
    sharded.save(path)
    if team.rank == 0:
        file = next(path.rglob("t0-p0-*-rows.npy"))
        file.write_bytes(file.read_bytes()[:-4] + b"oops")
    with pytest.raises(emberkv.CheckpointError, match=r"t0-p0-.*rows\.npy"):
        team.load(path)
    train_both(team, sharded, local, [random_batch()])
    with pytest.raises(emberkv.CheckpointError, match=r"t0-p0-.*rows\.npy"):
        sharded.load_from(path)
    assert_is_share(team, sharded, local)


@on_each_group
def saves_in_the_background_hold_their_moment(team):
    tables = {name: replace(table, track_changes=True) for name, table in TABLES.items()}
    (sharded, local), batch = pair(team, tables), random_batch()
    train_both(team, sharded, local, [random_batch()])
    full = sharded.save_in_background(path_of(team, "behind"), metadata={"step": 1})
    train_both(team, sharded, local, [batch])
    full.wait()
    delta = sharded.save_delta_in_background(path_of(team, "behind-delta"))
    step_on(sharded, loss_of(sharded(inputs_of(batch))))
    delta.wait()
    assert emberkv.read_metadata(path_of(team, "behind")) == {"step": 1}
    loaded = team.load(path_of(team, "behind"))
    loaded.load_from(path_of(team, "behind-delta"))
    assert_is_share(team, loaded, local)


@on_all_ranks
def a_rank_that_gets_no_ids_keeps_time():
    module = ShardedEmbeddingCollection({"t": TableConfig(400, 2)}, device=DEVICE)
    for ids in [torch.tensor([1])] * 12 + [torch.arange(100, 130)]:
        step_on(module, module({"t": ids.to(DEVICE)})["t"].sum())
    module.save(FOLDER / "time")
    whole = emberkv.HashTable.load(FOLDER / "time")
    whole.expire(5)
    assert len(whole) == 31


@on_all_ranks
def a_frozen_table_keeps_the_ids_that_any_rank_reads():
    module = ShardedEmbeddingCollection({"t": TableConfig(400, 2, track_age=True)}, device=DEVICE)
    table = module.tables["t"]
    table.set_epoch(1)
    step_on(module, module({"t": torch.arange(100, device=DEVICE)})["t"].sum())
    module.requires_grad_(False)
    table.set_epoch(50)
    module({"t": torch.arange(0 if dist.get_rank() else 20, device=DEVICE)})
    table.expire(30)
    module.save(FOLDER / "frozen")
    assert sorted(emberkv.HashTable.load(FOLDER / "frozen").export()[0].tolist()) == [*range(20)]
