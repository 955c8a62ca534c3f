"""One table as tensors and stock operations, of which torch.export, Inductor and ONNX know all.

Ids are found by their hash, which is one-to-one. The hashes are sorted, and their top bits index a
directory, so a binary search of about four steps finishes the job.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from emberkv import _core
from emberkv.torch._config import TableConfig

_SCALE_BYTES = 4  # A quantized row begins with its scale and bias, in float16.


def _signed(bits: int) -> int:
    return (bits + 2**63) % 2**64 - 2**63


def _shifted(bits: Tensor, by: int) -> Tensor:
    """To the right, as if they were unsigned."""
    return torch.bitwise_right_shift(bits, by) & ((1 << (64 - by)) - 1)


def _mix_bits(x: Tensor) -> Tensor:
    """This and _initial_rows() restate src/embedding/trainer/initializer.h."""
    x = (x ^ _shifted(x, 33)) * _signed(0xFF51AFD7ED558CCD)
    x = (x ^ _shifted(x, 33)) * _signed(0xC4CEB9FE1A85EC53)
    return x ^ _shifted(x, 33)


def _normal_quantile(share: Tensor) -> Tensor:
    t = (-2 * torch.minimum(share, 1 - share).clamp(min=2**-24).log()).sqrt()
    distance = t - (2.515517 + t * (0.802853 + t * 0.010328)) / (
        1 + t * (1.432788 + t * (0.189269 + t * 0.001308))
    )
    return torch.where(share < 0.5, -distance, distance)


def _initial_rows(hashes: Tensor, draws: Tensor, initial: Sequence[float]) -> Tensor:
    start, span, low, high, mean, deviation = initial
    unit = (_shifted(_mix_bits(hashes[:, None] + draws), 41).double() + 0.5) * 2**-23
    values = (unit * span + start).float()  # It is rounded once, as by a fused multiply-add.
    if deviation > 0:
        values = (_normal_quantile(values).double() * deviation + mean).float()
    return values.clamp(low, high)


class FrozenTable(nn.Module):
    """Its forward gives a float32 row for each of some flat ids."""

    seed: Tensor
    hashes: Tensor
    draws: Tensor
    directory: Tensor
    rows: Tensor
    scales: Tensor

    def __init__(
        self,
        config: TableConfig,
        seed: int,
        ids: Tensor,
        encoded: Tensor,
        row_type: _core.RowType,
        zeros_for_unseen: bool,
    ) -> None:
        """`encoded` has each id's row as a replica would keep it."""
        super().__init__()
        self.dim, self.size, self.padding_idx = config.dim, len(ids), config.padding_idx
        self._row_type, self._trained_in = row_type.name, config.dtype
        self.register_buffer("seed", ids.new_tensor([_signed(seed)]))
        start, end, *rest = _core.initial_values(config.initializer._native())
        span = float(np.float32(end - start))
        self._initial = None if zeros_for_unseen else (start, span, *rest)
        # In the forward, Inductor would make this an overflowing index, which C++ miscompiles.
        columns = torch.arange(1, self.dim + 1, device="cpu")
        self.register_buffer("draws", columns * _signed(0x9E3779B97F4A7C15))

        hashes, order = self._hash(ids).sort()
        self._bits = max(len(ids).bit_length() - 1, 1)
        counts = self._bucket(hashes).bincount(minlength=2**self._bits)
        self._steps = int(counts.max()).bit_length()
        ending = hashes.new_full((2**self._steps,), 2**63 - 1)
        self.register_buffer("hashes", torch.cat([hashes, ending]))
        starts = counts.cumsum(0) - counts
        self.register_buffer("directory", starts.int() if len(ids) < 2**31 else starts)

        rows = encoded.new_zeros(len(ids) + 1, encoded.shape[1])  # The last is for unseen ids.
        torch.index_select(encoded, 0, order, out=rows[:-1])
        if self._row_type.startswith("int"):
            self.register_buffer("scales", rows[:, :_SCALE_BYTES].clone().view(torch.float16))
            self.register_buffer("rows", rows[:, _SCALE_BYTES:].clone())
        else:
            self.register_buffer("rows", rows.view(getattr(torch, self._row_type)))

    def forward(self, ids: Tensor) -> Tensor:
        hashes = self._hash(ids)
        places = self.directory.index_select(0, self._bucket(hashes)).long()
        for step in [2**power for power in reversed(range(self._steps))]:
            is_later = self.hashes.index_select(0, places + (step - 1)) < hashes
            places = torch.where(is_later, places + step, places)
        found = (self.hashes.index_select(0, places) == hashes) & (places < self.size)
        rows = self._rows_at(torch.where(found, places, self.size))
        if self._initial is None:
            return rows
        # Few ids are unseen, and making a row costs many times more than reading one.
        unseen = ~found if self.padding_idx is None else ~found & (ids != self.padding_idx)
        unseen = unseen.nonzero()[:, 0]
        initial = _initial_rows(hashes.index_select(0, unseen), self.draws, self._initial)
        return rows.index_copy(0, unseen, initial.to(self._trained_in).float())

    def _hash(self, ids: Tensor) -> Tensor:
        return _mix_bits(_mix_bits(ids) ^ self.seed)

    def _bucket(self, hashes: Tensor) -> Tensor:
        return _shifted(hashes, 64 - self._bits) ^ (1 << (self._bits - 1))  # In signed order.

    def _rows_at(self, places: Tensor) -> Tensor:
        rows = self.rows.index_select(0, places)
        if not self._row_type.startswith("int"):
            return rows.float()
        if self._row_type == "int4":
            rows = torch.stack([rows.long() & 15, _shifted(rows.long(), 4)], 2).flatten(1)
        scales = self.scales.index_select(0, places).float()
        return rows[:, : self.dim].float() * scales[:, :1] + scales[:, 1:]

    def extra_repr(self) -> str:
        return f"{self.size}, {self.dim}, dtype={self._row_type}"
