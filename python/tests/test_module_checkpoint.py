import pytest
import torch
from support import (
    DIM,
    assert_equal,
    make_bag,
    make_embedding,
    random_bags,
    rows_of,
    step_on,
    train,
)

import emberkv
from emberkv.torch import Bags, Embedding, EmbeddingBag, EmbeddingBagCollection, TableConfig

OPTIMIZERS = [
    emberkv.SGD(0.1, weight_decay=0.01),
    emberkv.Adagrad(0.1, initial_accumulator=0.1),
    emberkv.RowwiseAdagrad(0.1),
    emberkv.Adam(0.1, betas=(0.8, 0.99)),
    emberkv.AdamW(0.1),
    emberkv.Ftrl(0.1, beta=0.1, l1=0.001),
]


def batches(device, count=4):
    return [random_bags(device) for _ in range(count)]


def make_collection(device, names=("user", "item")):
    configs = {
        "user": TableConfig(20, 4, initializer=emberkv.TruncatedNormal(std=0.1), policy="lfu"),
        "item": TableConfig(30, 4, optimizer=emberkv.Adam(), dtype=torch.bfloat16),
    }
    return EmbeddingBagCollection(
        {name: configs[name] for name in names},
        {"who": "user", "seen": "item", "bought": "item"},
        mode={"who": "sum", "seen": "mean", "bought": "sum"},
        include_last_offset=True,
        device=device,
    )


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=repr)
def test_training_goes_on_as_if_it_had_never_stopped(device, accumulate, optimizer, tmp_path):
    options = {"optimizer": optimizer, "initializer": emberkv.Normal(std=0.3), "admit_after": 2}
    options["accumulate"] = accumulate
    bag = EmbeddingBag(20, DIM, mode="sum", admission_counters=4096, device=device, **options)
    train(bag, batches(device))
    bag.optimizer.param_groups[0]["lr"] = 0.1 / 3
    bag.save(tmp_path)

    existing = EmbeddingBag(20, DIM, mode="sum", admission_counters=4096, device=device, **options)
    existing.load_from(tmp_path)
    later = batches(device)
    train(bag, later)
    for other in (existing, EmbeddingBag.load(tmp_path, device=device, accumulate=accumulate)):
        assert other.config == bag.config
        train(other, later)
        assert_equal(other.state_dict(), bag.state_dict())


def test_a_collection_comes_back_with_its_features(device, tmp_path):
    def step(module):
        outputs = module({name: Bags(ids, offsets) for name in ("who", "seen", "bought")})
        step_on(module, sum(output.square().sum() for output in outputs.values()))
        return outputs

    ids, offsets = torch.arange(9, device=device), torch.tensor([0, 4, 9], device=device)
    collection = make_collection(device)
    step(collection)
    collection.save_in_background(tmp_path).wait()
    loaded = EmbeddingBagCollection.load(tmp_path, device=device)
    assert repr(loaded) == repr(collection)
    assert_equal(step(loaded), step(collection))
    assert_equal(loaded.state_dict(), collection.state_dict())

    with pytest.raises(
        emberkv.CheckpointError, match=r"\['user', 'item'\], not \['item', 'user'\]"
    ):
        make_collection(device, ("item", "user")).load_from(tmp_path)


def test_one_table_of_several_loads_alone(tmp_path):
    make_collection("cpu").save(tmp_path)
    with pytest.raises(ValueError, match="choose one with table="):
        Embedding.load(tmp_path)
    with pytest.raises(TypeError, match="give mode="):
        EmbeddingBag.load(tmp_path, table="item")
    assert EmbeddingBag.load(tmp_path, table="item", mode="sum").table.dtype == torch.bfloat16
    assert emberkv.HashTable.load(tmp_path, table="user").capacity == 20


def test_another_optimizer_must_start_afresh(device, tmp_path):
    bag = make_bag(device, optimizer=emberkv.Adam(0.1))
    train(bag, batches(device))
    bag.save(tmp_path)
    adagrad = emberkv.Adagrad(0.5)
    with pytest.raises(emberkv.CheckpointError, match="optimizer adam"):
        EmbeddingBag.load(tmp_path, optimizer=adagrad)
    loaded = EmbeddingBag.load(tmp_path, optimizer=adagrad, optimizer_state=False, device=device)
    assert_equal(rows_of(loaded), rows_of(bag))
    assert loaded.optimizer.param_groups[0]["lr"] == 0.5


def test_a_serving_table_follows_a_modules_deltas(device, accumulate, tmp_path):
    bag = make_bag(
        device, optimizer=emberkv.Adagrad(0.1), track_changes=True, accumulate=accumulate
    )
    bag.save(tmp_path / "full")
    replica = emberkv.HashTable.load(tmp_path / "full", device=device, dtype=torch.float32)
    for number in range(2):
        train(bag, batches(device))
        bag.save_delta(tmp_path / str(number))
        replica.load_from(tmp_path / str(number))
        assert_equal(replica.export(), bag.table.export())


def test_a_modules_table_saves_and_loads_as_plain_rows(device, tmp_path):
    bag, other = (make_bag(device, optimizer=emberkv.Adam(0.1)) for _ in range(2))
    train(bag, batches(device))
    bag.table.save(tmp_path)
    other.load_from(tmp_path)
    assert_equal(other.table.export(), bag.table.export())
    assert not other.state_dict()["tables.table.optimizer_state"].any()


