"""state_dict, pickling and copying."""

import copy
import io
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from archives import COLUMNS, COUNTS, ENTRY, state_of, unpacked
from support import DIM, assert_close, assert_equal, make_bag, random_bags, rows_of, step_on, train
from torch import nn

import emberkv
from emberkv.torch import EmbeddingBag, TableConfig
from emberkv.torch._saving.in_memory import move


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
    assert_equal(state_of(first), state_of(second))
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
    assert restored.optimizer.param_groups[0]["lr"] == state_of(restored)["tables.table.lr"] == 9
    restored.optimizer.load_state_dict(through_a_file(original.optimizer.state_dict()))
    assert_train_alike(original, restored)
    assert original.table.statistics().evictions > 0
    assert_equal(table.export(), original.table.export())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_trains_alike_and_on_its_own(device, accumulate, duplicate):
    original = trained(crowded_bag(device, accumulate=accumulate))
    twin = duplicate(original)
    assert twin.accumulate == accumulate
    assert_train_alike(original, twin)
    before = state_of(original)
    trained(twin).optimizer.param_groups[0]["lr"] = 5
    assert state_of(twin)["tables.table.lr"] == 5
    assert_equal(state_of(original), before)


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
    assert state_of(restored)["tables.table.lr"] == 0.05


def test_state_crosses_devices(gpu):
    on_cpu, on_gpu = trained(crowded_bag("cpu")), crowded_bag(gpu)
    on_gpu.load_state_dict({name: t.to(gpu) for name, t in on_cpu.state_dict().items()})
    on_gpu.optimizer.load_state_dict(on_cpu.optimizer.state_dict())
    assert_equal(state_of(on_gpu), state_of(on_cpu), check_device=False)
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
        ({"dim": DIM + 1}, "has dim 6, but the table to load has 7"),
        ({"dtype": torch.float16}, "has type float32, but the table to load has float16"),
        ({"optimizer": emberkv.Ftrl()}, "has optimizer adam, but the table to load has ftrl"),
        ({"policy": "lfu"}, "has policy lru, but the table to load has lfu"),
        ({"max_capacity": 10}, "needs room for 20 keys, but the table to load holds 10"),
        ({"admission_counters": 512}, "has 256 admission counters, and this one 512"),
    ],
)
def test_the_state_of_another_kind_of_table_is_refused(device, options, message):
    target = trained(crowded_bag(device, **options))
    before = state_of(target)
    with pytest.raises(RuntimeError, match=message):
        target.load_state_dict(trained(crowded_bag(device)).state_dict())
    assert_equal(state_of(target), before)


def test_another_initial_accumulator_is_refused():
    def bag(start):
        return crowded_bag("cpu", optimizer=emberkv.Adagrad(initial_accumulator=start))

    with pytest.raises(RuntimeError, match="initial_accumulator"):
        bag(0.5).load_state_dict(trained(bag(0.1)).state_dict())


def test_a_damaged_state_is_refused_or_has_lost_nothing():
    target, source = trained(crowded_bag("cpu")), trained(crowded_bag("cpu"))
    own, before, state = target.state_dict(), state_of(target), source.state_dict()
    archive, refused = state[ENTRY], 0
    for trial, at in enumerate(torch.randint(len(archive) - 1024, (200,))):
        damaged = archive.clone()
        damaged[at] ^= 1
        try:
            target.load_state_dict({ENTRY: damaged if trial % 4 else archive[:at]}, strict=False)
        except RuntimeError:
            refused += 1
            assert_equal(state_of(target), before)
        else:  # It was padding.
            assert_equal(state_of(target), state_of(source))
            target.load_state_dict(own)
    assert refused > 100


def test_a_later_format_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("emberkv.torch._saving.archive.FORMAT", 99)
        state = crowded_bag("cpu").state_dict()
    with pytest.raises(RuntimeError, match="format 99, which needs a newer emberkv"):
        crowded_bag("cpu").load_state_dict(state)


def open_fixture(number):
    """The files are never made again. Each holds a crowded bag's state, and rows_of() that bag."""
    return torch.load(Path(__file__).with_name(f"state_format_{number}.pt"), weights_only=True)


@pytest.mark.parametrize("number", [1, 2])
def test_every_format_opens(device, number):
    saved, module = open_fixture(number), crowded_bag(device)
    module.load_state_dict(saved["state"])
    assert len(module.table) == 20
    assert_close(rows_of(module).cpu(), saved["rows"])
    if number == 2:
        module.optimizer.param_groups[0]["lr"] = 0.03
        assert_equal(state_of(module), unpacked(saved["state"]))


def test_format_1_opens_whole(device, monkeypatch):
    monkeypatch.setattr("emberkv._entries._PAGE_ELEMENTS", 2 * (DIM + 4))
    old, module = open_fixture(1)["state"], crowded_bag(device)
    module.load_state_dict(old)
    new, order = state_of(module), old["tables.table.keys"].argsort()
    for name in COLUMNS.values():
        assert_equal(new[f"tables.table.{name}"], old[f"tables.table.{name}"][order])
    for name in COUNTS:
        assert new[f"tables.table.{name}"] == old[f"tables.table.{name}"]
    counts = old["tables.table.admission_counts"]
    assert new["tables.table.admission_counts"].flatten().sum() == counts.sum() > 0


