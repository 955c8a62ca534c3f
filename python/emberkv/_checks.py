"""Argument checks. Each error names the argument, and says what it should have been."""

from collections.abc import Collection
from numbers import Integral
from typing import Any

INTEGERS = ("int64", "int32", "int16", "int8", "uint64", "uint32", "uint16", "uint8")
DTYPES = ("float32", "float16", "bfloat16", "float64", *INTEGERS, "bool")


def check_integer(name: str, value: Any, least: int = 0, bits: int = 64) -> int:
    if not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not least <= int(value) < 2**bits:
        raise ValueError(f"{name} must be at least {least} and below 2**{bits}, not {value}")
    return int(value)


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def name_of(dtype: Any) -> str:
    """The name that NumPy and PyTorch share for a dtype, such as "float32"."""
    return str(dtype).removeprefix("torch.")


def check_dtype(name: str, array: Any, dtypes: Collection[str]) -> None:
    if name_of(array.dtype) not in dtypes:
        wanted = "an integer dtype" if dtypes == INTEGERS else f"dtype {' or '.join(dtypes)}"
        raise TypeError(f"{name} must have {wanted}, not {name_of(array.dtype)}")


def check_shape(name: str, array: Any, shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, not {tuple(array.shape)}")


def check_flat(name: str, array: Any) -> None:
    if array.ndim != 1:
        raise ValueError(f"{name} must have one dimension, not shape {tuple(array.shape)}")


def check_device(name: str, tensor: Any, device: str) -> None:
    if str(tensor.device) != device:
        raise ValueError(f"{name} is on {tensor.device}, but the table is on {device}")


def check_scores(name: str, scores: Any, policy: str, *, needed: bool) -> None:
    if scores is not None and policy != "custom":
        raise ValueError(f"{name} are only for policy='custom', and this table's is {policy!r}")
    if scores is None and policy == "custom" and needed:
        raise ValueError(f"{name} are needed, because this table's policy is 'custom'")
