"""Carries NumPy arrays and PyTorch tensors to a table, and results back as the same kind."""

import sys
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from emberkv._checks import (
    INTEGERS,
    check_device,
    check_dtype,
    check_flat,
    check_integer,
    check_shape,
    name_of,
)
from emberkv._device import capturing


def is_torch(value: Any) -> bool:
    """Whether this is a tensor or a torch.dtype, neither of which can exist before the import."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, (torch.Tensor, torch.dtype))


def as_buffer(array: Any) -> Any:
    """What the extension takes. Tensor.__dlpack__ would tie the current stream to the default."""
    if array is None or isinstance(array, np.ndarray):
        return array
    return sys.modules["torch"].to_dlpack(array)


def check_unsigned(name: str, scores: Any) -> None:
    """In a tensor, int64 stands for the bits of a uint64. Any other negative score is a mistake."""
    dtype = name_of(scores.dtype)
    if dtype.startswith("u") or (dtype == "int64" and is_torch(scores)):
        return
    if is_torch(scores) and (
        sys.modules["torch"].compiler.is_compiling() or capturing(str(scores.device))
    ):
        raise TypeError(f"{name} of {dtype} cannot be checked in a graph: give them as int64")
    if (scores < 0).any():
        raise ValueError(f"{name} must not be negative")


@dataclass(frozen=True)
class Arrays:
    """The arrays of one call on a table."""

    device: str
    gives_tensors: bool

    def keys(self, keys: Any, name: str = "keys") -> Any:
        keys = self._integers(name, keys)
        check_flat(name, keys)
        return self._place(name, keys, "int64")

    def scores(self, scores: Any, count: int) -> Any:
        scores = self._integers("scores", scores, least=0)
        check_shape("scores", scores, (count,))
        check_unsigned("scores", scores)
        return self._place("scores", scores, "int64")

    def rows(self, name: str, rows: Any, shape: tuple[int, ...], dtype: str) -> Any:
        if isinstance(rows, list | tuple):
            rows = self._rows_from_list(name, rows, dtype)
        elif not is_torch(rows):
            rows = _plain(name, rows)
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
    def _integers(name: str, values: Any, least: int = -(2**63)) -> Any:
        if not is_torch(values):
            array = _plain(name, values)
            # NumPy makes floats of an empty list, and of small integers beside those from 2**63.
            if array.size == 0:
                array = array.astype(np.int64)
            elif array.dtype.kind in "fO" and array.ndim == 1 and _are_integers(values):
                bits = [check_integer(f"each of {name}", each, least) % 2**64 for each in values]
                array = np.array(bits, np.uint64)
            values = array
        check_dtype(name, values, INTEGERS)
        return values

    def _rows_from_list(self, name: str, rows: Any, dtype: str) -> Any:
        """A float may be rounded, and nothing else may change."""
        if dtype == "bfloat16":
            import torch

            wide = self._rows_from_list(name, rows, "float32")
            return torch.from_numpy(wide).to(self.device, torch.bfloat16)
        given = np.asarray(rows)
        if given.dtype.kind not in "biuf" and not all(isinstance(x, Real) for x in given.flat):
            raise TypeError(f"{name} must hold only numbers")
        with suppress(FloatingPointError, OverflowError), np.errstate(over="raise"):
            array = np.asarray(rows, dtype)
            if array.dtype.kind == "f" or np.array_equal(array, np.asarray(rows, object)):
                return array
        raise ValueError(f"{name} has a number that this table's {dtype} cannot hold")

    def _place(self, name: str, array: Any, dtype: str) -> Any:
        """Makes the array dense, and of the kind that new() gives. It copies only if it must."""
        if not is_torch(array) and min(array.strides) < 0:
            array = array.copy()  # NumPy takes a reversed view of one item for dense.
        if not is_torch(array) and self.device == "cpu" and not self.gives_tensors:
            return np.require(array, dtype, ["C", "A"])
        import torch

        if not is_torch(array):
            array = torch.from_numpy(np.require(array, dtype, ["C", "A", "W"])).to(self.device)
        check_device(name, array, self.device)
        tensor = array.detach().to(getattr(torch, dtype)).resolve_neg().contiguous()
        return self.give(tensor) if self.device == "cpu" else tensor


def _plain(name: str, values: Any) -> Any:
    """As an array in this machine's byte order."""
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise ValueError(f"{name} has masked items: leave them out, or call filled()")
    array = np.asarray(values)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _are_integers(values: Any) -> bool:
    return all(isinstance(each, Integral) for each in values)
