"""A module whose rows are in ServingTables."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from emberkv import _core
from emberkv._checkpoint import Path
from emberkv._serving import ServingTables
from emberkv.torch._call import Call, NativeInputs, as_buffer, refuse_export
from emberkv.torch._config import TableConfig, threads_or_torchs
from emberkv.torch._saving.loading import notes_of
from emberkv.torch._serving.read_only import ReadOnlyTables, read_only_module, subclass_refusal


class _Served(ReadOnlyTables):
    def __init__(self, tables: ServingTables, output_dtype: torch.dtype) -> None:
        super().__init__(tables.device, output_dtype)
        self._tables = tables
        self._device = torch.device(tables.device)
        self._input_for = NativeInputs(tables._core.layout)

    def device(self) -> torch.device:
        return self._device

    @torch.compiler.disable
    def forward(self, call: Call) -> list[Tensor]:
        dtype = self.like_output.dtype
        outputs = call.empty_outputs(dtype)
        buffers = [*map(as_buffer, outputs)]
        self._tables._core.lookup(self._input_for(call), buffers, self._tables._stream())
        return [each.double() for each in outputs] if dtype == torch.float64 else outputs


class _Design(NamedTuple):
    """What a checkpoint says of the module that saved it."""

    kind: str
    configs: dict[str, TableConfig]
    layout: dict[str, Any]
    output_dtype: torch.dtype

    def module(self, lookup: ReadOnlyTables) -> Any:
        return read_only_module(lookup, self.kind, self.configs, self.layout)


def _design_of(info: dict[str, Any]) -> _Design:
    notes = notes_of(info)
    configs = {
        each["name"]: TableConfig(each["capacity"], each["dim"], policy=each["policy"])
        for each in info["tables"]
    }
    dtype = getattr(torch, notes.get("output_dtype", "float32"))
    return _Design(notes["module"], configs, notes["layout"], dtype)


def _refuse_subclass(info: dict[str, Any]) -> None:
    if "subclass" in (notes := notes_of(info)):
        raise subclass_refusal(notes["subclass"])


class Replica(nn.Module):
    """Takes the place of the module that saved or published `path`, and is called just like it.

    It gives no gradients, and stays on its device. The arguments are those of ServingTables.

    Attributes:
        tables: The ServingTables, with their `metadata`, `sizes` and `memory_bytes`.
    """

    def __init__(
        self,
        path: Path,
        dtype: Any = None,
        *,
        device: str | torch.device | None = None,
        zeros_for_unseen: bool = False,
        capacity: int = 0,
        threads: int | None = None,
    ) -> None:
        super().__init__()
        self.tables = ServingTables(
            path,
            dtype,
            device=torch.get_default_device() if device is None else device,
            zeros_for_unseen=zeros_for_unseen,
            capacity=capacity,
            threads=threads_or_torchs(threads),
        )
        info = self.tables._info()
        _refuse_subclass(info)
        if "module" not in notes_of(info):
            raise _core.CheckpointError(
                f"{path}: no module saved it, so it does not say how to read a batch. Open it as "
                "emberkv.ServingTables"
            )
        self._design = _design_of(info)
        self.module = self._design.module(_Served(self.tables, self._design.output_dtype))

    def forward(self, *arguments: Any, **named: Any) -> Any:
        refuse_export()
        return self.module(*arguments, **named)

    def update(self, path: Path | None = None) -> int:
        """See ServingTables.update(). Call it from any thread."""
        try:
            return self.tables._update(path, lambda info: _refuse_subclass(info.as_dict()))
        finally:
            self._follow_design()

    def _follow_design(self) -> None:
        """A new trainer may have other features, or another dtype."""
        info = self.tables._info()
        if "module" not in notes_of(info) or (design := _design_of(info)) == self._design:
            return
        lookup = self.module.lookup
        if design.output_dtype != self._design.output_dtype:
            lookup = _Served(self.tables, design.output_dtype)
        self.module, self._design = design.module(lookup), design
