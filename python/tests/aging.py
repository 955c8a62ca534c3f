"""Tables whose keys have ages."""

import torch
from stores import DictStore
from support import step_on

import emberkv
from emberkv.torch import Embedding

TODAY, DAY, HOUR = 1_798_675_200, 86_400, 3600
AGING = [{"track_age": True}, {"policy": "epoch_lru"}, {"policy": "epoch_lfu", "track_age": True}]


def train_on(module, *ids):
    step_on(module, module(torch.tensor(ids, device=module.table.device)).sum())


def keys_of(module):
    return sorted(module.table.export()[0].tolist())


def room(stored, resident):
    """For ten keys, of which a store may have to take all but a few."""
    return {"capacity": resident, "store": DictStore()} if stored else {"capacity": 10}


def aged(device, **options):
    """Id 1 was last used 31 days ago, 2 a day ago, and 3 today."""
    module = Embedding(10, 2, optimizer=emberkv.SGD(), track_age=True, device=device, **options)
    for days_ago, ids in ((31, (1, 1, 1, 2)), (1, (2,)), (0, (3,))):
        module.table.set_epoch(TODAY - days_ago * DAY)
        train_on(module, *ids)
    return module
