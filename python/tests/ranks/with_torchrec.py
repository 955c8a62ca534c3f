"""Usage, under torchrun: with_torchrec.py gloo cpu FOLDER"""

from functools import partial

import harness
import pytest
import torch
import torch.distributed as dist
import torchrec
from harness import on_all_ranks
from model import assert_close, step_on
from torch.nn.utils import clip_grad_norm_
from torchrec.distributed import DistributedModelParallel
from torchrec.models.dlrm import DLRM
from torchrec.optim.clipping import GradientClipping, GradientClippingOptimizer
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

import emberkv
from emberkv.torch import EmbeddingBagCollection, ShardedEmbeddingBagCollection, TableConfig
from emberkv.torch.torchrec import KeyedBags

IDS, DIM, SAMPLES = 50, 8, 16
FEATURES = {"seen": "item", "who": "user", "bought": "item"}
OWN_RULE = emberkv.SGD(lr=0.5)


def twins(mode, is_weighted=False, optimizer=OWN_RULE, **options):
    """EmberKV's module, and TorchRec's own with the same rows."""
    table = TableConfig(4 * IDS, DIM, optimizer=optimizer)
    tables = {"item": table, "user": table}
    ours = KeyedBags(
        ShardedEmbeddingBagCollection(tables, FEATURES, mode=mode, **options), is_weighted
    )
    theirs = torchrec.EmbeddingBagCollection(ours.embedding_bag_configs(), is_weighted)
    with torch.no_grad():
        for table, rows in rows_of(ours).items():
            theirs.embedding_bags[table].weight[:IDS] = rows
    return ours, theirs


@torch.no_grad()
def rows_of(ours):
    rows = ours.collection(dict.fromkeys(FEATURES, torch.arange(IDS)[:, None]))
    return {FEATURES[feature]: each for feature, each in rows.items()}


def random_features(keys=("bought", "unused", "who", "seen")):
    lengths = torch.randint(4, (len(keys) * SAMPLES,), dtype=torch.int32)
    ids = torch.randint(IDS, (lengths.sum(),))
    return torchrec.KeyedJaggedTensor([*keys], ids, torch.rand(len(ids)), lengths)


def dlrm(embeddings):
    torch.manual_seed(1)
    return DLRM(embeddings, 4, [8, DIM], [16, 1])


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
        nothing = torch.empty(0, dtype=torch.int64)
        empty = torchrec.KeyedJaggedTensor([*FEATURES], nothing, nothing.float(), nothing)
        output = ours(random_features() if dist.get_rank() else empty).values()
        step_on(ours.collection, output.sum())
        assert output.shape == (SAMPLES * dist.get_rank(), 3 * DIM)


@on_all_ranks
def dlrm_trains_in_distributed_model_parallel_as_with_torchrecs_tables():
    for accumulate in (False, True):
        ours, theirs = twins("sum", accumulate=accumulate)
        first_rows = rows_of(ours)
        model, reference = DistributedModelParallel(dlrm(ours)), dlrm(theirs)
        dense = torch.optim.SGD([each for _, each in model.named_parameters()], lr=0.5)
        optimizers = [model.fused_optimizer, dense, torch.optim.SGD(reference.parameters(), lr=0.5)]
        for step in range(6):
            batches = [(torch.rand(SAMPLES, 4), random_features()) for _ in range(2)]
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
    DistributedModelParallel(dlrm(fresh)).load_state_dict(model.state_dict())
    assert_close(rows_of(fresh), rows_of(ours))
    model.fused_optimizer.load_state_dict(model.fused_optimizer.state_dict())


@on_all_ranks
def torchrecs_usual_optimizers_train_tables_that_follow_them():
    make = partial(torch.optim.Adagrad, lr=0.05, initial_accumulator_value=1e-3)
    for fused_first in (True, False):
        ours, theirs = twins("sum", optimizer=None)
        model, reference = DistributedModelParallel(dlrm(ours)), dlrm(theirs)
        parameters = dict(in_backward_optimizer_filter(model.named_parameters()))
        parts = [model.fused_optimizer, KeyedOptimizerWrapper(parameters, make)]
        if not fused_first:
            parts = [GradientClippingOptimizer(parts[1], GradientClipping.NORM, 0.1), parts[0]]
        optimizers = [CombinedOptimizer(parts), make(reference.parameters())]
        for _ in range(3):
            for _ in range(2):
                batches = [(torch.rand(SAMPLES, 4), random_features()) for _ in range(2)]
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
        local = EmbeddingBagCollection(dict.fromkeys(FEATURES, TableConfig(IDS, DIM)))
        return DistributedModelParallel(dlrm(KeyedBags(local.requires_grad_(not frozen))))

    model, batch = replicate(frozen=True), (torch.rand(SAMPLES, 4), random_features())
    model(*batch).sum().backward()
    with pytest.raises(RuntimeError, match="Use ShardedEmbeddingBagCollection"):
        replicate(frozen=False)(*batch)


harness.start()
harness.run_checks()
dist.destroy_process_group()
