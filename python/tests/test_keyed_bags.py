"""KeyedBags on a local collection, against TorchRec's own. ranks/ has it on a sharded one."""

import copy
import pickle

import pytest
import torch
from support import IDS, assert_close, assert_equal, loss_of, random_ids

import emberkv
from emberkv.torch import EmbeddingBagCollection, EmbeddingCollection, TableConfig, freeze

torchrec = pytest.importorskip("torchrec")

from emberkv.torch.torchrec import KeyedBags  # noqa: E402

FEATURES = {"seen": "item", "who": "user", "bought": "item"}
KEYS = ["bought", "unused", "who", "seen"]


@torch.no_grad()
def rows_of(ours):
    rows = ours.collection(dict.fromkeys(FEATURES, torch.arange(IDS)[:, None]))
    return {FEATURES[feature]: each for feature, each in rows.items()}


def twins(mode="sum", is_weighted=False, optimizer=None, **options):
    tables = {
        name: TableConfig(IDS, dim, optimizer=optimizer) for name, dim in [("item", 8), ("user", 3)]
    }
    ours = KeyedBags(EmbeddingBagCollection(tables, FEATURES, mode=mode, **options), is_weighted)
    theirs = torchrec.EmbeddingBagCollection(ours.embedding_bag_configs(), is_weighted)
    theirs.load_state_dict({f"embedding_bags.{k}.weight": v for k, v in rows_of(ours).items()})
    return ours, theirs


def random_features(keys=KEYS, samples=5):
    lengths = torch.randint(4, (len(keys) * samples,), dtype=torch.int32)
    ids = random_ids("cpu", int(lengths.sum()))
    return torchrec.KeyedJaggedTensor(keys, ids, torch.rand(len(ids)), lengths)


@pytest.mark.parametrize(
    ("mode", "is_weighted"),
    [("sum", False), ("sum", True), ({"seen": "mean", "who": "sum", "bought": "mean"}, False)],
)
def test_trains_as_torchrecs_collection_without_a_process_group(mode, is_weighted):
    ours, theirs = twins(mode, is_weighted)
    optimizer = torch.optim.Adagrad([*ours.parameters(), *theirs.parameters()], lr=0.1)
    for keys in [KEYS, KEYS[::-1], [*FEATURES]] * 3:
        features = random_features(keys)
        actual, expected = ours(features), theirs(features)
        assert actual.keys() == expected.keys()
        assert_close(actual.to_dict(), expected.to_dict())
        (loss_of(actual.values()) + loss_of(expected.values())).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_close(rows_of(ours), {name: bag.weight for name, bag in theirs.embedding_bags.items()})
    assert not torch.distributed.is_initialized()


def test_weights_learn_and_those_of_other_keys_get_zeros(accumulate):
    features = random_features()
    weights = features.weights().requires_grad_()
    modules = twins(is_weighted=True, accumulate=accumulate)
    assert_close(*[torch.autograd.grad(loss_of(m(features).values()), weights) for m in modules])


def test_a_batch_may_have_no_samples(accumulate):
    ours, _ = twins(is_weighted=True, accumulate=accumulate)
    output = ours(random_features(samples=0)).values()
    output.sum().backward()
    ours.fused_optimizer.step()
    assert output.shape == (0, 19)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_the_fused_optimizer_of_a_copy_sets_the_copys_rate(duplicate):
    original, theirs = twins(optimizer=emberkv.SGD(lr=1))
    assert original.fused_optimizer is original.fused_optimizer
    assert b"emberkv.torch._" not in pickle.dumps(original)
    ours, before, features = duplicate(original), rows_of(original), random_features()
    for group in ours.fused_optimizer.param_groups:
        group["lr"] = 0.25
    (loss_of(ours(features).values()) + loss_of(theirs(features).values())).backward()
    ours.fused_optimizer.step()
    torch.optim.SGD(theirs.parameters(), lr=0.25).step()
    assert_close(rows_of(ours), {name: bag.weight for name, bag in theirs.embedding_bags.items()})
    assert_equal(rows_of(original), before)


def test_misuse_is_named():
    with pytest.raises(ValueError, match=r"lacks \['bought'\]"):
        twins()[0](random_features(["seen", "who"]))
    with pytest.raises(ValueError, match="need mode='sum'"):
        KeyedBags(twins("mean")[0].collection, is_weighted=True)(random_features())
    with pytest.raises(TypeError, match="not EmbeddingCollection"):
        KeyedBags(EmbeddingCollection({"a": TableConfig(4, 2)}))


def test_a_frozen_copy_and_a_replica_take_the_same_batches(tmp_path):
    ours, _ = twins(is_weighted=True, optimizer=emberkv.SGD(lr=0.1))
    loss_of(ours(random_features()).values()).backward()
    ours.fused_optimizer.step()
    features = random_features()
    expected = ours(features).values()
    assert_close(freeze(ours)(features).values(), expected)
    ours.collection.save(tmp_path)
    ours.collection = emberkv.torch.Replica(tmp_path)
    assert_equal(ours(features).values(), expected)


def test_torchrecs_meta_device_becomes_a_real_one():
    configs = twins()[0].embedding_bag_configs()
    assert KeyedBags.from_configs(configs, device=torch.device("meta")).collection.anchor.is_cpu