def test_the_rows_of_format_1_get_their_ages_from_the_first_epoch(device):
    old, module = open_fixture(1)["state"], crowded_bag(device, track_age=True)
    module.load_state_dict(old)
    module.table.set_epoch(20_500)
    assert module.table.expire(0) == 0
    module.table.set_epoch(20_501)
    assert module.table.expire(0) == len(old["tables.table.keys"])


@pytest.mark.parametrize(
    ("entry", "damage", "message"),
    [
        ("format", lambda t: t + 1, "format is 2"),
        ("tables.table.keys", torch.zeros_like, "more than once"),
        ("tables.table.scores", lambda t: t[1:], "scores must have shape"),
        ("tables.table.clock", torch.zeros_like, "clock is 0"),
        ("tables.table.rows", lambda t: None, "cannot be loaded without tables.table.rows"),
    ],
)
def test_damaged_format_1_is_refused(entry, damage, message):
    target = trained(crowded_bag("cpu"))
    before, state = state_of(target), open_fixture(1)["state"]
    state[entry] = damage(state[entry])
    with pytest.raises(RuntimeError, match=message):
        target.load_state_dict({k: t for k, t in state.items() if t is not None}, strict=False)
    assert_equal(state_of(target), before)


def test_counts_are_not_halved_while_they_are_restored(device):
    module = emberkv.torch.Embedding(10, DIM, policy="lfu", device=device)
    train(module, [(torch.arange(10, device=device).repeat(16)[:155],)])
    saved = state_of(module)
    assert saved["tables.table.scores"].sum() == 155  # 160 uses would halve them.
    module.load_state_dict(module.state_dict())
    assert_equal(state_of(module), saved)


def test_a_table_that_does_not_fit_leaves_the_contents_of_the_others():
    def collection(room, ids):
        tables = {"a": TableConfig(20, DIM), "b": TableConfig(room, DIM)}
        module = emberkv.torch.EmbeddingBagCollection(tables)
        step_on(module, sum(each.sum() for each in module(dict.fromkeys("ab", ids)).values()))
        return module

    module = collection(10, torch.tensor([[77]]))
    before = state_of(module)
    with pytest.raises(RuntimeError, match="needs room for 20 keys"):
        module.load_state_dict(collection(20, torch.arange(20)[None]).state_dict())
    assert_equal(state_of(module), before)


def through_a_state_dict(module):
    fresh = emberkv.torch.Embedding(8192, 2, optimizer=emberkv.Adam(), device=module.table.device)
    fresh.load_state_dict(through_a_file(module.state_dict()))
    return fresh


def there_and_back(module):
    moved = copy.deepcopy(module)
    move(moved._engine, "cpu")  # Also from the CPU, where to() has nothing to do.
    return moved.to(module.table.device)


@pytest.mark.parametrize(
    "route",
    [through_a_state_dict, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), there_and_back],
)
def test_every_route_keeps_pins_and_evicts_as_the_original_does(device, route):
    def batches(count):
        return [(torch.randint(30_000, (500,)).to(device),) for _ in range(count)]

    original = emberkv.torch.Embedding(8192, 2, optimizer=emberkv.Adam(), device=device)
    train(original, [(pinned := torch.arange(-5, 0, device=device),)])
    original.table.pin(pinned)
    train(original, batches(30))
    original.table.expire(10)
    assert len(original.table) < 6000
    other, rest = route(original), batches(100)
    train(original, rest)
    train(other, rest)
    assert original.table.statistics().evictions > 0
    assert state_of(other)["tables.table.pinned"].tolist() == pinned.tolist()
    assert_equal(state_of(other), state_of(original))


def test_a_state_is_of_one_moment_while_another_thread_trains(device):
    def work():
        while not stop.is_set():
            step_on(module, module(ids).sum())

    options = {"optimizer": emberkv.SGD(lr=1), "initializer": emberkv.Constant(0)}
    module = emberkv.torch.Embedding(20_000, 4, device=device, **options)
    ids, stop = torch.arange(20_000, device=device), threading.Event()
    step_on(module, module(ids).sum())
    with ThreadPoolExecutor() as pool:
        trainer = pool.submit(work)
        try:
            states = [state_of(module) for _ in range(20)]
        finally:
            stop.set()
        trainer.result()
    for state in states:
        assert state["tables.table.keys"].tolist() == ids.tolist()
        assert (state["tables.table.rows"] == -state["tables.table.steps"]).all()


@pytest.mark.parametrize("when", [0, 0.3, 0.7, 1])
def test_ctrl_c_in_a_load_leaves_the_old_state_or_the_new(device, monkeypatch, when):
    def interrupt(done, total):
        if done >= when * total:
            raise KeyboardInterrupt

    target, source = trained(crowded_bag(device)), trained(crowded_bag(device))
    state, before, after = source.state_dict(), state_of(target), state_of(source)
    with monkeypatch.context() as patch:
        patch.setattr("emberkv._checkpoint.let_signals_in", interrupt)
        with pytest.raises(KeyboardInterrupt):
            target.load_state_dict(state)
    now = state_of(target)
    assert_equal(now, before if now["seed"] == before["seed"] else after)


def test_tables_too_large_for_the_host_are_refused_with_the_way_out(monkeypatch):
    def out_of_memory(*arguments):
        raise MemoryError("not enough host memory")

    monkeypatch.setattr("emberkv._core.save_to_memory", out_of_memory)
    with pytest.raises(MemoryError, match=r"too large.*save\(\) streams them"):
        crowded_bag("cpu").state_dict()
