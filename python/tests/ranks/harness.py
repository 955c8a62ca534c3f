"""What the ranks of one launch share. Groups of fewer ranks stand in for smaller launches."""

import gc
import os
import sys
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import wraps
from pathlib import Path

import torch
import torch.distributed as dist
from hosts import sharing_one_gpu

import emberkv
from emberkv.torch import ShardedEmbeddingBagCollection, ShardedEmbeddingCollection

BACKEND, DEVICE, FOLDER = sys.argv[1], sys.argv[2], Path(sys.argv[3])
TIMEOUT = timedelta(seconds=120)

_checks = []
_groups = {}


@dataclass
class Team:
    """The first `size` ranks."""

    size: int
    always_routes: bool = True
    accumulate: bool = True

    @property
    def group(self):
        return _groups[self.size]

    @property
    def rank(self):
        return dist.get_rank()

    @property
    def has_me(self):
        return self.rank < self.size

    @property
    def share(self):
        return emberkv.Share(self.rank, self.size)

    def bags(self, *arguments, **options):
        return self._make(ShardedEmbeddingBagCollection, arguments, options)

    def sequences(self, *arguments, **options):
        return self._make(ShardedEmbeddingCollection, arguments, options)

    def load(self, path, kind=ShardedEmbeddingBagCollection, **options):
        return self._make(kind.load, [path], options)

    def _make(self, make, arguments, options):
        options = {"accumulate": self.accumulate} | options
        module = make(*arguments, group=self.group, device=DEVICE, **options)
        module._always_routes = self.always_routes
        return module


def teams():
    if BACKEND == "nccl" and len(_groups) > 1:  # Such ranks take turns on one GPU, which is slow.
        return [Team(len(_groups))]
    sizes = [size for size in (1, 2, 4) if size in _groups]
    return [team for team in [Team(1, always_routes=False), *map(Team, sizes)] if team.has_me]


def start():
    gc.freeze()  # As in conftest.py.
    if DEVICE != "cpu":
        torch.cuda.set_device(DEVICE)
        os.environ |= sharing_one_gpu(os.environ["RANK"])
    if not dist.is_initialized():
        dist.init_process_group(BACKEND, timeout=TIMEOUT)
    for size in range(1, dist.get_world_size() + 1):
        _groups[size] = dist.new_group([*range(size)], timeout=TIMEOUT)


def on_all_ranks(check):
    _checks.append((check.__name__, check))
    return check


def on_each_group(check):
    def run():
        for team in teams():
            torch.manual_seed(0)
            check(team)

    _checks.append((check.__name__, run))
    return check


def in_both_modes(check):
    """On each group, with rows that wait for a step, and with rows that update in backward."""

    @on_each_group
    @wraps(check)
    def run(team):
        for accumulate in (True, False):
            torch.manual_seed(0)
            check(replace(team, accumulate=accumulate))

    return check


@contextmanager
def reporting(name):
    os.write(1, f"began {name}\n".encode())  # In one piece, as other ranks write there too.
    yield
    os.write(1, f"passed {name}\n".encode())


def run_checks():
    for name, check in _checks:
        with reporting(name):
            torch.manual_seed(0)
            check()
        dist.barrier()
