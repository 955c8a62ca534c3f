"""state_dict, pickling and copying."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from support import DIM, assert_close, assert_equal, make_bag, random_bags, rows_of, step_on, train
from torch import nn

import emberkv
from emberkv.torch import EmbeddingBag


def crowded_bag(device, capacity=10, dim=DIM, **options):
    """It grows, evicts and counts admissions, so that every part of its state matters."""
    defaults = {
        "max_capacity": 20,
        "optimizer": emberkv.Adam(lr=0.1),
        "admit_after": 2,
        "admission_counters": 256,
    }
    return EmbeddingBag(capacity, dim, device=device, **(defaults | options))


def trained(module, steps=15):
    train(module, [random_bags(module.table.device, ids=12) for _ in range(steps)])
    module.optimizer.param_groups[0]["lr"] = 0.03
    return module


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def assert_train_alike(first, second):
    batches = [random_bags(first.table.device, ids=12) for _ in range(15)]
    train(first, batches)
    train(second, batches)
    assert_equal(first.state_dict(), second.state_dict())
    assert_equal(rows_of(first), rows_of(second))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"policy": "lfu", "optimizer": emberkv.Ftrl(lr=0.1)},
        {"dtype": torch.bfloat16, "optimizer": emberkv.RowwiseAdagrad(lr=0.1)},
        {"optimizer": emberkv.SGD(lr=0.1), "accumulate": False, "seed": 2**64 - 1},
    ],
)
def test_training_continues_as_if_never_stopped(device, options):
    original = trained(crowded_bag(device, **options))
    restored = trained(crowded_bag(device, **options), steps=1)
    table = restored.table
    restored.optimizer.param_groups[0]["lr"] = 9
    nn.Sequential(restored).load_state_dict(through_a_file(nn.Sequential(original).state_dict()))
    assert restored.optimizer.param_groups[0]["lr"] == 0.03
    assert_train_alike(original, restored)
    assert original.table.statistics().evictions > 0
    assert_equal(table.export(), original.table.export())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_trains_alike_and_on_its_own(device, accumulate, duplicate):
    original = trained(crowded_bag(device, accumulate=accumulate))
    twin = duplicate(original)
    assert twin.accumulate == accumulate
    assert_train_alike(original, twin)
    before = original.state_dict()
    trained(twin).optimizer.param_groups[0]["lr"] = 5
    assert twin.state_dict()["tables.table.lr"] == 5
    assert_equal(original.state_dict(), before)


def test_custom_scores_are_restored(device):
    original, restored = make_bag(device, policy="custom"), make_bag(device, policy="custom")
    ids = torch.tensor([[4, 5]], device=device)
    step_on(original, original(ids, scores=ids * 100).sum())
    restored.load_state_dict(original.state_dict())
    assert restored.table.export()[2].tolist() == [400, 500]


def test_a_scheduler_resumes_from_the_optimizers_state():
    original, restored = make_bag("cpu"), make_bag("cpu")
    torch.optim.lr_scheduler.StepLR(original.optimizer, 1, gamma=0.5).step()
    restored.optimizer.load_state_dict(through_a_file(original.optimizer.state_dict()))
    assert restored.optimizer.param_groups[0]["initial_lr"] == 0.1
    assert restored.state_dict()["tables.table.lr"] == 0.05


def test_state_crosses_devices(gpu):
    on_cpu, on_gpu = trained(crowded_bag("cpu")), crowded_bag(gpu)
    on_gpu.load_state_dict({name: t.to(gpu) for name, t in on_cpu.state_dict().items()})
    assert_equal(on_gpu.state_dict(), on_cpu.state_dict(), check_device=False)
    on_cpu.load_state_dict(trained(on_gpu).state_dict())
    assert_close(rows_of(on_cpu), rows_of(on_gpu).cpu())


def test_a_pickled_module_follows_map_location(gpu, tmp_path):
    module = trained(crowded_bag(gpu))
    torch.save(module, tmp_path / "module.pt")
    loaded = torch.load(tmp_path / "module.pt", map_location="cpu", weights_only=False)
    assert_close(rows_of(loaded), rows_of(module).cpu())


def test_a_model_moves_between_devices(gpu, accumulate):
    stays = trained(crowded_bag("cpu", accumulate=accumulate))
    moves = copy.deepcopy(stays)
    table = moves.table
    batches = [random_bags("cpu", ids=12) for _ in range(5)]
    train(stays, batches)
    train(moves.to(gpu), [(ids.to(gpu), offsets.to(gpu)) for ids, offsets in batches])
    assert table.device == "cuda:0"
    assert_close(rows_of(moves.cpu()), rows_of(stays))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dim": DIM + 1}, "rows must have shape"),
        ({"dtype": torch.float16}, "rows must have dtype float16"),
        ({"optimizer": emberkv.Ftrl()}, "optimizer is Adam, but this table's is Ftrl"),
        ({"policy": "lfu"}, "policy is lru, but this table's is lfu"),
        ({"max_capacity": 10}, "keys has 20 ids, but this table holds at most 10"),
        ({"admission_counters": 512}, "admission_counts must have shape"),
    ],
)
def test_the_state_of_another_kind_of_table_is_refused(device, options, message):
    target = trained(crowded_bag(device, **options))
    before = target.state_dict()
    with pytest.raises(RuntimeError, match=message):
        target.load_state_dict(trained(crowded_bag(device)).state_dict())
    assert_equal(target.state_dict(), before)


@pytest.mark.parametrize(
    ("entry", "damage", "message"),
    [
        ("format", lambda t: t + 1, "format is 2"),
        ("tables.table.keys", torch.zeros_like, "more than once"),
        ("tables.table.scores", lambda t: t[1:], "scores must have shape"),
        ("tables.table.lr", torch.neg, "lr must be"),
        ("tables.table.clock", torch.zeros_like, "clock is 0"),
        ("tables.table.rows", lambda t: None, "cannot be loaded without tables.table.rows"),
    ],
)
def test_damaged_state_is_refused(entry, damage, message):
    target = trained(crowded_bag("cpu"))
    before, state = target.state_dict(), trained(crowded_bag("cpu")).state_dict()
    state[entry] = damage(state[entry])
    with pytest.raises(RuntimeError, match=message):
        target.load_state_dict({k: t for k, t in state.items() if t is not None}, strict=False)
    assert_equal(target.state_dict(), before)


def test_format_1_still_opens(device):
    """The file is never made again. It holds such a module's state, and rows_of() that module."""
    saved = torch.load(Path(__file__).with_name("state_format_1.pt"), weights_only=True)
    module = crowded_bag(device)
    module.load_state_dict(saved["state"])
    assert len(module.table) == 20
    assert_close(rows_of(module).cpu(), saved["rows"])


