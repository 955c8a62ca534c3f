"""The ages that a load brings, and those of the uses after it."""

import copy

import pytest
import torch
from aging import AGING, DAY, HOUR, TODAY, aged, keys_of, room, train_on
from stores import DictStore

import emberkv
from emberkv.torch import Embedding


def test_ages_survive_every_way_of_saving(device, tmp_path):
    module = aged(device, policy="lfu")
    module.save(tmp_path)
    from_state = Embedding(10, 2, policy="lfu", track_age=True, device=device)
    from_state.load_state_dict(module.state_dict())
    for twin in (Embedding.load(tmp_path, device=device), from_state, copy.deepcopy(module).cpu()):
        assert [twin.table.expire(age) for age in (31 * DAY, DAY, 0)] == [0, 1, 1]


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("policy", ["lfu", "epoch_lru"])
@pytest.mark.parametrize("merge", [False, True])
def test_a_load_makes_no_key_older_than_it_is(device, tmp_path, policy, merge, stored):
    now, month = 1_800_000_000, 30 * 86_400

    def table(first, epoch, track_age=True, **options):
        made = emberkv.HashTable(
            policy=policy, track_age=track_age, device=device, dim=1, **options
        )
        if epoch:
            made.set_epoch(epoch)
        for key in range(first, first + 5):
            made.insert_or_assign([key], [[1.0]])
        return made

    for own, saved, tracked, expired in [
        (now, 0, True, 0),
        (now, 0, False, 0),
        (0, now, True, 0),
        (now, now - 2 * month, True, 5),
    ]:
        table(0, saved, tracked, capacity=20).save(tmp_path)
        loaded = table(
            10, own, **{"capacity": 2, "store": DictStore()} if stored else {"capacity": 20}
        )
        loaded.load_from(tmp_path, merge=merge)
        loaded.insert_or_assign([99], [[1.0]])
        loaded.set_epoch(now + 1)
        assert loaded.expire(month) == expired


def resumed(device, folder, stored, policy="lru"):
    """The table of aged(), after a load and steps on ids 2 and 4. It has not been told the time."""
    aged(device, policy=policy).save(folder)
    options = {"capacity": 1, "store": DictStore()} if stored else {}
    module = Embedding.load(folder, device=device, **options)
    train_on(module, 2)
    train_on(module, 4)
    return module


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("policy", ["lru", "lfu"])
def test_ids_trained_after_an_old_checkpoints_load_are_not_as_old_as_it(
    device, tmp_path, policy, stored
):
    module = resumed(device, tmp_path / "old", stored, policy)
    module.save(tmp_path / "new")
    for each in (module, Embedding.load(tmp_path / "new", device=device, capacity=10)):
        assert each.table.expire(DAY) == 1
        each.table.set_epoch(TODAY + 40 * DAY)
        assert each.table.expire(30 * DAY) == 1
        assert keys_of(each) == [2, 4]
        each.table.set_epoch(TODAY + 71 * DAY)
        assert each.table.expire(30 * DAY) == 2


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("resumes", [1, 2])
def test_a_resumed_run_whose_epochs_keep_their_beat_has_the_ages_of_an_unbroken_one(
    device, tmp_path, stored, resumes
):
    unbroken = aged(device)
    train_on(unbroken, 2, 4)
    broken = resumed(device, tmp_path / "first", stored)
    if resumes == 2:
        broken.save(tmp_path / "second")
        broken = Embedding.load(tmp_path / "second", device=device, capacity=10)
    for module in (unbroken, broken):
        module.table.set_epoch(TODAY + DAY)
        assert [module.table.expire(age) for age in (DAY, DAY - 1)] == [1, 3]


@pytest.mark.parametrize("pause", [1, HOUR, 2 * HOUR, 30 * DAY])
def test_no_pause_expires_an_id_that_was_trained_after_it(device, tmp_path, pause):
    module = resumed(device, tmp_path, stored=False)
    module.table.set_epoch(TODAY + pause)
    module.table.expire(0)
    assert keys_of(module) == [2, 4]


def test_a_job_that_runs_at_regular_times_has_no_beat_to_keep(device, tmp_path):
    aged(device).save(tmp_path)
    for month in (1, 2, 3):
        module = Embedding.load(tmp_path, device=device)
        train_on(module, 10 + month)
        module.table.set_epoch(TODAY + month * 30 * DAY)
        module.table.expire(DAY)
        assert keys_of(module) == [10 + month]
        module.save(tmp_path)


