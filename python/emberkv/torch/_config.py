"""What is chosen once: for each table of a module, and for the module as a whole."""

from dataclasses import KW_ONLY, dataclass, field

import torch

from emberkv import _core
from emberkv._checks import check_choice, check_integer, name_of
from emberkv._initializers import Initializer, Uniform
from emberkv._optimizers import SGD, Optimizer
from emberkv._options import AllocatorName, Policy, native_options


@dataclass(frozen=True)
class TableConfig:
    """One embedding table.

    Args:
        capacity: How many ids the table holds.
        dim: Elements in an embedding.
        optimizer: Such as emberkv.Adagrad(lr=0.1).
        initializer: Such as emberkv.Normal(std=0.01).
        policy: Which ids a full table evicts. Under "custom", training brings a score for each id.
        max_capacity: If given, the table grows to this before it evicts anything.
        dtype: Of the stored rows: float32, or float16 or bfloat16 with stochastic rounding.
        admit_after: An id gets a row once training has seen it this often.
        admission_counters: How many 2-byte counters keep those counts; 0 leaves it to the table.
        track_changes: Lets save_delta() tell what has changed, for 32 bytes an id.
        hbm_budget: The most bytes of rows, padding and optimizer state to keep in GPU memory. The
            rest are in pinned host memory.
        hash_seed: A secret keeps outsiders from choosing ids that collide. It changes no result.
        lfu_half_life: Under "lfu", counts halve after this many times `capacity` uses; 0 is never.
    """

    capacity: int
    dim: int
    _: KW_ONLY
    optimizer: Optimizer = field(default_factory=SGD)
    initializer: Initializer = field(default_factory=Uniform)
    policy: Policy = "lru"
    max_capacity: int | None = None
    dtype: torch.dtype = torch.float32
    admit_after: int = 1
    admission_counters: int = 0
    track_changes: bool = False
    hbm_budget: int | None = None
    hash_seed: int = field(default=0, repr=False)
    lfu_half_life: int = _core.Options().lfu_half_life

    def _options(self, device: str, allocator: AllocatorName) -> _core.Options:
        return native_options(
            self.capacity,
            self.max_capacity,
            self.dim,
            self.policy,
            device,
            allocator,
            self.track_changes,
            self.hbm_budget,
            self.hash_seed,
            self.lfu_half_life,
        )

    def _element_type(self) -> _core.ElementType:
        if not isinstance(self.dtype, torch.dtype):
            raise TypeError(f"dtype must be a torch.dtype, not {self.dtype!r}")
        check_choice("dtype", name_of(self.dtype), ("float32", "float16", "bfloat16"))
        return _core.ElementType[name_of(self.dtype)]

    def _native(self, options: _core.Options) -> _core.EmbeddingTable:
        if not isinstance(self.optimizer, Optimizer):
            raise TypeError(f"optimizer must be like emberkv.SGD(), not {self.optimizer!r}")
        if not isinstance(self.initializer, Initializer):
            raise TypeError(f"initializer must be like emberkv.Normal(), not {self.initializer!r}")
        return _core.EmbeddingTable(
            options,
            self._element_type(),
            self.initializer._native(),
            self.optimizer._native(),
            check_integer("admit_after", self.admit_after, least=1, bits=16),
            check_integer("admission_counters", self.admission_counters),
        )


@dataclass(frozen=True, kw_only=True)
class ModuleConfig:
    """What all tables of a module share.

    Args:
        device: "cpu", "cuda" or "cuda:N"; by default PyTorch's default device.
        seed: For initializers and stochastic rounding; by default drawn from PyTorch's generator.
        accumulate: Makes backward keep its gradients for `optimizer.step()`, not apply them.
            A GradScaler needs this, or the rows are trained on scaled gradients.
        check_offsets: On a GPU, bad offsets make a later call raise. This makes the call itself
            wait, and raise.
        allocator: GPU memory comes from PyTorch's caching allocator, or else cudaMallocAsync.
    """

    device: str | torch.device = field(default_factory=torch.get_default_device)
    seed: int = field(default_factory=lambda: int(torch.randint(2**63 - 1, (), device="cpu")))
    accumulate: bool = False
    check_offsets: bool = False
    allocator: AllocatorName = "torch"
