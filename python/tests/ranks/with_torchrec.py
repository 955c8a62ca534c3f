"""Usage, under torchrun: with_torchrec.py BACKEND DEVICE FOLDER"""

from copy import deepcopy
from functools import partial
from unittest import mock

import harness
import pytest
import torch
import torch.distributed as dist
import torchrec
from harness import DEVICE, on_all_ranks
from model import assert_close, step_on
from torch.nn.utils import clip_grad_norm_
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.train_pipeline import train_pipelines
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.optim.clipping import GradientClipping, GradientClippingOptimizer
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

import emberkv
from emberkv.torch import EmbeddingBagCollection, ShardedEmbeddingBagCollection, TableConfig
from emberkv.torch.torchrec import KeyedBags, KeyedSequences

IDS, DIM, SAMPLES = 50, 8, 16
FEATURES = {"seen": "item", "who": "user", "bought": "item"}
ON = torch.device(DEVICE)
OWN_RULE = emberkv.SGD(lr=0.5)


def twins(mode, is_weighted=False, optimizer=OWN_RULE, **options):
    """EmberKV's module, and TorchRec's own with the same rows."""
    table = TableConfig(4 * IDS, DIM, optimizer=optimizer)
    tables = {"item": table, "user": table}
    ours = KeyedBags(
        ShardedEmbeddingBagCollection(tables, FEATURES, mode=mode, device=DEVICE, **options),
        is_weighted,
    )
    theirs = torchrec.EmbeddingBagCollection(ours.embedding_bag_configs(), is_weighted, ON)
    with torch.no_grad():
        for table, rows in rows_of(ours).items():
            theirs.embedding_bags[table].weight[:IDS] = rows
    return ours, theirs


@torch.no_grad()
def rows_of(ours):
    rows = ours.collection(dict.fromkeys(FEATURES, torch.arange(IDS, device=ON)[:, None]))
    return {FEATURES[feature]: each for feature, each in rows.items()}


def random_features(keys=("bought", "unused", "who", "seen")):
    lengths = torch.randint(4, (len(keys) * SAMPLES,), dtype=torch.int32)
    ids = torch.randint(IDS, (lengths.sum(),))
    return torchrec.KeyedJaggedTensor([*keys], ids, torch.rand(len(ids)), lengths).to(ON)


def dlrm(embeddings):
    torch.manual_seed(1)
    return DLRM(embeddings, 4, [8, DIM], [16, 1]).to(ON)


def dense_features():
    return torch.rand(SAMPLES, 4).to(ON)


def parallel(model):
    return DistributedModelParallel(model, device=ON)


@on_all_ranks
def the_output_is_that_of_torchrecs_collection():
    for mode, is_weighted, last in [("sum", True, False), ("mean", False, True)]:
        ours, theirs = twins(mode, is_weighted, include_last_offset=last)
        features = random_features()
        actual, expected = ours(features), theirs(features)
        assert (actual.keys(), actual.length_per_key()) == (expected.keys(), [DIM] * 3)
        assert_close(actual.values(), expected.values())
        context = ours.create_context()
        arrived = ours.input_dist(context, features).wait().wait()
        assert_close(ours.compute_and_output_dist(context, arrived).values(), expected.values())
    with pytest.raises(ValueError, match=r"lacks \['bought'\]"):
        ours(random_features(["seen", "who"]))


@on_all_ranks
def a_rank_may_have_no_samples():
    for mode, is_weighted, last in [("sum", True, False), ("mean", False, True)]:
        ours, _ = twins(mode, is_weighted, include_last_offset=last)
        nothing = torch.empty(0, dtype=torch.int64, device=ON)
        empty = torchrec.KeyedJaggedTensor([*FEATURES], nothing, nothing.float(), nothing)
        output = ours(random_features() if dist.get_rank() else empty).values()
        step_on(ours.collection, output.sum())
        assert output.shape == (SAMPLES * dist.get_rank(), 3 * DIM)


