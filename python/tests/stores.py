"""What the tests of stores share."""

import threading

import torch
from archives import state_of
from support import assert_equal

import emberkv

IDS = 2000


class DictStore(emberkv.Store):
    """As a user would write one. Setting `error` makes its reads and writes raise that."""

    def __init__(self):
        self.values, self.error, self.readers = {}, None, set()

    def get(self, keys):
        self.readers.add(threading.current_thread())
        return [self._working().get(key) for key in keys.tolist()]

    def put(self, keys, values):
        self._working().update(zip(keys.tolist(), values, strict=True))

    def erase(self, keys):
        for key in keys.tolist():
            self._working().pop(key, None)

    def scan(self):
        yield [*self._working()], [*self.values.values()]

    def _working(self):
        if self.error is not None:
            raise self.error
        return self.values


def batch_for(step, device="cpu"):
    """Every fifth has more distinct ids than a small table has room for."""
    shape = (100 if step % 5 == 4 else 8, 5)
    ids = torch.rand(shape, generator=torch.Generator().manual_seed(step)) ** 2 * IDS
    return (ids.long() * 0x123456789ABC - 7).to(device)


def train(module, steps, optimizer=None):
    optimizer = optimizer or module.optimizer
    for step in steps:
        optimizer.zero_grad()
        (module(batch_for(step, module.table.device)).float() + 1).square().sum().backward()
        optimizer.step()


def assert_same_rows(ours, theirs):
    """Keys, rows, optimizer state, admission counts and steps, bit for bit."""
    kept = ("keys", "rows", "optimizer_state", "steps", "admission_counts", "pinned")
    states = [
        {name: value for name, value in state_of(module).items() if name.endswith(kept)}
        for module in (ours, theirs)
    ]
    assert_equal(*states)