@pytest.mark.parametrize("aging", AGING, ids=str)
def test_counted_epochs_resume_exactly_from_0(device, tmp_path, aging):
    unbroken = emberkv.HashTable(10, 1, device=device, **aging)
    unbroken.insert_or_assign([1], [[1.0]])
    unbroken.save(tmp_path)
    for table in (unbroken, emberkv.HashTable.load(tmp_path, device=device)):
        table.insert_or_assign([2], [[1.0]])
        table.set_epoch(5)
        assert [table.expire(age) for age in (5, 4)] == [0, 2]


@pytest.mark.parametrize(
    ("aging", "day", "is_told"),
    [(AGING[0], 1, False), (AGING[0], 1, True), *((aging, DAY, True) for aging in AGING)],
)
def test_an_old_state_does_not_date_the_uses_after_its_load(device, aging, day, is_told):
    def module_with(id, epoch):
        module = Embedding(10, 2, optimizer=emberkv.SGD(), device=device, **aging)
        module.table.set_epoch(epoch)
        train_on(module, id)
        return module

    module = module_with(1, 20_500 * day if is_told else 0)
    module.load_state_dict(module_with(2, 20_410 * day).state_dict())
    train_on(module, 3)
    module.table.set_epoch(20_501 * day)
    module.table.expire(30 * day)
    assert keys_of(module) == [3]


@pytest.mark.parametrize("aging", AGING, ids=str)
def test_a_merge_leaves_a_key_its_later_epoch(device, tmp_path, aging):
    table = emberkv.HashTable(10, 1, device=device, **aging)
    table.set_epoch(100)
    table.insert_or_assign([1, 2], [[1.0], [1.0]])
    table.save(tmp_path)
    table.set_epoch(140)
    table.insert_or_assign([2], [[2.0]])
    table.load_from(tmp_path, merge=True)
    table.expire(30)
    assert [each.tolist() for each in table.export()[:2]] == [[2], [[1.0]]]


def test_a_long_count_of_steps_resumes_exactly_from_a_delta(device, tmp_path):
    options = {"optimizer": emberkv.SGD(), "track_age": True, "track_changes": True}
    unbroken = Embedding(10, 2, device=device, **options)
    train_on(unbroken, 1)
    unbroken.save(tmp_path / "full")
    for step in range(5000, 20_001, 5000):
        unbroken.table.set_epoch(step)
    unbroken.save_delta(tmp_path / "delta")
    resumed = Embedding.load(tmp_path / "full", device=device)
    resumed.load_from(tmp_path / "delta")
    for module in (unbroken, resumed):
        train_on(module, 2)
        module.table.set_epoch(25_000)
        assert [module.table.expire(age) for age in (24_999, 5000, 4999)] == [1, 0, 1]


def test_a_merge_leaves_an_id_its_later_use_while_the_time_is_unknown(device, tmp_path):
    module = resumed(device, tmp_path, stored=False)
    module.load_from(tmp_path, merge=True)
    module.table.set_epoch(TODAY + 40 * DAY)
    module.table.expire(30 * DAY)
    assert keys_of(module) == [2, 4]


