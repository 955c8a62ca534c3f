"""The collection that pools nothing."""

import copy

import pytest
import torch
from support import IDS, assert_close, assert_equal, loss_of, random_ids, step_on
from torch import nn

from emberkv.torch import EmbeddingBagCollection, EmbeddingCollection, TableConfig

TABLES = {"item": TableConfig(IDS, 8, padding_idx=0), "user": TableConfig(IDS, 3)}
FEATURES = {"history": "item", "who": "user", "target": "item"}


def random_inputs(device):
    shapes = {"target": (), "history": (2, 4, 5), "who": (7,)}
    return {name: random_ids(device, 1, *shape)[0] for name, shape in shapes.items()}


@torch.no_grad()
def rows_of(collection, device):
    rows = collection(dict.fromkeys(FEATURES, torch.arange(IDS, device=device)))
    return {FEATURES[feature]: each for feature, each in rows.items()}


@pytest.mark.parametrize("compiled", [False, True])
def test_trains_as_an_nn_embedding_for_each_table(device, compiled):
    collection = EmbeddingCollection(TABLES, FEATURES, device=device)
    twins = nn.ModuleDict(
        {
            name: nn.Embedding.from_pretrained(rows, False, TABLES[name].padding_idx)
            for name, rows in rows_of(collection, device).items()
        }
    )
    optimizer = torch.optim.Adagrad([*collection.parameters(), *twins.parameters()], lr=0.1)
    call = torch.compile(collection, fullgraph=True, backend="aot_eager", disable=not compiled)
    for _ in range(10):
        inputs = random_inputs(device)
        outputs = call(inputs)
        expected = {name: twins[FEATURES[name]](ids) for name, ids in inputs.items()}
        assert [*outputs] == [*inputs]
        assert_close(outputs, expected)
        sum(map(loss_of, [*outputs.values(), *expected.values()])).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_close(rows_of(collection, device), {name: twins[name].weight for name in TABLES})


def test_takes_scores_beside_the_ids(device, accumulate):
    tables = {"item": TableConfig(2, 4, policy="custom")}
    collection = EmbeddingCollection(tables, device=device, accumulate=accumulate)
    ids, scores = torch.tensor([[[1, 2, 3]], [[5, 1, 9]]], device=device)
    with pytest.raises(ValueError, match="feature 'item': scores are needed"):
        collection({"item": ids})
    step_on(collection, collection({"item": (ids, scores)})["item"].sum())
    assert collection.tables["item"].contains(ids[0]).tolist() == [True, False, True]


def test_takes_no_ids_and_no_features(device, accumulate):
    collection = EmbeddingCollection(TABLES, FEATURES, device=device, accumulate=accumulate)
    output = collection({"history": random_ids(device, 3, 0)})["history"]
    step_on(collection, output.sum())
    assert output.shape == (3, 0, 8)
    assert collection({}) == {}


def test_checkpoints_and_copies_keep_its_features(device, tmp_path):
    collection, inputs = EmbeddingCollection(TABLES, FEATURES, device=device), random_inputs(device)
    step_on(collection, sum(map(loss_of, collection(inputs).values())))
    collection.save(tmp_path)
    for other in (EmbeddingCollection.load(tmp_path, device=device), copy.deepcopy(collection)):
        assert_equal(other(inputs), collection(inputs))

    bags = EmbeddingBagCollection.load(tmp_path, features=FEATURES, mode="sum", device=device)
    assert_equal(bags({"who": inputs["who"][:, None]})["who"], collection(inputs)["who"])


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ({"item": torch.tensor([1])}, ValueError, "one of 'history', 'who', 'target', not 'item'"),
        ({"who": torch.ones(1)}, TypeError, "feature 'who': ids must have an integer dtype"),
        ({"who": (torch.tensor([1]),) * 2}, ValueError, "scores are only for policy='custom'"),
        ({"who": (torch.tensor([1]),) * 3}, TypeError, "feature 'who': .* at most 2"),
        (torch.tensor([1]), TypeError, "inputs must map features to their ids, not be a Tensor"),
    ],
)
def test_bad_inputs_are_named(inputs, error, message):
    with pytest.raises(error, match=message):
        EmbeddingCollection(TABLES, FEATURES)(inputs)
