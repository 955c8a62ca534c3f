"""Turns the keyword arguments that tables and modules share into the C++ table's options."""

from typing import Literal

from emberkv import _core
from emberkv._checks import check_choice, check_integer
from emberkv._device import caching_allocator, gpu_of

Policy = Literal["lru", "lfu", "epoch_lru", "epoch_lfu", "custom", "no_eviction"]
AllocatorName = Literal["torch", "cuda"]


def native_options(
    capacity: int,
    max_capacity: int | None,
    dim: int,
    policy: Policy,
    device: str,
    allocator: AllocatorName,
) -> _core.Options:
    check_choice("policy", policy, _core.Policy.__members__)
    check_choice("allocator", allocator, ("torch", "cuda"))
    options = _core.Options()
    options.capacity = options.max_capacity = check_integer("capacity", capacity, least=1)
    if max_capacity is not None:
        options.max_capacity = check_integer("max_capacity", max_capacity, least=capacity)
    options.dim = check_integer("dim", dim, least=1)
    options.policy = _core.Policy[policy]
    options.device = _core.Device.cpu if device == "cpu" else _core.Device.cuda
    if device != "cpu":
        options.gpu = gpu_of(device)
        if allocator == "torch":
            options.allocator = caching_allocator(options.gpu)
    return options
