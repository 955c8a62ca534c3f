"""Checks what a module is called with, and brings it into the form that the operators take."""

from typing import Any

import torch
from torch import Tensor

from emberkv._checks import (
    INTEGERS,
    check_device,
    check_dtype,
    check_flat,
    check_scores,
    check_shape,
)
from emberkv.torch._call import POOLING_NUMBERS, Feature
from emberkv.torch._config import TableConfig

_FLOATS = ("float32", "float16", "bfloat16")  # Under autocast, weights may be any of these.


class FeatureReader:
    """Reads the arguments of one feature. Errors start with `label`, to say which it is."""

    def __init__(
        self, table: int, config: TableConfig, mode: str, include_last_offset: bool, label: str = ""
    ) -> None:
        self.table = table
        self.dim = config.dim
        self.policy = config.policy
        self.mode = mode
        self.include_last_offset = include_last_offset
        self.label = label

    def sequence(
        self, device: torch.device, training: bool, ids: Tensor, scores: Tensor | None
    ) -> Feature:
        self._check("ids", ids, INTEGERS, device)
        return Feature(
            self.table,
            self.dim,
            POOLING_NUMBERS["none"],
            offsets_include_end=False,
            ids=_flat(ids, torch.int64),
            scores=self._scores(device, training, ids, scores),
        )

    def bags(
        self,
        device: torch.device,
        training: bool,
        ids: Tensor,
        offsets: Tensor | None = None,
        weights: Tensor | None = None,
        scores: Tensor | None = None,
    ) -> Feature:
        self._check("ids", ids, INTEGERS, device)
        return Feature(
            self.table,
            self.dim,
            POOLING_NUMBERS[self.mode],
            offsets_include_end=self.include_last_offset and offsets is not None,
            ids=_flat(ids, torch.int64),
            offsets=self._offsets(device, ids, offsets),
            weights=self._weights(device, ids, weights),
            scores=self._scores(device, training, ids, scores),
        )

    def _scores(
        self, device: torch.device, training: bool, ids: Tensor, scores: Tensor | None
    ) -> Tensor | None:
        check_scores(f"{self.label}scores", scores, self.policy, needed=training)
        if scores is None:
            return None
        self._check("scores", scores, INTEGERS, device, like=ids)
        return _flat(scores, torch.int64)

    def _weights(self, device: torch.device, ids: Tensor, weights: Tensor | None) -> Tensor | None:
        if weights is None:
            return None
        if self.mode != "sum":
            raise ValueError(f"{self.label}per_sample_weights need mode='sum', not {self.mode!r}")
        self._check("per_sample_weights", weights, _FLOATS, device, like=ids)
        return _flat(weights, torch.float32)

    def _offsets(self, device: torch.device, ids: Tensor, offsets: Tensor | None) -> Tensor:
        """Their values are left to the table, which can check them without waiting."""
        if offsets is None:
            if ids.ndim != 2:
                raise ValueError(
                    f"{self.label}offsets are needed unless ids has two dimensions, "
                    f"and its shape is {tuple(ids.shape)}"
                )
            return torch.arange(ids.shape[0], device=ids.device) * ids.shape[1]
        check_flat(f"{self.label}ids, when offsets are given,", ids)
        self._check("offsets", offsets, INTEGERS, device)
        check_flat(f"{self.label}offsets", offsets)
        if self.include_last_offset and offsets.shape[0] == 0:
            raise ValueError(f"{self.label}offsets cannot be empty under include_last_offset")
        return _flat(offsets, torch.int64)

    def _check(
        self, name: str, value: Any, dtypes: tuple[str, ...], device: torch.device, like: Any = None
    ) -> None:
        name = self.label + name
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
        check_dtype(name, value, dtypes)
        if value.device != device:  # Comparing costs less than spelling the devices.
            check_device(name, value, str(device))
        if like is not None:
            check_shape(name, value, like.shape)


def _flat(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.dtype == dtype and tensor.ndim == 1 and tensor.is_contiguous():
        return tensor  # Asking costs an eager step less than three calls that do nothing.
    return tensor.to(dtype).contiguous().flatten()