@on_all_ranks
def dlrm_trains_in_distributed_model_parallel_as_with_torchrecs_tables():
    for accumulate in (False, True):
        ours, theirs = twins("sum", accumulate=accumulate)
        first_rows = rows_of(ours)
        model, reference = parallel(dlrm(ours)), dlrm(theirs)
        dense = torch.optim.SGD([each for _, each in model.named_parameters()], lr=0.5)
        optimizers = [model.fused_optimizer, dense, torch.optim.SGD(reference.parameters(), lr=0.5)]
        for step in range(6):
            batches = [(dense_features(), random_features()) for _ in range(2)]
            (model(*batches[dist.get_rank()]) - 1).square().mean().backward()
            torch.cat([reference(*batch) - 1 for batch in batches]).square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
                for group in optimizer.param_groups:
                    group["lr"] = 0.5 / (step + 2)

        for table, rows in rows_of(ours).items():
            assert_close(rows, theirs.embedding_bags[table].weight[:IDS].detach())
            assert (rows - first_rows[table]).abs().max() > 1e-3
        assert_close(model.module.over_arch.state_dict(), reference.over_arch.state_dict())

    fresh, _ = twins("sum")
    parallel(dlrm(fresh)).load_state_dict(model.state_dict())
    assert_close(rows_of(fresh), rows_of(ours))
    model.fused_optimizer.load_state_dict(model.fused_optimizer.state_dict())


@on_all_ranks
def torchrecs_usual_optimizers_train_tables_that_follow_them():
    make = partial(torch.optim.Adagrad, lr=0.05, initial_accumulator_value=1e-3)
    for fused_first in (True, False):
        ours, theirs = twins("sum", optimizer=None)
        model, reference = parallel(dlrm(ours)), dlrm(theirs)
        parameters = dict(in_backward_optimizer_filter(model.named_parameters()))
        parts = [model.fused_optimizer, KeyedOptimizerWrapper(parameters, make)]
        if not fused_first:
            parts = [GradientClippingOptimizer(parts[1], GradientClipping.NORM, 0.1), parts[0]]
        optimizers = [CombinedOptimizer(parts), make(reference.parameters())]
        for _ in range(3):
            for _ in range(2):
                batches = [(dense_features(), random_features()) for _ in range(2)]
                (model(*batches[dist.get_rank()]) - 1).square().mean().backward()
                torch.cat([reference(*batch) - 1 for batch in batches]).square().mean().backward()
            norm = clip_grad_norm_(reference.parameters(), 0.1)
            if fused_first:
                assert_close(clip_grad_norm_(model.parameters(), 0.1), norm)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        for table, rows in rows_of(ours).items():
            assert_close(rows, theirs.embedding_bags[table].weight[:IDS].detach())
        assert_close(model.module.over_arch.state_dict(), reference.over_arch.state_dict())


@on_all_ranks
def a_local_collection_may_be_replicated_only_if_it_is_frozen():
    def replicate(frozen):
        local = EmbeddingBagCollection(dict.fromkeys(FEATURES, TableConfig(IDS, DIM)), device=ON)
        return parallel(dlrm(KeyedBags(local.requires_grad_(not frozen))))

    model, batch = replicate(frozen=True), (dense_features(), random_features())
    model(*batch).sum().backward()
    with pytest.raises(RuntimeError, match="Use ShardedEmbeddingBagCollection"):
        replicate(frozen=False)(*batch)


def train_dlrm(batches, pipeline=None, **options):
    """Returns the rows and the dense weights, and how often the ids were sent ahead."""
    ours, _ = twins("sum", seed=1, **options)
    model = parallel(DLRMTrain(dlrm(ours)))
    dense = dict(in_backward_optimizer_filter(model.named_parameters()))
    make = partial(torch.optim.SGD, lr=0.5)
    optimizer = CombinedOptimizer([model.fused_optimizer, KeyedOptimizerWrapper(dense, make)])
    with mock.patch.object(ours.collection, "route", wraps=ours.collection.route) as route:
        running = pipeline and pipeline(model, optimizer, ON)
        remaining = iter(batches)
        for batch in batches:
            if running:
                running.progress(remaining)
            else:
                optimizer.zero_grad()
                model(batch.to(ON))[0].backward()
                optimizer.step()
    return [rows_of(ours), model.module.model.over_arch.state_dict()], route.call_count


