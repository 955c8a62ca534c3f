"""When rows count as used that came without their ages, or before the first date."""

import numpy as np
import pytest
import torch
from aging import AGING, DAY, HOUR, TODAY, room, train_on
from stores import DictStore

import emberkv
from emberkv.torch import Embedding


def test_a_load_can_begin_to_track_ages_and_loses_no_key(tmp_path):
    table = emberkv.HashTable(10, 1, policy="lfu")
    table.insert_or_assign(np.arange(3), np.ones((3, 1), np.float32))
    with pytest.raises(ValueError, match="track_age"):
        table.expire(0)
    table.save(tmp_path)
    table = emberkv.HashTable.load(tmp_path, track_age=True)
    table.set_epoch(TODAY)
    assert table.expire(DAY) == 0
    table.set_epoch(TODAY + 2 * DAY)
    assert table.expire(DAY) == 3


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("policy", ["epoch_lru", "epoch_lfu"])
def test_keys_of_epoch_0_age_from_the_first_time_also_after_a_load(
    device, tmp_path, policy, stored
):
    table = emberkv.HashTable(dim=1, policy=policy, device=device, **room(stored, 1))
    for key in range(3):
        table.insert_or_assign([key], [[1.0]])
    table.set_epoch(TODAY)
    table.set_epoch(TODAY + DAY)
    table.save(tmp_path)
    for each in (table, emberkv.HashTable.load(tmp_path, device=device, capacity=10)):
        assert [each.expire(age) for age in (DAY, DAY - 1)] == [0, 3]


def assert_all_count_as_used_at(table, epoch):
    size = len(table)
    for age, expired in ((0, 0), (30, 0), (31, size)):
        table.set_epoch(epoch + age)
        assert table.expire(min(age, 30)) == expired


@pytest.mark.parametrize("first", [1, TODAY // DAY, TODAY])
@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("aging", AGING, ids=str)
def test_pretrained_rows_get_the_first_epoch_whatever_it_counts(
    device, tmp_path, aging, stored, first
):
    def options():
        return {"optimizer": emberkv.SGD(), **room(stored, 2), **aging}

    twin = torch.nn.Embedding(5, 2, device=device)
    pretrained = Embedding.from_pretrained(twin.weight.detach(), freeze=False, **options())
    from_state = Embedding(dim=2, device=device, **options())
    from_state.load_state_dict(twin.state_dict())
    train_on(pretrained, 1, 7)
    pretrained.save(tmp_path)
    for module in (pretrained, from_state, Embedding.load(tmp_path, device=device, capacity=10)):
        assert_all_count_as_used_at(module.table, first)


@pytest.mark.parametrize("own", [0, 20_400])
@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize("stored", [False, True])
def test_rows_saved_without_ages_are_as_young_as_their_load(device, tmp_path, stored, merge, own):
    once_aged = emberkv.HashTable(10, 1, track_age=True)
    once_aged.set_epoch(20_000)
    once_aged.insert_or_assign(np.arange(5), np.ones((5, 1), np.float32))
    once_aged.save(tmp_path / "with")
    emberkv.HashTable.load(tmp_path / "with", track_age=False).save(tmp_path / "without")
    table = emberkv.HashTable(dim=1, track_age=True, device=device, **room(stored, 2))
    table.set_epoch(own)
    table.load_from(tmp_path / "without", merge=merge)
    assert len(table) == 5
    assert_all_count_as_used_at(table, 20_400)


@pytest.mark.parametrize("today", [TODAY // DAY, TODAY // HOUR, TODAY])
@pytest.mark.parametrize("route", ["kept", "loaded", "merged", "merged into"])
@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("aging", AGING, ids=str)
def test_keys_from_before_the_first_date_get_it(device, tmp_path, aging, stored, route, today):
    def table_with(*keys, epoch=None):
        table = emberkv.HashTable(dim=1, device=device, **room(stored, 1), **aging)
        if epoch is not None:
            table.set_epoch(epoch)
        for key in keys:
            table.insert_or_assign([key], [[1.0]])
        return table

    table, other = table_with(1, 2, 3), table_with(4, epoch=today)
    if route == "merged into":
        table, other = other, table
    if route != "kept":
        (table if route == "loaded" else other).save(tmp_path)
        table.load_from(tmp_path, merge=route != "loaded")
    assert_all_count_as_used_at(table, today)


@pytest.mark.parametrize("today", [500, TODAY // DAY, TODAY])
@pytest.mark.parametrize("aging", AGING, ids=str)
def test_pretrained_rows_do_not_get_the_epoch_of_an_old_checkpoint(device, tmp_path, aging, today):
    old = Embedding(10, 2, device=device, **aging)
    old.table.set_epoch(today - 90)
    old.save(tmp_path)
    module = Embedding.load(tmp_path, device=device)
    module.load_state_dict(torch.nn.Embedding(5, 2).state_dict())
    assert_all_count_as_used_at(module.table, today)


@pytest.mark.parametrize("aging", AGING, ids=str)
def test_a_daily_merge_does_not_renew_pretrained_rows(device, tmp_path, aging):
    weight = torch.ones(5, 2, device=device)
    Embedding.from_pretrained(weight, capacity=10, **aging).save(tmp_path)
    expired = []
    for day in range(4):
        module = Embedding(10, 2, device=device, **aging)
        module.load_from(tmp_path, merge=True)
        module.table.set_epoch(TODAY + day * DAY)
        expired.append(module.table.expire(2 * DAY))
        module.save(tmp_path)
    assert expired == [0, 0, 0, 5]


@pytest.mark.parametrize("moves_first", [False, True])
@pytest.mark.parametrize("aging", AGING, ids=str)
def test_a_table_that_takes_over_a_store_knows_which_rows_are_undated(gpu, aging, moves_first):
    weight = torch.ones(5, 2, device=gpu)
    module = Embedding.from_pretrained(weight, capacity=1, store=DictStore(), **aging)
    if not moves_first:
        module.table.set_epoch(500)
    assert_all_count_as_used_at(module.cpu().table, 500)


def test_stored_rows_can_be_dated_by_a_count_and_then_by_a_time(device):
    options = {"capacity": 1, "store": DictStore(), "track_age": True}
    table = Embedding.from_pretrained(torch.ones(5, 2, device=device), **options).table
    table.set_epoch(7)
    assert_all_count_as_used_at(table, TODAY)
