"""Copies a model, with its tables as plain tensors."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from emberkv import _core
from emberkv._hash_table import HashTable
from emberkv._serving import row_type_of
from emberkv.torch._base import TablesModule
from emberkv.torch._call import as_buffer
from emberkv.torch._serving.frozen_pooling import FrozenTables
from emberkv.torch._serving.frozen_table import FrozenTable
from emberkv.torch._serving.read_only import read_only_module, subclass_refusal
from emberkv.torch._serving.replica import Replica


def freeze(
    model: nn.Module,
    dtype: Any = None,
    *,
    zeros_for_unseen: bool = False,
    device: str | torch.device | None = None,
) -> nn.Module:
    """Returns a copy for evaluation, in which EmberKV's modules are stock PyTorch operations.

    It goes through torch.export, AOTInductor and ONNX. If the model has sharded modules, every rank
    calls this, and gets all the rows.

    Args:
        model: One of EmberKV's modules, or any module that holds some.
        dtype: What to keep the rows in: torch.float16, torch.bfloat16, "int8" or "int4". By default
            they stay as they were trained.
        zeros_for_unseen: By default an id without a row reads its initial value, as in the model.
        device: Where the copy goes. By default each part stays where it is.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    while isinstance(model, DistributedDataParallel) or hasattr(model, "_orig_mod"):
        model = model.get_submodule("_orig_mod" if hasattr(model, "_orig_mod") else "module")
    if any(isinstance(each, Replica) for each in model.modules()):
        raise TypeError("a Replica cannot be frozen: load() the module from its checkpoint")
    replacements = {
        id(each): _frozen(each, dtype, zeros_for_unseen).to(device or each._engine.device)
        for each in model.modules()
        if isinstance(each, TablesModule)
    }
    frozen = copy.deepcopy(model, replacements).eval().requires_grad_(False)
    return frozen if device is None else frozen.to(device)


def _frozen(module: TablesModule, dtype: Any, zeros_for_unseen: bool) -> nn.Module:
    if module._has_own_forward():
        raise subclass_refusal(type(module).__name__)
    engine, layout = module._engine, module._layout()
    engine.check_before_saving()
    tables = []
    for number, (name, config) in enumerate(engine.configs.items()):
        row_type = row_type_of(config.dtype if dtype is None else dtype)
        encode = partial(_encoded, name, engine.tables[number], row_type)
        shares = [encode()] if engine.ranks is None else engine.ranks.each(engine.device, encode)
        ids, rows = map(torch.cat, zip(*[page for share in shares for page in share], strict=True))
        del shares
        seed = _core.table_seed(engine.core, number)
        tables.append(FrozenTable(config, seed, ids, rows, row_type, zeros_for_unseen))
    has_end = layout.get("include_last_offset", False)
    lookup = FrozenTables(tables, has_end, engine.shared.output_dtype)
    frozen = read_only_module(lookup, module._KIND, engine.configs, layout)
    for hooks in [name for name in vars(module) if name.startswith("_forward_")]:
        setattr(frozen, hooks, copy.copy(getattr(module, hooks)))
    return frozen


def _encoded(name: str, table: HashTable, row_type: _core.RowType) -> list[tuple[Tensor, Tensor]]:
    """Pages of ids and of their rows' bytes, on the CPU."""
    pages = []
    for ids, rows, _ in table.export_pages():
        shape = len(ids), _core.encoded_bytes(row_type, table.dim)
        encoded = torch.empty(shape, dtype=torch.uint8, device="cpu")
        if not _core.encode_rows(row_type, as_buffer(rows.cpu().float()), as_buffer(encoded)):
            raise ValueError(
                f"table {name!r} has a value that is not finite, or is too large for "
                f"{row_type.name}. Freeze it as float32 or bfloat16"
            )
        pages.append((ids.cpu().clone(), encoded))
    return pages
