"""The sharded modules."""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, overload

import torch
from torch import Tensor

from emberkv import _core
from emberkv._device import capturing
from emberkv._options import AllocatorName
from emberkv.torch._autograd import LocalLookup, Lookup, run
from emberkv.torch._base import purpose_with_weights
from emberkv.torch._call import KEEP, Call, Feature, refuse_export
from emberkv.torch._config import ModuleConfig, TableConfig, check_dtype
from emberkv.torch._flat import FlatBatch
from emberkv.torch._inputs import BagInputs, Mode, SequenceInputs, Shapes, named
from emberkv.torch._ranks import Ranks
from emberkv.torch._sharded.exchange import WIRE_DTYPES, Communicator, Exchange, RoutedLookup
from emberkv.torch._sharded.outbox import keep_in_backward
from emberkv.torch._sharded.saving import SavedByRanks, Shares
from emberkv.torch._sharded.state import patch_trainer
from emberkv.torch._sharded.table import TableShare


@dataclass(frozen=True, eq=False, repr=False)
class RoutedBatch:
    """What route() returns, for the same module's forward."""

    _core: object  # Of the tables that it is for.
    _exchange: Exchange | None  # A lone rank owns every id.
    _call: Call
    _shapes: Shapes
    _purpose: int


class _Sharded(SavedByRanks):
    # Tests and benchmarks set this, so that a lone rank runs the routing and the collectives.
    _always_routes = False

    def __init__(self, arguments: dict[str, Any]) -> None:
        """`arguments` are those of a subclass's constructor, by name."""
        ranks = Ranks(arguments["group"])
        whole = tables = arguments["tables"]
        shared, wire_dtype = ModuleConfig.among(arguments), arguments["wire_dtype"]
        check_dtype("wire_dtype", wire_dtype, WIRE_DTYPES)
        if not isinstance(tables, Shares):
            tables = ranks.part_of_tables(tables)
            settings = f"{dict(whole)} with accumulate={shared.accumulate} and {wire_dtype=}"
            ranks.check_same(shared.device, "tables", lambda: settings)
            seed, owner = ranks.each(shared.device, lambda: (shared.seed, secrets.randbits(63)))[0]
            shared = replace(shared, seed=seed)
            # The ranks of a table own its stores together, so that any number of them can resume.
            tables = {
                name: table._using_store(origin=_core.StoreOrigin(owner + number))
                for number, (name, table) in enumerate(tables.items(), 1)
            }
        super().__init__(tables, shared, arguments, f".rank-{ranks.own}" if ranks.own else "")
        engine = self._engine
        self._ranks = engine.ranks = ranks
        self._communicator = Communicator(engine, ranks, wire_dtype)
        self._ahead: list[RoutedBatch] = []
        self._awaits_forward = False  # Whether a routed batch does.
        self._side_streams: dict[str, Any] = {}
        for table in engine.tables if ranks.count > 1 else ():
            TableShare.restrict(table, ranks.share)
        if isinstance(whole, Shares):  # A load pairs them once no rank has failed.
            engine.promised = [each * ranks.count for each in engine.promised]
        else:
            engine.promised = [each.max_capacity or each.capacity for each in whole.values()]
            self._pair_state_dicts()

    def _routes(self) -> bool:
        return self._ranks.count > 1 or self._always_routes

    def _read_own(self, inputs: Any, purpose: int) -> tuple[Call, Shapes]:
        call, shapes = self._read(inputs, purpose >= KEEP)
        if not shapes:
            raise ValueError("inputs has no feature: on a rank without samples, give empty tensors")
        return call, shapes

    @torch.compiler.disable
    def _route(self, inputs: Any) -> RoutedBatch:
        purpose, exchange = self._purpose(), None
        call, shapes = self._read_own(inputs, purpose)
        if self._routes():  # Offsets are checked now and read later, so they must not change.
            call = call._replace(features=[*map(_with_own_offsets, call.features)])
            with self._beside_the_step(call):
                exchange = Exchange(self._communicator, call, purpose)
        batch = RoutedBatch(self._engine.core, exchange, call, shapes, purpose)
        if self._engine.can_prefetch:
            self._ahead.append(batch)
            # A later forward might be the batch's own, and then too late for a store.
            if self._engine.has_stores and not self._awaits_forward:
                self._prefetch_ahead()
            self._awaits_forward = True
        return batch

    def _prefetch_ahead(self) -> None:
        while self._ahead:
            if (coming := self._ahead.pop(0))._exchange is None:
                self._engine.prefetch(coming._call)
            else:
                coming._exchange.prefetch()

    @contextmanager
    def _beside_the_step(self, call: Call) -> Iterator[None]:
        device = self._engine.device
        if device == "cpu" or capturing(device):
            yield
            return
        if (side := self._side_streams.get(device)) is None:
            side = self._side_streams[device] = torch.cuda.Stream(device)
        side.wait_stream(torch.cuda.current_stream(device))
        _use_on(side, call)
        with torch.cuda.stream(side):
            yield

    def _take_over(self, batch: RoutedBatch, purpose: int) -> None:
        device = self._engine.device
        if batch._core is not self._engine.core:
            raise ValueError("the batch was routed by another module, or before this one moved")
        if purpose > batch._purpose:
            raise ValueError("the batch was routed under eval() or no_grad(), and cannot train")
        if batch._exchange is not None:
            if batch._exchange.captured != capturing(device):
                raise ValueError("a CUDA graph must capture route() together with its forward")
            batch._exchange.join_stream()
        if device != "cpu":
            _use_on(torch.cuda.current_stream(device), batch._call)

    def _forward(self, inputs: Any) -> Any:
        refuse_export()
        if torch.compiler.is_compiling():  # The sizes of the exchanges depend on earlier ids.
            return torch.compiler.disable(self._forward)(inputs)
        patch_trainer()
        engine, purpose = self._engine, self._purpose()
        if isinstance(inputs, RoutedBatch):
            self._take_over(inputs, purpose)
            call, shapes, exchange = inputs._call, inputs._shapes, inputs._exchange
        else:
            call, shapes = self._read_own(inputs, purpose)
            exchange = Exchange(self._communicator, call, purpose) if self._routes() else None

        purpose = purpose_with_weights(call, purpose)
        lookup: Lookup = (
            RoutedLookup(exchange, purpose) if exchange else LocalLookup(engine, call, purpose)
        )
        outputs = run(lookup, call, purpose, engine.anchor.parameter)
        if exchange is not None:
            keep_in_backward(outputs[0])
        self._ahead = [each for each in self._ahead if each is not inputs]
        self._awaits_forward = bool(self._ahead)
        self._prefetch_ahead()  # Only now, or this forward would wait for their ids.
        return named(self._widened(outputs), shapes)