def test_counts_are_not_halved_while_they_are_restored(device, monkeypatch):
    monkeypatch.setattr("emberkv._hash_table._PAGE_ELEMENTS", 2 * (DIM + 4))
    module = emberkv.torch.Embedding(10, DIM, policy="lfu", device=device)
    train(module, [(torch.arange(10, device=device).repeat(16)[:155],)])
    saved = module.state_dict()
    assert saved["tables.table.scores"].sum() == 155  # 160 uses would halve them.
    module.load_state_dict(saved)
    assert_equal(module.state_dict(), saved)


def test_a_table_that_cannot_grow_leaves_the_contents_of_the_others(monkeypatch):
    def collection(capacity):
        config = emberkv.torch.TableConfig(capacity, DIM, max_capacity=20)
        return emberkv.torch.EmbeddingBagCollection({"a": config, "b": config})

    def out_of_memory(capacity):
        raise MemoryError

    module = collection(10)
    step_on(module, module({"a": torch.tensor([[7]])})["a"].sum())
    before = module.state_dict()
    monkeypatch.setattr(module.tables["b"], "reserve", out_of_memory)
    with pytest.raises(MemoryError):
        module.load_state_dict(collection(20).state_dict())
    grown = {"tables.a.capacity": torch.tensor(20)}  # No table ever shrinks.
    assert_equal(module.state_dict(), before | grown)
