"""A hash table from 64-bit keys to rows, on a GPU or the CPU. `emberkv.torch` trains in it."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, get_args

from emberkv._checkpoint import BackgroundSave, Share, read_metadata
from emberkv._core import CheckpointError, StoreError, check_gpus, gpu_count
from emberkv._core import version as __version__
from emberkv._disk_store import DiskStore
from emberkv._hash_table import HashTable, Outcome
from emberkv._hashing import hash_strings
from emberkv._initializers import Constant, Initializer, Normal, TruncatedNormal, Uniform
from emberkv._optimizers import (
    OPTIMIZERS,
    SGD,
    Adagrad,
    Adam,
    AdamW,
    Ftrl,
    Optimizer,
    RowwiseAdagrad,
)
from emberkv._serving import ServingTables
from emberkv._statistics import Statistics, StoreStatistics, TierStatistics
from emberkv._store import Store

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "BackgroundSave",
    "CheckpointError",
    "Constant",
    "DiskStore",
    "Ftrl",
    "HashTable",
    "Initializer",
    "Normal",
    "Optimizer",
    "Outcome",
    "RowwiseAdagrad",
    "ServingTables",
    "Share",
    "Statistics",
    "Store",
    "StoreError",
    "StoreStatistics",
    "TierStatistics",
    "TruncatedNormal",
    "Uniform",
    "__version__",
    "check_gpus",
    "gpu_count",
    "hash_strings",
    "read_metadata",
]

for _kind in (*OPTIMIZERS.values(), *get_args(Initializer)):  # Pickled modules name these.
    _kind.__module__ = __name__

if TYPE_CHECKING:
    from emberkv import torch as torch
else:

    def __getattr__(name: str) -> ModuleType:
        """Puts off importing PyTorch, which is slow and optional, until it is asked for."""
        if name == "torch":
            return importlib.import_module("emberkv.torch")
        raise AttributeError(f"module 'emberkv' has no attribute {name!r}")
