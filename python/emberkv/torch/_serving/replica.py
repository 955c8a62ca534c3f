"""A module whose rows are in ServingTables."""

from typing import Any

import torch
from torch import Tensor, nn

from emberkv import _core
from emberkv._checkpoint import Path
from emberkv._serving import ServingTables
from emberkv.torch._call import Call, NativeInputs, as_buffer, refuse_export
from emberkv.torch._config import TableConfig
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
            threads=min(torch.get_num_threads(), _core.thread_limit())
            if threads is None
            else threads,
        )
        notes = notes_of(self.tables._info())
        if "module" not in notes:
            raise _core.CheckpointError(
                f"{path}: no module saved it, so it does not say how to read a batch. Open it as "
                "emberkv.ServingTables"
            )
        self._lay_out(_Served(self.tables, getattr(torch, notes.get("output_dtype", "float32"))))

    def forward(self, *arguments: Any, **named: Any) -> Any:
        refuse_export()
        return self.module(*arguments, **named)

    def update(self, path: Path | None = None) -> int:
        """See ServingTables.update(). Call it from any thread."""
        try:
            return self.tables.update(path)
        finally:  # A new trainer may have other features.
            self._lay_out(self.module.lookup)

    def _lay_out(self, lookup: ReadOnlyTables) -> None:
        info = self.tables._info()
        if "subclass" in (notes := notes_of(info)):
            raise subclass_refusal(notes["subclass"])
        if "module" in notes:
            configs = {
                each["name"]: TableConfig(each["capacity"], each["dim"], policy=each["policy"])
                for each in info["tables"]
            }
            self.module = read_only_module(lookup, notes["module"], configs, notes["layout"])