def test_a_late_cancellation_leaves_the_module_wholly_loaded(tmp_path):
    def cancel_at_the_end(done, total):
        if done == total:
            raise KeyboardInterrupt

    saved, module = make_embedding("cpu", optimizer=emberkv.SGD(0.3)), make_embedding("cpu")
    train(saved, [(torch.arange(5),)])
    saved.save(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        module.load_from(tmp_path, progress=cancel_at_the_end)
    assert_equal(module.state_dict(), saved.state_dict())


def test_tables_given_to_a_load_must_be_the_saved_ones(tmp_path):
    tables = {"user": TableConfig(10, 2), "item": TableConfig(10, 2)}
    EmbeddingBagCollection(tables).save(tmp_path)
    with pytest.raises(emberkv.CheckpointError, match=r"not \['item', 'user'\]"):
        EmbeddingBagCollection.load(tmp_path, tables=dict(reversed(tables.items())))
    with pytest.raises(TypeError, match="in its TableConfig"):
        EmbeddingBagCollection.load(tmp_path, tables=tables, capacity=20)
    larger = EmbeddingBagCollection.load(tmp_path, tables=tables | {"item": TableConfig(20, 2)})
    assert [table.capacity for table in larger.tables.values()] == [10, 20]


def test_a_load_takes_another_rate_but_not_another_initial_accumulator(tmp_path):
    make_embedding("cpu", optimizer=emberkv.Adagrad(0.1, initial_accumulator=2)).save(tmp_path)
    slower = Embedding.load(tmp_path, optimizer=emberkv.Adagrad(0.001, initial_accumulator=2))
    assert slower.state_dict()["tables.table.lr"] == 0.001
    with pytest.raises(emberkv.CheckpointError, match="initial_accumulator 2"):
        Embedding.load(tmp_path, optimizer=emberkv.Adagrad(0.1))


def test_one_table_of_several_keeps_its_way_with_offsets(tmp_path):
    make_collection("cpu").save(tmp_path)
    ids, offsets = torch.arange(2), torch.tensor([0, 2])
    assert len(EmbeddingBag.load(tmp_path, table="item", mode="sum")(ids, offsets)) == 1
    collection = EmbeddingBagCollection.load(tmp_path, table="item")
    assert len(collection({"seen": Bags(ids, offsets)})["seen"]) == 1


def test_the_hash_seed_is_kept_and_not_shown(tmp_path):
    make_embedding("cpu", hash_seed=2**64 - 1).save(tmp_path)
    loaded = Embedding.load(tmp_path)
    assert loaded.config.hash_seed == 2**64 - 1
    assert str(2**64 - 1) not in repr(loaded)


def test_the_half_life_is_kept(tmp_path):
    def score_after_many_uses(half_life):
        Embedding(4, DIM, policy="lfu", lfu_half_life=half_life).save(tmp_path)
        loaded = Embedding.load(tmp_path)
        train(loaded, [(torch.full((100,), 7),)])
        return loaded.table.export()[2].item()

    assert (score_after_many_uses(0), score_after_many_uses(16)) == (100, 50)


def test_a_rollback_forgets_gradients_that_overflowed(device, tmp_path):
    module = Embedding(4, DIM, device=device)
    ids = torch.tensor([7], device=device)
    before = module(ids).detach()
    module.save(tmp_path)
    (module(ids).sum() * torch.inf).backward()
    module.load_from(tmp_path)
    module(ids).sum().backward()
    module.optimizer.step()
    assert (module(ids) < before).all()


def test_the_program_and_not_the_checkpoint_says_when_rows_update(accumulate, tmp_path):
    make_embedding("cpu", accumulate=accumulate).save(tmp_path)
    existing = make_embedding("cpu", accumulate=not accumulate)
    existing.load_from(tmp_path)
    loaded = [Embedding.load(tmp_path), Embedding.load(tmp_path, accumulate=False), existing]
    for module, waits in zip(loaded, [True, False, not accumulate], strict=True):
        module(torch.tensor([7])).sum().backward()
        assert (module.accumulate, len(module.table)) == (waits, 0 if waits else 1)
        module.optimizer.step()
        assert len(module.table) == 1


@pytest.mark.parametrize("saved", [False, True])
def test_a_load_ignores_the_mode_that_a_manifest_records(saved, tmp_path, monkeypatch):
    """C++ programs record theirs."""
    options = emberkv._core.EmbeddingOptions
    with monkeypatch.context() as patch:
        patch.setattr(
            "emberkv._core.EmbeddingOptions", lambda seed, *_: options(seed, saved, False)
        )
        make_embedding("cpu").save(tmp_path)
    assert emberkv._core.inspect(tmp_path).as_dict()["embeddings"]["accumulate"] == saved
    assert Embedding.load(tmp_path).accumulate
    module = Embedding.load(tmp_path, accumulate=False)
    expected = rows_of(module)[7] - 0.1
    module(torch.tensor([7])).sum().backward()
    assert_equal(rows_of(module)[7], expected)


def test_a_save_keeps_tables_that_the_module_gives_up_meanwhile(tmp_path):
    module = Embedding(100, DIM)
    train(module, [(torch.arange(100),)])
    subject, path, kind, options = module._saving(tmp_path, emberkv._core.Kind.full)
    module._engine.move("cpu")  # As another thread's to() would.
    others = [Embedding(100, DIM) for _ in range(10)]
    emberkv._core.save(subject, path, kind, options, lambda done, total: None)
    assert (len(Embedding.load(tmp_path).table), len(others[0].table)) == (100, 0)
