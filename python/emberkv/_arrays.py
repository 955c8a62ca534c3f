"""Carries NumPy arrays and PyTorch tensors to a table, and results back as the same kind."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from emberkv._checks import INTEGERS, check_device, check_dtype, check_flat, check_shape, name_of


def is_torch(value: Any) -> bool:
    """Whether this is a tensor or a torch.dtype, neither of which can exist before the import."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, (torch.Tensor, torch.dtype))


def lend(array: Any) -> Any:
    """What the extension takes. Tensor.__dlpack__ would tie the current stream to the default."""
    if array is None or isinstance(array, np.ndarray):
        return array
    return sys.modules["torch"].to_dlpack(array)


@dataclass(frozen=True)
class Arrays:
    """The arrays of one call on a table."""

    device: str
    gives_tensors: bool

    def keys(self, keys: Any) -> Any:
        keys = self._integers("keys", keys)
        check_flat("keys", keys)
        return self._place("keys", keys, "int64")

    def scores(self, scores: Any, count: int) -> Any:
        scores = self._integers("scores", scores)
        check_shape("scores", scores, (count,))
        if not is_torch(scores) and (scores < 0).any():
            raise ValueError("scores must not be negative")
        return self._place("scores", scores, "int64")

    def rows(self, name: str, rows: Any, shape: tuple[int, int], dtype: str) -> Any:
        if not is_torch(rows):
            rows = np.asarray(rows, dtype if isinstance(rows, list | tuple) else None)
        check_dtype(name, rows, [dtype])
        check_shape(name, rows, shape)
        return self._place(name, rows, dtype)

    def new(self, shape: tuple[int, ...], dtype: str, *, zeroed: bool = False) -> Any:
        if self.device == "cpu" and not self.gives_tensors:
            return (np.zeros if zeroed else np.empty)(shape, dtype)
        import torch

        make = torch.zeros if zeroed else torch.empty
        return make(shape, dtype=getattr(torch, dtype), device=self.device)

    def copy(self, array: Any) -> Any:
        copy = self.new(array.shape, name_of(array.dtype))
        copy[...] = array
        return copy

    def give(self, result: Any) -> Any:
        return result.numpy(force=True) if is_torch(result) and not self.gives_tensors else result

    def give_scores(self, scores: Any) -> Any:
        return scores if self.gives_tensors else self.give(scores).view(np.uint64)

    @staticmethod
    def _integers(name: str, values: Any) -> Any:
        if not is_torch(values):
            values = np.asarray(values)
            if values.size == 0:  # NumPy makes floats of an empty list.
                values = values.astype(np.int64)
        check_dtype(name, values, INTEGERS)
        return values

    def _place(self, name: str, array: Any, dtype: str) -> Any:
        """Makes the array dense, and of the kind that new() gives. It copies only if it must."""
        if not is_torch(array) and self.device == "cpu" and not self.gives_tensors:
            return np.require(array, dtype, ["C", "A"])
        import torch

        if not is_torch(array):
            array = torch.from_numpy(np.require(array, dtype, ["C", "A", "W"])).to(self.device)
        check_device(name, array, self.device)
        tensor = array.detach().to(getattr(torch, dtype)).resolve_neg().contiguous()
        return self.give(tensor) if self.device == "cpu" else tensor
