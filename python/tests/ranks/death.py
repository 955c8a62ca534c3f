"""The last rank dies in a step, after a save. Usage: death.py BACKEND DEVICE FOLDER"""

import os
import signal
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

import emberkv
from emberkv.torch import ShardedEmbeddingCollection, TableConfig

backend, device, folder = sys.argv[1:]
if device != "cpu":
    torch.cuda.set_device(device)
dist.init_process_group(backend, timeout=timedelta(seconds=30))
table = TableConfig(1000, 4, initializer=emberkv.Constant(0), optimizer=emberkv.SGD(lr=1))
module = ShardedEmbeddingCollection({"item": table}, device=device)
for step in range(1, 100):
    loss = module({"item": torch.arange(1000, device=device)})["item"].sum()
    if step == 4 and dist.get_rank() == dist.get_world_size() - 1:
        os.kill(os.getpid(), signal.SIGKILL)
    loss.backward()
    module.optimizer.step()
    if step % 3 == 0:
        module.save(folder)