@on_all_ranks
def the_pipelines_train_as_a_plain_loop_does_and_send_ids_ahead():
    torch.manual_seed(dist.get_rank())
    batches = [
        Batch(dense_features(), random_features(), torch.randint(2, (SAMPLES,))).to("cpu")
        for _ in range(6)
    ]
    pipelines = [
        train_pipelines.TrainPipelineSparseDist,
        train_pipelines.TrainPipelineSparseDistLite,
    ]
    if DEVICE != "cpu":  # TorchRec has these only for GPUs.
        pipelines += [
            train_pipelines.TrainPipelineFusedSparseDist,
            train_pipelines.PrefetchTrainPipelineSparseDist,
            partial(train_pipelines.TrainPipelineSemiSync, start_batch=99),
        ]
    for accumulate in (True, False):
        expected, _ = train_dlrm(batches, accumulate=accumulate)
        for pipeline in pipelines:
            trained, routed = train_dlrm(batches, pipeline, accumulate=accumulate)
            assert_close(trained, expected)
            assert routed >= len(batches)


@on_all_ranks
def both_adapters_are_built_from_torchrecs_configs():
    def configs(kind, **more):
        return [
            kind(IDS, DIM, "item", feature_names=["seen", "who"], **more),
            kind(IDS, DIM, "user", feature_names=["who"], weight_init_min=1, weight_init_max=2),
        ]

    of_bags = configs(torchrec.EmbeddingBagConfig, pooling=torchrec.PoolingType.MEAN)
    of_sequences = configs(torchrec.EmbeddingConfig)
    pairs = [
        (KeyedBags, torchrec.EmbeddingBagCollection(of_bags, device=ON), of_bags),
        (KeyedSequences, torchrec.EmbeddingCollection(of_sequences, ON, True), of_sequences),
    ]
    ids, features = torch.arange(IDS, device=ON), random_features()
    for kind, theirs, tables in pairs:
        ours = kind.from_configs(tables, kind is KeyedSequences, device=ON, optimizer=OWN_RULE)
        assert ours.collection._ranks.count == 2
        first = ours.collection({"who@user": ids[:, None]})["who@user"]
        assert 1 <= first.min() < first.max() <= 2
        for name, rows in zip(("item", "user"), theirs.parameters(), strict=True):
            ours.collection.tables[name].insert_or_assign(ids, rows.detach())
        for _ in range(2):
            actual, expected = parts_of(ours(features)), parts_of(theirs(features))
            assert_close(actual, expected)
            step_on(ours.collection, sum(each[0].square().sum() for each in actual.values()) / 9)
            (sum(each[0].square().sum() for each in expected.values()) / 9).backward()
            torch.optim.SGD(theirs.parameters(), lr=OWN_RULE.lr).step()
            theirs.zero_grad()

    custom = torchrec.EmbeddingConfig(IDS, DIM, "t", init_fn=torch.nn.init.normal_)
    with pytest.raises(ValueError, match="initializer="):
        KeyedSequences.from_configs([custom])


def parts_of(output):
    if isinstance(output, torchrec.KeyedTensor):
        return {key: [values] for key, values in output.to_dict().items()}
    return {key: [each.values(), each.lengths(), each.weights()] for key, each in output.items()}


@on_all_ranks
def saved_param_groups_give_each_table_its_own_rate():
    def optimizer_of(rates):
        tables = {
            name: TableConfig(IDS, DIM, optimizer=emberkv.SGD(lr=rate))
            for name, rate in zip(("seen", "who", "bought", "other"), rates, strict=True)
        }
        bags = KeyedBags(ShardedEmbeddingBagCollection(tables, device=ON))
        optimizer = CombinedOptimizer([("sparse", bags.fused_optimizer)])
        optimizer.save_param_groups(True)
        return optimizer, bags.collection

    rates = [0.25, 0.125, 0.5, 1]
    loaded, collection = optimizer_of([0.75] * 4)
    loaded.load_state_dict(deepcopy(optimizer_of(rates)[0].state_dict()))
    assert [group["lr"] for group in collection.optimizer.param_groups] == rates


harness.start()
harness.run_checks()
dist.destroy_process_group()
