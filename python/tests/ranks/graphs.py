"""Whole steps in a CUDA graph, which only NCCL can capture."""

import copy

import pytest
import torch
from archives import state_of
from harness import BACKEND, DEVICE, in_both_modes, on_each_group
from model import assert_close
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import emberkv
from emberkv.torch import FlatBatch, TableConfig

TABLES = {"a": TableConfig(50_000, 8, policy="lfu"), "b": TableConfig(50_000, 3)}
SHAPE = 2, 200, 4


class Model(nn.Module):
    def __init__(self, team):
        super().__init__()
        torch.manual_seed(1)
        self.bags = team.bags(TABLES)
        self.top = nn.Linear(11, 1).to(DEVICE)

    def forward(self, ids):
        return (self.top(self.bags(FlatBatch(ids))) - 1).square().mean()


def stepper(team, with_ddp=False):
    model = Model(team)
    wrapped = DistributedDataParallel(model, process_group=team.group) if with_ddp else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

    def step(ids):
        optimizer.zero_grad()
        loss = wrapped(ids)
        loss.backward()
        if with_ddp:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        return loss.detach()

    return model, step


def captured(team, ids, with_ddp=False, warm_up=1):
    """As PyTorch asks, DDP is made on another stream, and runs 11 steps before the capture."""
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        model, step = stepper(team, with_ddp)
        for _ in range(warm_up):
            step(ids)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=side):
        loss = step(ids)
    return model, step, graph, loss


def random_ids(team, among, seed=0):
    random = torch.Generator().manual_seed(team.rank + 10 * seed)
    return torch.randint(among, SHAPE, generator=random).to(DEVICE)


@in_both_modes
def replays_train_as_eager_steps_do_even_with_more_distinct_ids(team):
    if BACKEND != "nccl":
        return
    for with_ddp, warm_up in [(False, 1), (True, 11)][: 1 + team.accumulate]:
        ids = random_ids(team, 5)
        eager, step = stepper(team, with_ddp)
        for _ in range(warm_up):
            step(ids)
        model, _, graph, loss = captured(team, ids, with_ddp, warm_up)
        for seed, among in enumerate([5, 300, 2**40]):
            ids.copy_(random_ids(team, among, seed))
            graph.replay()
            assert_close(loss, step(ids))
        assert_close(state_of(model), state_of(eager))
        graph.reset()  # NCCL cannot end while a graph refers to it.


@on_each_group
def a_replay_that_does_not_fit_changes_no_row_and_is_reported(team):
    if BACKEND != "nccl" or team.size == 1:
        return
    ids = random_ids(team, 5)
    model, _, graph, loss = captured(team, ids)
    before = copy.deepcopy(state_of(model.bags))
    if team.rank == 0:
        many = torch.arange(20_000)
        ids.copy_(many[emberkv.Share(1, team.size).has(many)][: ids.numel()].view(SHAPE))
    graph.replay()
    assert loss.isnan()
    with pytest.raises(ValueError, match="changed no row"):
        model.bags.state_dict()
    torch.testing.assert_close(state_of(model.bags), before, rtol=0, atol=0)
    graph.reset()


@on_each_group
def a_capture_needs_an_eager_step_of_its_size(team):
    if BACKEND != "nccl" or not team.always_routes:
        return
    model, step = stepper(team)
    ids = random_ids(team, 5)
    step(ids[:, :2])
    with (
        pytest.raises(RuntimeError, match="run one eagerly"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        model(ids)
