"""A module's one parameter, which stands for its rows.

It makes autograd reach the module, and shows which optimizer holds it. Code that writes to it, or
takes a loss from it, has missed the rows and must not go unnoticed.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunctionSubclass as AsPlainTensors

from emberkv._device import capturing
from emberkv.torch._training.parameter import AnchorParameter, owners, replace_untracked, untracked
from emberkv.torch._training.values import RowValues

#: The parameter is a matrix, for code that picks parameters by their dimensions.
SHAPE = (1, 1)

# Not 0, or a penalty would give it no gradient.
_VALUE = 2.0**-20

_WRITTEN = (
    "something has written to the parameter of an EmberKV module, as weight averaging, nn.init, "
    "clamping or a hand-written update does, but the rows are not in it. Choose first values with "
    "initializer= or from_pretrained(), train with a torch.optim optimizer, copy rows with "
    "load_state_dict(), and change them with table.export() and table.assign()"
)
_STATE_WRITTEN = (
    "something has changed the tensors of an EmberKV module's state_dict() in place, as dcp.load() "
    "and a moving average do, but they are copies and the rows have not changed. To replace the "
    "rows, call load_state_dict(). To compute with them, use table.export() and insert_or_assign()"
)
_STATE_COMPUTED = (
    "the state's floats have been averaged or changed, but its rows are bytes and have not. To "
    "compute with rows, use table.export() and insert_or_assign(). To load them as they are, take "
    "this entry and the anchor beside it from one state_dict()"
)
_USED = (
    "the loss uses the parameter of an EmberKV module, as a penalty over parameters() does, but "
    "the rows are not in it. Leave that parameter out, and give the optimizer a weight_decay or "
    "put the penalty on the module's outputs"
)
_HOOKED = (
    "a hook changes the gradient of an EmberKV module's parameter, but the rows' gradient does not "
    "pass through it. Hook the module's output, or scale or clip .grad after the backward"
)


class _UseCheck:
    """Raises once the parameter is seen to get a gradient of its own.

    The host must not wait for a GPU, so there it looks now and then, and learns a little late.
    """

    def __init__(self) -> None:
        self._calls = 0
        self._copy: tuple[Tensor, Any] | None = None

    def __call__(self, gradient: Tensor) -> None:
        if not gradient.is_cuda or type(gradient) is not Tensor:
            return self._expect_zero(gradient)
        self._calls += 1
        due = self._calls <= 4 or self._calls % 64 == 0
        if (not due and self._copy is None) or capturing(str(gradient.device)):
            return
        if self._copy is not None and self._copy[1].query():
            (copy, _), self._copy = self._copy, None
            self._expect_zero(copy)
        if due and self._copy is None:
            copy = gradient.detach().to("cpu", non_blocking=True)
            self._copy = copy, torch.cuda.current_stream(gradient.device).record_event()

    @staticmethod
    def _expect_zero(gradient: Tensor) -> None:
        if gradient.any():
            raise RuntimeError(_USED)


class Anchor:
    def __init__(self, device: str, parameter: nn.Parameter | None = None) -> None:
        if parameter is None:
            parameter = nn.Parameter(torch.empty(0, device="cpu"))
        parameter.__class__ = AnchorParameter  # An unpickled optimizer may hold it already.
        self.parameter = parameter
        self.displaced_gradient: Tensor | None = None  # The .grad that DDP has just replaced.
        self._version = parameter._version
        with torch.inference_mode(False):
            self._in_state = torch.empty(0, device="cpu")
        self.move(device)

    def move(self, device: str) -> None:
        """Keeps the Parameter, which optimizers hold, and the counts of writes."""
        with torch.inference_mode(False):
            self._zero = torch.zeros(SHAPE, dtype=torch.float32, device=device)
            self.parameter.grad = None
            replace_untracked(self.parameter, torch.full_like(self._zero, _VALUE))
            self._in_state.data = self._zero.clone()
        self.check_unused = _UseCheck()

    def reset(self) -> None:
        """Forgets the writes so far, as when all rows have been replaced."""
        with torch.inference_mode(False):
            if self.is_written():  # It may have another shape by now.
                replace_untracked(self.parameter, torch.empty_like(self._zero))
            self._in_state = self._zero.clone()
        untracked(self.parameter).fill_(_VALUE)
        self._version = self.parameter._version
        self.check_unused = _UseCheck()

    def for_state_dict(self, fingerprint: int) -> Tensor:
        """A write to it shows that the program takes the state's tensors for the module's own."""
        entry = self._in_state.detach()
        with torch.inference_mode(False):
            entry.data = torch.full_like(entry, _mark(fingerprint))  # It keeps its count of writes.
        return entry

    def gradient(self) -> Tensor:
        """What a lookup's backward gives it: a zero, which takes no launch."""
        with AsPlainTensors():
            hooks = self.parameter._backward_hooks
        for key, hook in (hooks or {}).items():
            if not hasattr(hook, "only_looks"):
                hooks[key] = _only_looking(hook, id(self.parameter))  # type: ignore[index]
        return self._zero.detach()

    def check_state_unwritten(self) -> None:
        if self._in_state._version > 0:
            raise RuntimeError(_STATE_WRITTEN)

    def is_written(self) -> bool:
        with AsPlainTensors():
            return self.parameter._version != self._version

    def check_unwritten(self) -> None:
        """Raises once for a write. The rows are whole, so the program may then go on."""
        if self.is_written():
            self.reset()
            raise RuntimeError(_WRITTEN)


def check_state(entry: Tensor, fingerprint: int) -> None:
    """Arithmetic on a state's floats, as in averaging checkpoints, has missed the rows."""
    if entry.is_meta or isinstance(entry, nn.Parameter):  # As under keep_vars=True.
        return
    if isinstance(entry, RowValues) or entry.item() != _mark(fingerprint):
        raise ValueError(_STATE_COMPUTED)


def _mark(fingerprint: int) -> float:
    """One of 1,024 values that float16 and bfloat16 hold exactly."""
    return (128 + fingerprint % 128) / 2.0 ** (8 + fingerprint // 128 % 8)


def _only_looking(hook: Callable[[Tensor], Any], parameter_id: int) -> Callable[[Tensor], None]:
    @wraps(hook)
    def look(gradient: Tensor) -> None:
        staged = owners[parameter_id].staged_gradient()
        shown = gradient.clone() if staged is None else staged
        result = hook(shown)
        if (result is not None and result is not shown) or shown._version > 0:
            raise RuntimeError(_HOOKED)

    look.only_looks = True  # type: ignore[attr-defined]
    return look