UNITS = {"days of a run": (500, 1), "days": (TODAY // DAY, 1), "seconds": (TODAY, DAY)}
EPOCH_POLICIES = [{"policy": "epoch_lru"}, {"policy": "epoch_lfu"}]
ALL_AGING = [*AGING, {"policy": "epoch_lfu"}]


def trained_at(device, epochs, **options):
    """Its ids count from 1, and each was trained in one of the epochs."""
    module = Embedding(dim=2, optimizer=emberkv.SGD(), device=device, **{"capacity": 100} | options)
    for id, epoch in enumerate(epochs, 1):
        module.table.set_epoch(epoch)
        train_on(module, id)
    return module


@pytest.mark.parametrize("route", ["plain", "stored", "saved before", "saved after", "moved"])
@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize("aging", ALL_AGING, ids=str)
def test_a_load_does_not_take_todays_date_from_the_uses_after_it(device, aging, unit, route):
    today, day = UNITS[unit]
    old = trained_at(device, [today - 180 * day, today - 90 * day], **aging)
    old.table.erase([2])
    module = trained_at(device, [today], **aging, **room(route in ("stored", "moved"), 1))
    module.load_state_dict(old.state_dict())
    module = copy.deepcopy(module) if route == "saved before" else module
    train_on(module, 7)
    train_on(module, 8)
    module = copy.deepcopy(module) if route == "saved after" else module
    module = module.cpu() if route == "moved" else module
    for days, kept in ((0, [7, 8]), (30, [7, 8]), (31, [])):
        module.table.set_epoch(today + days * day)
        module.table.expire(30 * day)
        assert keys_of(module) == kept


@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize("moves", [False, True])
def test_tables_that_are_made_anew_keep_todays_date(device, unit, moves):
    """They are for a move, and for a load that brings the state of another optimizer."""
    today, day = UNITS[unit]
    module = Embedding(10, 2, track_age=True, device=device)
    module.table.set_epoch(today)
    module(torch.tensor([1], device=device)).sum().backward()
    torch.optim.Adam(module.parameters()).step()
    module = module.cpu() if moves else module
    module.load_state_dict(
        trained_at("cpu", [today - 90 * day], track_age=True, capacity=10).state_dict()
    )
    train_on(module, 7)
    module.table.set_epoch(today + day)
    module.table.expire(30 * day)
    assert keys_of(module) == [7]


@pytest.mark.parametrize("first", [100, 20_000])
@pytest.mark.parametrize("aging", ALL_AGING, ids=str)
def test_a_run_that_goes_back_with_a_load_has_the_ages_of_that_time(device, aging, first):
    module = trained_at(device, [first, first + 7], **aging)
    best = module.state_dict()
    module.table.set_epoch(first + 90)
    module.load_state_dict(best)
    train_on(module, 3)
    module.table.set_epoch(first + 10)
    assert [module.table.expire(age) for age in (10, 3, 2)] == [0, 1, 2]


@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize("aging", ALL_AGING, ids=str)
def test_a_daily_job_may_set_the_date_before_its_load(device, tmp_path, aging, unit):
    today, day = UNITS[unit]
    trained_at(device, [today], **aging).save(tmp_path)
    for days in range(1, 6):
        module = trained_at(device, [], **aging)
        module.table.set_epoch(today + days * day)
        module.load_from(tmp_path)
        train_on(module, 1 + days)
        module.table.expire(2 * day)
        module.save(tmp_path)
    assert keys_of(module) == [4, 5, 6]


@pytest.mark.parametrize("tracks_later", [False, True])
@pytest.mark.parametrize("aging", EPOCH_POLICIES, ids=str)
def test_uses_after_a_long_pause_keep_their_date_through_many_loads(
    device, aging, tracks_later, tmp_path
):
    trained_at(device, [TODAY - 100 * DAY, TODAY - 90 * DAY], **aging).save(tmp_path)
    for days in range(32):
        module = Embedding.load(tmp_path, device=device, track_age=tracks_later and days > 5)
        train_on(module, 10 if days == 0 else 11)
        module.table.set_epoch(TODAY + days * DAY)
        module.table.expire(30 * DAY)
        # Counts cannot tell id 2, of the checkpoint's last epoch, from those used after the load.
        of_pause = [10] if aging["policy"] == "epoch_lru" else [2, 10]
        assert keys_of(module) == of_pause * (days <= 30) + [11] * (days > 0)
        module.save(tmp_path)


@pytest.mark.parametrize("aging", ALL_AGING, ids=str)
def test_a_load_alone_makes_no_key_younger(device, aging):
    module = copy.deepcopy(trained_at(device, [TODAY - 90 * DAY], **aging))
    module.table.set_epoch(TODAY)
    assert module.table.expire(30 * DAY) == 1


@pytest.mark.parametrize("aging", ALL_AGING, ids=str)
def test_a_frozen_table_keeps_the_ids_that_it_read_after_a_load(device, aging):
    module = copy.deepcopy(trained_at(device, [TODAY - 99 * DAY] * 2 + [TODAY - 90 * DAY], **aging))
    module.requires_grad_(False)(torch.tensor([1, 3], device=device))
    module.table.set_epoch(TODAY)
    module.table.expire(30 * DAY)
    assert keys_of(module) == [1, 3]


@pytest.mark.parametrize("is_told", [False, True])
@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("unit", ["days", "seconds"])
@pytest.mark.parametrize("aging", ALL_AGING, ids=str)
def test_a_late_delta_does_not_age_the_ids_that_its_follower_reads(
    device, tmp_path, aging, unit, stored, is_told
):
    today, day = UNITS[unit]
    trainer = trained_at(
        device, [today - 12 * day] * 3 + [today - 10 * day], track_changes=True, **aging
    )
    trainer.save(tmp_path / "full")
    trainer.table.set_epoch(today - 9 * day)
    train_on(trainer, 1, 3, 4)
    trainer.save_delta(tmp_path / "delta")
    follower = Embedding.load(tmp_path / "full", device=device, **room(stored, 1))
    if is_told:
        follower.table.set_epoch(today)
    follower.requires_grad_(False)(torch.tensor([1, 2, 4], device=device))
    follower.load_from(tmp_path / "delta")
    follower.table.set_epoch(today)
    follower.table.expire(3 * day)
    assert keys_of(follower) == [1, 2, 4]
