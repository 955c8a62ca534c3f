"""What makes a set of tables an nn.Module: modes, autograd, devices, state_dict and pickles."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from multiprocessing.context import get_spawning_popen
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunctionSubclass as AsPlainTensors

from emberkv import _core
from emberkv._checks import check_choice
from emberkv._device import resolve_device
from emberkv._optimizers import SGD
from emberkv.torch._autograd import LocalLookup, learns_weights, run
from emberkv.torch._call import (
    KEEP,
    KEEP_NO_INSERT,
    NO_GRAD,
    UPDATE,
    WEIGHTS_ONLY,
    Call,
    refuse_export,
)
from emberkv.torch._config import OUTPUT_DTYPES, ModuleConfig, TableConfig
from emberkv.torch._operators import run_compiled
from emberkv.torch._optimizer import EmbeddingOptimizer
from emberkv.torch._saving import in_memory, state_format_1
from emberkv.torch._saving.checkpoint import CheckpointedModule
from emberkv.torch._saving.dcp import ENTRY, parts_among
from emberkv.torch._training.anchor import check_state
from emberkv.torch._training.engine import Engine
from emberkv.torch._training.parameter import AnchorParameter
from emberkv.torch._training.shared_memory import SharedStepCount
from emberkv.torch._training.values import RowValues

Module = TypeVar("Module", bound="TablesModule")

_PICKLE_FORMAT = 3

_NO_WEIGHT = (
    "an EmberKV module has no weight: its rows are in its table. Set them with from_pretrained(), "
    "initializer= or table.insert_or_assign(), and read them with table.find() or table.export()"
)
_NO_ROWS = (
    "it is missing, and holds the module's rows. It is no parameter, and its length varies, so "
    "keep it when you filter a state_dict. To leave the rows as they are, drop the anchor too"
)
_REPLACED = (
    "the parameter of an EmberKV module has been replaced, as FSDP and functional_call do, but the "
    "rows are not in it. Leave it out. For FSDP, use ShardedEmbeddingBagCollection or "
    "ShardedEmbeddingCollection, and give fully_shard its parameters as ignored_params"
)


class TablesModule(CheckpointedModule, nn.Module):
    def __init__(self, configs: dict[str, TableConfig], shared: ModuleConfig) -> None:
        super().__init__()
        self._engine = Engine(configs, shared)
        self.anchor = self._engine.anchor.parameter
        self.optimizer = EmbeddingOptimizer(self._engine)

    @property
    def accumulate(self) -> bool:
        """Whether gradients wait for a step. Change it only between steps."""
        return self._engine.shared.accumulate

    @accumulate.setter
    def accumulate(self, accumulate: bool) -> None:
        self.optimizer.zero_grad()
        self._engine.anchor.reset()
        self._engine.shared = replace(self._engine.shared, accumulate=accumulate)

    def requires_grad_(
        self: Module, requires_grad: bool = True, table: str | None = None
    ) -> Module:
        """Freezes or thaws the module, or just one of its tables."""
        rules, names = self._engine.rules, [*self._engine.configs]
        if table is not None:
            check_choice("table", table, names)
        was_frozen = not self.anchor.requires_grad
        if table is None:
            super().requires_grad_(requires_grad)
        for number, name in enumerate(names):
            stays_frozen = was_frozen or rules.frozen[number]
            rules.frozen[number] = not requires_grad if table in (None, name) else stays_frozen
        # With all tables frozen the parameter alone says so, since a parent module sets just that.
        self.anchor.requires_grad_(not all(rules.frozen))
        if all(rules.frozen):
            rules.frozen = [False] * len(names)
        rules.send_roles()
        return self

    def gradient(self, table: str | None = None) -> tuple[Tensor, Tensor]:
        """The gradient that waits for a step: its ids, ascending, and the sum for each.

        It has been unscaled and clipped as far as `.grad` has. A collection needs the `table`'s
        name. This waits for the device.
        """
        names = [*self._engine.configs]
        name = names[0] if table is None and len(names) == 1 else table
        check_choice("table", name, names)
        number = names.index(str(name))
        gradient = self._engine.pending.gradient()
        found = None if gradient is None else gradient.accumulation.fold().get(number)
        if gradient is None or found is None:
            shape = 0, self._engine.tables[number].dim
            return self.anchor.new_empty(0, dtype=torch.int64), self.anchor.new_empty(shape)
        ids, order = found[0].sort()
        return ids, gradient.scale.applied_to(found[1][order])

    def reset_parameters(self) -> None:
        """Empties the tables and forgets their optimizer's state, so that all rows start anew."""
        self.optimizer.zero_grad()
        for table in self._engine.tables:
            table.clear()
        self.reset_optimizer_state()
        self._engine.note_rows_replaced()

    def reset_optimizer_state(self) -> None:
        """Forgets the optimizer's state and count of steps, and keeps the rows.

        Tables that follow an optimizer can then follow one of another kind.
        """
        rules = self._engine.rules
        _core.end_chain(self._engine.core)
        for table, optimizer in enumerate(rules.optimizers):
            rules.reset(table, SGD() if rules.follows[table] else optimizer)

    def _purpose(self) -> int:
        """What a call is for, as far as the rows go."""
        refuse_export()
        anchor = self._parameters["anchor"]
        if anchor is None:
            return NO_GRAD
        with AsPlainTensors():
            learns = torch.is_grad_enabled() and anchor.requires_grad
        if anchor is not (own := self._engine.anchor.parameter):
            is_copy = isinstance(anchor, RowValues)
            other_weights = is_copy or (type(anchor) is Tensor and not anchor.is_set_to(own))
            if learns or (other_weights and own.requires_grad):
                raise RuntimeError(_REPLACED)
        if not learns:
            return NO_GRAD
        if not self._engine.shared.accumulate:
            return UPDATE if self.training else NO_GRAD
        return KEEP if self.training else KEEP_NO_INSERT

    def _embed(self, call: Call, purpose: int) -> list[Tensor]:
        engine = self._engine
        purpose = purpose_with_weights(call, purpose)
        if torch.compiler.is_compiling():
            with AsPlainTensors():
                return self._widened(run_compiled(engine, call, purpose, engine.anchor.parameter))
        lookup = LocalLookup(engine, call, purpose)
        return self._widened(run(lookup, call, purpose, engine.anchor.parameter))

    def _widened(self, outputs: list[Tensor]) -> list[Tensor]:
        wide = self._engine.shared.output_dtype == torch.float64
        return [each.double() for each in outputs] if wide else outputs

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise AttributeError(_NO_WEIGHT)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise AttributeError(_NO_WEIGHT)
        if name == "training":
            self._engine.training = value
        is_plain = type(value) in (nn.Parameter, AnchorParameter)  # Not a DTensor, as FSDP's are.
        if name == "anchor" and is_plain and self._keeps_anchor_from(value):
            vars(self.anchor).update(vars(value))
            self.to(value.device)
        else:
            super().__setattr__(name, value)

    def _keeps_anchor_from(self, other: nn.Parameter) -> bool:
        """Loaders put the parameters that they have read in the place of a module's own."""
        own = self._engine.anchor.parameter
        return self._parameters.get("anchor") is own and other is not own and not other.is_meta

    def _apply(self: Module, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Module:
        """Serves to(), cuda(), half() and the like. A dtype is for the outputs, not the rows."""
        engine = self._engine
        like = fn(torch.empty(0, dtype=engine.shared.output_dtype, device=engine.device))
        if (device := resolve_device(like.device)) != engine.device:
            in_memory.move(engine, device)
        if like.is_cpu and like.is_shared() and engine.shared_steps is None:
            engine.shared_steps = SharedStepCount()
        dtype = like.dtype if like.dtype in OUTPUT_DTYPES else torch.float32
        engine.shared = replace(engine.shared, output_dtype=dtype)
        with self._anchor_hidden():
            return super()._apply(fn, recurse)  # type: ignore[no-any-return]

    @contextmanager
    def _anchor_hidden(self) -> Iterator[None]:
        """Keeps nn.Module's own code from writing to it or replacing it."""
        anchor, self._parameters["anchor"] = self._parameters["anchor"], None
        try:
            yield
        finally:
            self._parameters["anchor"] = anchor

    # state_dict.

    def get_extra_state(self) -> Tensor:
        """The tables as they are at one moment, in bytes."""
        self._engine.check_before_saving()
        return in_memory.save(self._engine)

    def set_extra_state(self, state: Tensor | dict[str, Tensor]) -> None:
        """Takes what get_extra_state() gave, or the entries of format 1."""
        if isinstance(state, dict):
            in_memory.restore_format_1(self._engine, state)
        else:
            in_memory.restore(self._engine, state)
        self._engine.note_rows_replaced()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            fingerprint = in_memory.fingerprint_of(destination[prefix + ENTRY])
            destination[prefix + "anchor"] = self._engine.anchor.for_state_dict(fingerprint)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        engine, key = self._engine, prefix + ENTRY
        if parts := [state_dict.pop(name) for name in parts_among(state_dict, key)]:
            state_dict[key] = torch.cat(parts)
        names = [name for name in state_format_1.entry_names(engine) if prefix + name in state_dict]
        if names:
            state_dict[key] = {name: state_dict.pop(prefix + name) for name in names}

        if (anchor := state_dict.pop(prefix + "anchor", None)) is None and strict:
            missing_keys.append(prefix + "anchor")
        # Loaders that assign go through a state one entry at a time.
        assigns = local_metadata.get("assign_to_params_buffers")
        if anchor is not None and key not in state_dict and not assigns:
            error_msgs.append(f"{key}: {_NO_ROWS}")
        try:
            if anchor is not None and isinstance(state_dict.get(key), Tensor):
                check_state(anchor, in_memory.fingerprint_of(state_dict[key]))
            with self._anchor_hidden():  # It has no value to load.
                super()._load_from_state_dict(
                    state_dict,
                    prefix,
                    local_metadata,
                    strict,
                    missing_keys,
                    unexpected_keys,
                    error_msgs,
                )
        except (OSError, TypeError, ValueError) as error:
            error_msgs.append(f"{key}: {error}")

    # Pickles. Users store these, so they hold only public classes and plain data.

    def __getstate__(self) -> dict[str, Any]:
        engine = self._engine
        engine.check_before_saving()
        state: dict[str, Any] = super().__getstate__()
        for name in ("_engine", "_readers", "_inputs"):
            state.pop(name, None)
        state["emberkv"] = {
            "format": _PICKLE_FORMAT,
            "tables": engine.configs_for_copy(),
            "options": vars(engine.shared).copy(),
            "layout": self._layout(),
            "optimizers": engine.rules.optimizers,
            "guessed": sorted(engine.rules.settings_unknown),
            "frozen": engine.rules.frozen,
            "state": in_memory.save(engine),
        }
        if (process := get_spawning_popen()) is not None:
            state["emberkv"]["shared_steps"] = engine.shared_steps
            # The new process gets tensors through shared memory, which lasts only while they do.
            vars(process).setdefault("emberkv_states", []).append(state)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if "emberkv" not in state:  # Format 1 has made its engine already.
            readers = state.pop("_readers", None) or {"table": state.pop("_reader")}
            state.pop("config", None)
            super().__setstate__(state)
            self._engine.training = self.training
            return self._lay_out(**self._layout_of(readers))

        saved = state.pop("emberkv")
        if saved["format"] > _PICKLE_FORMAT:
            raise ValueError(
                f"the pickle has format {saved['format']}, which needs a newer emberkv"
            )
        super().__setstate__(state)
        shared = ModuleConfig(**saved["options"] | {"device": self.anchor.device})  # map_location.
        engine = Engine(dict(saved["tables"]), shared, saved["optimizers"], self.anchor)
        in_memory.restore_pickled(engine, saved["state"])
        engine.rules.settings_unknown = {*saved["guessed"]}
        engine.rules.frozen = [*saved["frozen"]]
        engine.rules.send_roles()
        engine.shared_steps = saved.get("shared_steps")
        engine.training = self.training
        self._engine = engine
        self.optimizer._join(engine)
        self._lay_out(**saved["layout"])

    def __copy__(self: Module) -> Module:
        """Shares the tables, as a shallow copy of any module shares its parameters."""
        twin = type(self).__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def _layout(self) -> dict[str, Any]:
        return self._layout_of(self._readers)

    def _layout_of(self, readers: dict[str, Any]) -> dict[str, Any]:
        """The arguments with which _lay_out() makes these readers."""
        raise NotImplementedError

    def _lay_out(self, **layout: Any) -> None:
        raise NotImplementedError


def purpose_with_weights(call: Call, purpose: int) -> int:
    if purpose == NO_GRAD and torch.is_grad_enabled() and learns_weights(call):
        return WEIGHTS_ONLY
    return purpose
