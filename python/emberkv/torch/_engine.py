"""The C++ Embeddings behind one module, with what the host keeps beside it."""

from __future__ import annotations

import secrets
import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.dlpack import to_dlpack

from emberkv import _core
from emberkv._checks import check_integer
from emberkv._device import current_stream, resolve_device
from emberkv._hash_table import HashTable
from emberkv._prefetch import Prefetcher
from emberkv.torch import _state
from emberkv.torch._call import Feature
from emberkv.torch._config import ModuleConfig, TableConfig

_engines: weakref.WeakValueDictionary[int, Engine] = weakref.WeakValueDictionary()


class Engine:
    """Stays the same object while its `core` is made anew, for another device.

    Attributes:
        forward_handle, backward_handle: Stand for the engine in operators, which take no objects.
            As tensors, they let one compiled graph serve every module of the same shape. There are
            two because autograd would refuse one that a later forward had "changed".
        anchor: The module's only parameter. Its value means nothing: it makes autograd reach the
            backward, and lets requires_grad_() and zero_grad() on a whole model reach the tables.
        scale: Under `accumulate`, step() multiplies by this tensor's *gradient*. That starts at 1,
            and a GradScaler unscales and inspects it like any other.
    """

    def __init__(self, configs: dict[str, TableConfig], shared: ModuleConfig) -> None:
        self.configs = configs
        self.tables = [HashTable.__new__(HashTable) for _ in configs]
        self.scale = torch.zeros(1, dtype=torch.float32, device="cpu")
        shared = replace(shared, device=resolve_device(shared.device))
        self._adopt(_make_core(configs, shared), shared)
        self.rates = [config.optimizer.lr for config in configs.values()]
        self.anchor = nn.Parameter(torch.zeros(1, dtype=torch.float32, device=self.device))
        number = secrets.randbits(63)  # So that a graph from another process finds no engine.
        self.forward_handle = torch.tensor([number], device="cpu")
        self.backward_handle = self.forward_handle.clone()
        _engines[number] = self

    @staticmethod
    def of(handle: Tensor) -> Engine | None:
        return _engines.get(int(handle))

    def _adopt(self, core: _core.Embeddings, shared: ModuleConfig) -> None:
        """Also points the handles that users may hold at the new tables."""
        device = str(shared.device)
        for number, config in enumerate(self.configs.values()):
            table = core.table(number, config._element_type())
            self.tables[number]._attach(table, device, config.dtype)
        self.core = core
        self.shared = shared
        self.device = device
        self.torch_device = torch.device(device)
        self._prefetcher = Prefetcher(device)
        self.scale.grad = None
        self.scale.data = self.scale.to(device)  # In place, because the optimizer holds it.
        self.scale.grad = torch.ones_like(self.scale)

    def set_seed(self, seed: int) -> None:
        self.core.set_seed(seed, self.stream())
        self.shared = replace(self.shared, seed=seed)

    def move(self, device: str) -> None:
        """The old tables stay in use unless the new ones are complete."""
        moved = Engine(self.configs, replace(self.shared, device=device))
        _state.restore(moved, _state.save(self))
        self._adopt(moved.core, moved.shared)

    def stream(self) -> int:
        return current_stream(self.device)

    def forward(
        self, features: Sequence[_core.Feature], outputs: Sequence[Tensor], tape: Tensor | None
    ) -> None:
        """Without a tape, this only looks the ids up."""
        lent = [*map(to_dlpack, outputs)]
        if tape is None:
            self.core.lookup(features, lent, self.stream())
        else:
            self.core.forward(features, lent, to_dlpack(tape), self.stream())

    def backward(
        self, features: Sequence[_core.Feature], gradients: Sequence[Tensor | None], tape: Tensor
    ) -> None:
        if self.shared.accumulate:
            self.begin_accumulating(gradients)
        self.core.backward(features, lend_gradients(gradients), to_dlpack(tape), self.stream())

    def begin_accumulating(self, gradients: Sequence[Tensor | None]) -> None:
        if self.anchor.grad is None:  # Somebody has called zero_grad() on the model.
            self.drop_gradients()
            self.anchor.grad = torch.zeros_like(self.anchor)
        for gradient in gradients:
            if gradient is not None:
                self._scale().add_(gradient.detach().sum() * 0)  # NaN if any overflowed.

    def has_tiers(self) -> bool:
        return any(config.hbm_budget is not None for config in self.configs.values())

    def prefetch(self, features: Sequence[Feature]) -> None:
        if self.has_tiers():
            native = [feature.native() for feature in features]
            self.prefetch_native(native, [feature.ids for feature in features])

    def prefetch_native(self, features: Sequence[_core.Feature], ids: Sequence[Tensor]) -> None:
        self._prefetcher.run(ids, partial(self.core.prefetch, features))
        self.forward([], [], None)

    def step(self, loss_scale: Tensor | None) -> None:
        if loss_scale is not None:
            self._scale().div_(loss_scale.to(self.device, non_blocking=True))
        self.core.step(to_dlpack(self._scale()), self.stream())
        self._scale().fill_(1)

    def drop_gradients(self) -> None:
        if self.shared.accumulate:
            self.core.drop_gradients(self.stream())
            self._scale().fill_(1)

    def set_lr(self, table: int, lr: float) -> None:
        self.core.set_lr(table, lr, self.stream())
        self.rates[table] = lr

    def _scale(self) -> Tensor:
        assert self.scale.grad is not None
        return self.scale.grad

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.configs, self.shared, self.anchor, _state.save(self))


def _make_core(configs: dict[str, TableConfig], shared: ModuleConfig) -> _core.Embeddings:
    device = str(shared.device)
    return _core.make_embeddings(
        [config._native(config._options(device, shared.allocator)) for config in configs.values()],
        _core.EmbeddingOptions(
            check_integer("seed", shared.seed), shared.accumulate, shared.check_offsets
        ),
    )


def lend_gradients(gradients: Sequence[Tensor | None]) -> list[Any]:
    return [None if each is None else to_dlpack(_with_dense_rows(each)) for each in gradients]


def _with_dense_rows(gradient: Tensor) -> Tensor:
    """The rows may lie apart, as they do behind a torch.cat, and so need no copy."""
    between_rows, within_row = gradient.stride()
    dense = within_row == 1 and between_rows >= gradient.shape[1]
    return gradient if dense else gradient.contiguous()


def _unpickle(
    configs: dict[str, TableConfig],
    shared: ModuleConfig,
    anchor: nn.Parameter,
    saved: dict[str, Tensor],
) -> Engine:
    engine = Engine(configs, replace(shared, device=anchor.device))  # So map_location counts.
    engine.anchor = anchor
    _state.restore(engine, saved)
    return engine
