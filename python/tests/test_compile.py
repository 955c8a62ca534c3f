"""Under torch.compile, with no graph break, the modules do just what they do without it."""

import copy

import pytest
import torch
from support import (
    IDS,
    assert_close,
    loss_of,
    make_bag,
    make_embedding,
    random_bags,
    random_ids,
    rows_of,
)

import emberkv
from emberkv.torch import Bags, EmbeddingBagCollection, TableConfig


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def assert_compiles(step, module, batches, **options):
    twin = copy.deepcopy(module)
    compiled = torch.compile(step, fullgraph=True, **options)
    for batch in batches:
        actual, expected = compiled(module, *batch), step(twin, *batch)
        assert_close(actual, expected)
        trained = [tensor for tensor in batch if tensor.requires_grad]
        assert_close(
            torch.autograd.grad(actual.sum(), [module.anchor, *trained], materialize_grads=True),
            torch.autograd.grad(expected.sum(), [twin.anchor, *trained], materialize_grads=True),
        )
        module.optimizer.step()
        twin.optimizer.step()
    assert_close(module.state_dict(), twin.state_dict())


def call(module, *batch):
    return module(*batch)


def test_calls_are_not_dropped_merged_or_reordered(device):
    def step(module, ids, others):
        module(others + IDS)  # Only the scores show this one.
        return module(ids) + module(ids) + module(others) * 3

    module = emberkv.torch.Embedding(99, 4, optimizer=emberkv.Adam(lr=0.1), device=device)
    batches = [(random_ids(device, 8), random_ids(device, 8)) for _ in range(3)]
    assert_compiles(step, module, batches)


@pytest.mark.parametrize("accumulate", [False, True])
def test_one_graph_serves_batches_of_any_size(device, accumulate):
    batches = [random_bags(device, ids, bags) for ids, bags in [(30, 9), (17, 4), (9000, 900)]]
    module = make_bag(device, mode="mean", accumulate=accumulate)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_compiles(call, module, batches, dynamic=True, backend="aot_eager")


def test_one_graph_serves_many_modules(device):
    with torch._dynamo.config.patch(error_on_recompile=True):
        for _ in range(3):
            batches = [(random_ids(device, 2, 3),)]
            assert_compiles(call, make_embedding(device), batches, backend="aot_eager")


def test_a_collection_with_trained_weights_compiles(device):
    def step(collection, users, items, offsets, weights):
        outputs = collection({"user": users, "item": Bags(items, offsets, weights)})
        return loss_of(torch.cat([*outputs.values()], dim=1))

    tables = {"user": TableConfig(IDS, 3), "item": TableConfig(IDS, 5)}
    weights = torch.rand(30, device=device, requires_grad=True)
    batches = [(random_ids(device, 9, 2).int(), *random_bags(device), weights) for _ in range(3)]
    assert_compiles(step, EmbeddingBagCollection(tables, mode="sum", device=device), batches)


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_compiled_forwards_may_precede_their_backwards(device, backend):
    module, twin = make_bag(device, seed=1), make_bag(device, seed=1)
    batches = [random_bags(device) for _ in range(3)]
    for each in (torch.compile(module, fullgraph=True, backend=backend), twin):
        sum(loss_of(each(*batch)) for batch in batches).backward()
    assert_close(rows_of(module), rows_of(twin))


def test_a_compiled_module_follows_eval(device):
    module = make_embedding(device)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    ids = torch.arange(IDS, device=device)
    compiled(ids[:2])
    assert_close(compiled.eval()(ids), rows_of(module))
    assert len(module.table) == 2


def test_trains_beside_the_compilers_own_cuda_graphs(gpu):
    def step(module, *batch):
        return loss_of(module(*batch))

    batches = [random_bags(gpu) for _ in range(5)]
    assert_compiles(step, make_bag(gpu), batches, mode="reduce-overhead")
