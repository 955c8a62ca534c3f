"""Turns the keyword arguments that tables and modules share into the C++ table's options."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from emberkv import _core
from emberkv._arrays import is_torch
from emberkv._checks import DTYPES, check_choice, check_integer, name_of
from emberkv._device import caching_allocator, gpu_of
from emberkv._store import StoreUse

Policy = Literal["lru", "lfu", "epoch_lru", "epoch_lfu", "custom", "no_eviction"]
AllocatorName = Literal["torch", "cuda"]


# Those that the C++ options take under the same name, each with its least value.
_INTEGERS = {"capacity": 1, "dim": 1, "hash_seed": 0, "lfu_half_life": 0}


def native_options(given: Mapping[str, Any]) -> _core.Options:
    """Picks its values from the arguments of HashTable, which modules have too."""
    check_choice("policy", given["policy"], _core.Policy.__members__)
    options = _core.Options()
    for name, least in _INTEGERS.items():
        setattr(options, name, check_integer(name, given[name], least))
    options.max_capacity = options.capacity
    for name, least in {"max_capacity": options.capacity, "hbm_budget": 0}.items():
        if given[name] is not None:
            setattr(options, name, check_integer(name, given[name], least))
    options.policy = _core.Policy[given["policy"]]
    options.track_changes = bool(given["track_changes"])
    options.track_age = bool(given["track_age"])
    if use := StoreUse.of(given["store"]):
        options.store = use.native()
        if use.origin is not None:
            options.store_origin = use.origin
    place(options, given["device"], given["allocator"], given["threads"])
    return options


def place(
    options: _core.Options | _core.Overrides,
    device: str,
    allocator: AllocatorName,
    threads: int | None,
) -> None:
    check_choice("allocator", allocator, ("torch", "cuda"))
    if threads is not None:
        options.threads = check_integer("threads", threads, least=1, bits=31)
    options.device = _core.Device.cpu if device == "cpu" else _core.Device.cuda
    if device != "cpu":
        options.gpu = gpu_of(device)
        if allocator == "torch":
            options.allocator = caching_allocator(options.gpu)


def resolve_dtype(dtype: Any) -> Any:
    """Gives NumPy's or PyTorch's."""
    if dtype == "bfloat16":
        import torch

        dtype = torch.bfloat16
    elif not is_torch(dtype):
        dtype = np.dtype(dtype)
    check_choice("dtype", name_of(dtype), DTYPES)
    return dtype
