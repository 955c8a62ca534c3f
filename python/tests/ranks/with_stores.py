"""Sharded tables over stores."""

from dataclasses import replace

import torch.distributed as dist
from harness import DEVICE, FOLDER, Team, in_both_modes, on_all_ranks
from model import FEATURES, MODES, TABLES, batches, inputs_of, loss_of, own_samples, step_on
from stores import assert_same_rows

import emberkv
from emberkv.torch import EmbeddingBagCollection


def train(team, module, some):
    inputs = [inputs_of(batch, own_samples(team, step)) for step, batch in enumerate(some)]
    coming = module.route(inputs[0])
    for later in [*inputs[1:], None]:
        current, coming = coming, later and module.route(later)
        step_on(module, loss_of(module(current), team))


@in_both_modes
def small_tables_over_stores_train_and_resume_as_roomy_ones_do(team):
    folder = FOLDER / f"stores-{team.size}-{team.always_routes}-{team.accumulate}"
    store = emberkv.DiskStore(folder / "store", cache_bytes=1 << 20)
    tables = {name: replace(each, capacity=8, store=store) for name, each in TABLES.items()}
    small, roomy = (team.bags(each, FEATURES, mode=MODES, seed=5) for each in (tables, TABLES))
    first, second = batches(6, ids=1000), batches(3, ids=1000)
    for module in (small, roomy):
        train(team, module, first)
    assert small.tables["item"].statistics().store.hits > 0
    assert_same_rows(small, roomy)

    small.save(folder / "small")
    roomy.save(folder / "roomy")
    local = [
        EmbeddingBagCollection.load(folder / each, device=DEVICE) for each in ("small", "roomy")
    ]
    assert_same_rows(*local)
    train(team, small, second)
    del small, module
    resumed = team.load(folder / "small", store=store)
    for module in (resumed, roomy):
        train(team, module, second)
    assert_same_rows(resumed, roomy)
    dist.barrier(team.group)


@on_all_ranks
def one_folder_serves_as_ranks_come_and_go():
    everyone, folder = dist.get_world_size(), FOLDER / "elastic"
    store = emberkv.DiskStore(folder / "store", cache_bytes=1 << 20)
    tables = {name: replace(each, capacity=8, store=store) for name, each in TABLES.items()}
    for run, team in enumerate(map(Team, (everyone, 1, everyone))):
        some = batches(2)
        if team.has_me:
            if run == 0:
                module = team.bags(tables, FEATURES, mode=MODES)
            else:
                module = team.load(folder / "saved", store=store)
            train(team, module, some)
            module.save(folder / "saved")
            del module
        dist.barrier()
    assert len(EmbeddingBagCollection.load(folder / "saved").tables["item"]) > 50