class ShardedEmbeddingBagCollection(_Sharded):
    """An EmbeddingBagCollection whose keys are spread over the ranks of `group`.

    Every rank makes it, calls it, runs its backward and steps it, in the same order. Capacities are
    for all ranks together, the seed is rank 0's, and `tables` has this rank's keys.

    Args:
        group: By default, all ranks.
        wire_dtype: What rows travel in. Under float16 or bfloat16, gradients travel in bfloat16.

    The other arguments are EmbeddingBagCollection's.
    """

    _KIND = "EmbeddingBagCollection"  # So that each loads the other's checkpoints.

    def __init__(
        self,
        tables: Mapping[str, TableConfig],
        features: Mapping[str, str] | None = None,
        *,
        mode: Mode | Mapping[str, Mode] = "mean",
        include_last_offset: bool = False,
        group: Any = None,
        wire_dtype: torch.dtype = torch.float32,
        device: str | torch.device | None = None,
        seed: int | None = None,
        accumulate: bool = True,
        output_dtype: torch.dtype = torch.float32,
        check_offsets: bool = False,
        allocator: AllocatorName = "torch",
        threads: int | None = None,
    ) -> None:
        super().__init__(locals().copy())

    @overload
    def forward(self, inputs: FlatBatch) -> Tensor: ...
    @overload
    def forward(self, inputs: BagInputs) -> dict[str, Tensor]: ...
    @overload
    def forward(self, inputs: RoutedBatch) -> Any: ...
    def forward(self, inputs: Any) -> Any:
        """Takes this rank's samples as EmbeddingBagCollection does, or what route() returned."""
        return self._forward(inputs)

    def route(self, inputs: BagInputs | FlatBatch) -> RoutedBatch:
        """Starts to send a coming batch's ids. Leave its tensors unchanged until its forward."""
        return self._route(inputs)  # type: ignore[no-any-return]


class ShardedEmbeddingCollection(_Sharded):
    """An EmbeddingCollection whose keys are spread over the ranks of `group`.

    It has the rules of ShardedEmbeddingBagCollection, and its `group` and `wire_dtype`.
    """

    _KIND = "EmbeddingCollection"

    def __init__(
        self,
        tables: Mapping[str, TableConfig],
        features: Mapping[str, str] | None = None,
        *,
        group: Any = None,
        wire_dtype: torch.dtype = torch.float32,
        device: str | torch.device | None = None,
        seed: int | None = None,
        accumulate: bool = True,
        output_dtype: torch.dtype = torch.float32,
        check_offsets: bool = False,
        allocator: AllocatorName = "torch",
        threads: int | None = None,
    ) -> None:
        super().__init__(locals().copy())

    @overload
    def forward(self, inputs: FlatBatch) -> Tensor: ...
    @overload
    def forward(self, inputs: SequenceInputs) -> dict[str, Tensor]: ...
    @overload
    def forward(self, inputs: RoutedBatch) -> Any: ...
    def forward(self, inputs: Any) -> Any:
        """Takes this rank's samples as EmbeddingCollection does, or what route() returned."""
        return self._forward(inputs)

    def route(self, inputs: SequenceInputs | FlatBatch) -> RoutedBatch:
        """Starts to send a coming batch's ids. Leave its tensors unchanged until its forward."""
        return self._route(inputs)  # type: ignore[no-any-return]


def _with_own_offsets(feature: Feature) -> Feature:
    return feature if feature.offsets is None else feature._replace(offsets=feature.offsets.clone())


def _use_on(stream: Any, call: Call) -> None:
    """Keeps the call's memory from being reused until this stream is done with it."""
    for feature in call.features:
        for tensor in feature.tensors():
            tensor.record_stream(stream)
