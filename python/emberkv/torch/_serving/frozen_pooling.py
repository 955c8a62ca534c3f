"""A call on frozen tables, in stock operations. A graph cannot raise, so bad offsets give NaN."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from emberkv.torch._call import MEAN, UNPOOLED, Call, Feature, read_columns
from emberkv.torch._serving.frozen_table import FrozenTable
from emberkv.torch._serving.read_only import ReadOnlyTables


class FrozenTables(ReadOnlyTables):
    def __init__(
        self, tables: Sequence[FrozenTable], include_last_offset: bool, output_dtype: torch.dtype
    ) -> None:
        super().__init__("cpu", output_dtype)
        self.tables: Any = nn.ModuleList(tables)
        self._include_last_offset = include_last_offset

    def forward(self, call: Call) -> list[Tensor]:
        if call.columns:
            outputs = [self._flat(call)]
        else:
            outputs = [self._listed(feature) for feature in call.features]
        return [each.to(self.like_output.dtype) for each in outputs]

    def _listed(self, feature: Feature) -> Tensor:
        ids, bounds = feature.ids, feature.offsets
        if bounds is None:
            return self._pooled(feature, None)
        if not self._include_last_offset:
            bounds = torch.cat([bounds, bounds.new_full((1,), ids.shape[0])])
        return _or_nan(self._pooled(feature, bounds), bounds, ids)

    def _flat(self, call: Call) -> Tensor:
        [batch] = call.features
        ids, bags, all_bounds = batch.ids, batch.bags, batch.offsets
        parts, places = [], []
        for number, table, pooling in read_columns(call.columns):
            if all_bounds is None:
                bounds = None
                own = torch.arange(ids.shape[0] // call.count, device=ids.device)
                own = own + number * own.shape[0]
            else:
                bounds = all_bounds.narrow(0, number * bags, bags + 1).clamp(0, ids.shape[0])
                size = (bounds[-1] - bounds[0]).clamp(min=0).item()
                torch._check(size >= 0)
                # On a GPU, Inductor tunes its kernels on a made-up size, and checks their indices.
                own = (torch.arange(size, device=ids.device) + bounds[0]).clamp(
                    max=ids.shape[0] - 1
                )
                bounds = bounds - bounds[0]
            weights = None if batch.weights is None else batch.weights.index_select(0, own)
            column = Feature(table, 0, pooling, bags, ids.index_select(0, own), None, weights)
            parts.append(self._pooled(column, bounds))
            places.append(own)
        if batch.pooling == UNPOOLED:
            output = parts[0].new_zeros(ids.shape[0], batch.dim)
            output = output.index_copy(0, torch.cat(places), torch.cat(parts))
        else:
            output = torch.cat(parts, 1)
        return output if all_bounds is None else _or_nan(output, all_bounds, ids)

    def _pooled(self, feature: Feature, bounds: Tensor | None) -> Tensor:
        """Without the `bounds` of the bags, all have one size."""
        table = self.tables[feature.table]
        rows: Tensor = table(feature.ids)
        if feature.pooling == UNPOOLED:
            return rows
        if feature.weights is not None:
            rows = rows * feature.weights[:, None]
        members = rows.new_ones(rows.shape[0], 1)
        if table.padding_idx is not None:
            counts = (feature.ids != table.padding_idx)[:, None]
            rows, members = torch.where(counts, rows, 0.0), counts.float()
        sums = _sum_bags(rows, feature.bags, bounds)
        if feature.pooling == MEAN:
            sums = sums / _sum_bags(members, feature.bags, bounds).clamp(min=1)
        return sums


def _sum_bags(rows: Tensor, bags: int, bounds: Tensor | None) -> Tensor:
    size, dim = rows.shape
    if bounds is None:
        return rows.view(bags, size // bags if bags > 0 else 0, dim).sum(1)
    # An id's bag is the number of bags that end before it.
    ends = bounds[1:].clamp(0, size)
    endings = ends.new_zeros(size + 1).scatter_add(0, ends, torch.ones_like(ends))
    bag_of = endings.cumsum(0).narrow(0, 0, size).clamp(max=bags)
    sums = rows.new_zeros(bags + 1, dim).scatter_add(0, bag_of[:, None].expand(size, dim), rows)
    return sums.narrow(0, 0, bags)


def _or_nan(output: Tensor, bounds: Tensor, ids: Tensor) -> Tensor:
    ascend = (bounds[1:] < bounds[:-1]).sum() == 0
    return torch.where(ascend & (bounds[0] == 0) & (bounds[-1] == ids.shape[0]), output, torch.nan)
