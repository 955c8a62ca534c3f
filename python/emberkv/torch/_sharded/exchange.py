"""One batch's way to the owners of its ids and back. src/routing/router.h has the compiled side.

All ranks must issue their collectives in the same order, and with the same sizes. So those may
depend on the order of the calls and on what all ranks have been told, but never on this rank's
batch, or on what has finished.

The messages have room for a batch like the latest ones. The host enqueues the whole forward, and
only then looks whether the ids did fit, so the device has work meanwhile.
"""

import itertools
from functools import partial
from typing import Any

import torch
from torch import Tensor

from emberkv import _core
from emberkv._device import capturing
from emberkv.torch._autograd import Gradients, learns_weights
from emberkv.torch._call import (
    KEEP,
    KEEP_NO_INSERT,
    NO_GRAD,
    POOLINGS,
    UNPOOLED,
    UPDATE,
    WEIGHTS_ONLY,
    Call,
    as_buffer,
    tape_for,
    with_dense_rows,
)
from emberkv.torch._ranks import Ranks
from emberkv.torch._sharded.outbox import send_after_backward
from emberkv.torch._sharded.room import Room, RoomHistory
from emberkv.torch._training.accumulation import Batch
from emberkv.torch._training.engine import Engine

WIRE_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

_HEADER, _SUMMARY = _core.Router.HEADER_WORDS, 5  # In words: see src/routing/message.h.
_PIECE = 4

_forwards = itertools.count()  # Of all modules.


class Communicator:
    """What the exchanges of one module share."""

    def __init__(self, engine: Engine, ranks: Ranks, wire_dtype: torch.dtype) -> None:
        configs = engine.configs.values()
        self.engine = engine
        self.ranks = ranks
        self.history = RoomHistory()
        self.row_dtype = wire_dtype
        # Most gradients of a mean over a large batch are too small for float16.
        self.gradient_dtype = torch.bfloat16 if wire_dtype == torch.float16 else wire_dtype
        self.sends_scores = any(config.policy == "custom" for config in configs)
        self._core: _core.Embeddings | None = None

    def router(self) -> _core.Router:
        if self._core is not self.engine.core:
            self._core = self.engine.core
            self._router = _core.Router(self._core, self.ranks.count)
            self._layouts: dict[tuple[int, ...], _core.Layout] = {}
        return self._router

    def layout(self, tables: tuple[int, ...]) -> _core.Layout:
        """Of what an owner is asked for."""
        if (layout := self._layouts.get(tables)) is None:
            columns = [_core.Column(*each, POOLINGS[UNPOOLED]) for each in enumerate(tables)]
            layout = self._layouts[tables] = self.engine.core.layout(columns, True)
        return layout


class Exchange:
    """Starts by sending the ids, on the current stream."""

    def __init__(self, communicator: Communicator, call: Call, purpose: int) -> None:
        engine = communicator.engine
        self._communicator = communicator
        self.call = call
        self.captured = capturing(engine.device)
        self._purpose = purpose
        self._route = communicator.router().route(engine.input_for(call))
        self._tables = tuple(self._route.tables())
        self._new = call.features[0].ids.new_empty
        room = self._room_for_graph() if self.captured else communicator.history.likely()

        self._plan = self._new(self._route.plan_bytes(), dtype=torch.uint8)
        wanted = _core.RouteFor.gradients if purpose == KEEP_NO_INSERT else _core.RouteFor.rows
        wanted = _core.RouteFor.uses if purpose >= KEEP else wanted
        self._route.plan(as_buffer(self._plan), wanted, engine.stream())
        self._send_ids(room)

    def _room_for_graph(self) -> Room:
        room = self._communicator.history.safe()
        if not room.holds(Room(*self._route.safe_room())):
            raise RuntimeError(
                "a CUDA graph takes the size of its messages from the steps before it: run one "
                "eagerly, on a batch as large as this one"
            )
        return room

    def _send_ids(self, room: Room) -> None:
        communicator, route = self._communicator, self._route
        stream, ranks = communicator.engine.stream(), communicator.ranks
        self._room = room
        messages = self._new((ranks.count, communicator.router().message_words(room)))
        route.pack(room, (self._purpose, hash(self._tables)), as_buffer(messages), stream)
        self._arrived = ranks.all_to_all(messages)

        layout = communicator.layout(self._tables)
        self._asked = self._new(route.unpack_bytes(layout) // 8)
        buffers = as_buffer(self._arrived), layout, as_buffer(self._asked)
        self._requests = route.unpack(*buffers, stream)
        self._unpacked: Any = None
        if not self.captured:
            self._summary = self._asked[:_SUMMARY].to("cpu", non_blocking=True)
            if self._asked.is_cuda:
                self._unpacked = torch.cuda.current_stream(self._asked.device).record_event()

    def join_stream(self) -> None:
        """Moves an exchange that has begun on another stream to the current one."""
        if self._unpacked is not None:
            stream = torch.cuda.current_stream(self._asked.device)
            stream.wait_event(self._unpacked)
            for tensor in (self._plan, self._arrived, self._asked):
                tensor.record_stream(stream)

    def prefetch(self) -> None:
        self.join_stream()
        self._communicator.engine.prefetch_input(self._requests, [self._asked])

    def fetch(self, purpose: int) -> tuple[list[Tensor], Tensor, Tensor | None]:
        """Returns the outputs, the rows that they were made of, and the owner's tape."""
        communicator, engine = self._communicator, self._communicator.engine
        of_owner = NO_GRAD if purpose == WEIGHTS_ONLY else purpose
        outputs = self.call.empty_outputs(engine.shared.output_dtype)
        while True:
            own_rows = self._new_rows(communicator.row_dtype)
            ids = self._most_requests() + len(self._tables)
            tape = tape_for(of_owner, ids, own_rows, False, communicator.sends_scores, uses=True)
            serve = partial(engine.forward, self._requests, [own_rows], tape, of_owner)
            if engine.has_stores and communicator.ranks.count > 1 and not self.captured:
                communicator.ranks.each_over_stores(own_rows.device, serve)
            else:
                serve()
            rows = communicator.ranks.all_to_all(own_rows)
            self._route.spread([as_buffer(rows)], [*map(as_buffer, outputs)], engine.stream())
            if self.captured or self._has_proceeded():
                return outputs, rows, tape
            self._learn_from_headers()
            self._send_ids(communicator.history.likely())

    def _has_proceeded(self) -> bool:
        if self._unpacked is not None:
            self._unpacked.synchronize()
        proceeds, ids, pieces, *safe = self._summary.tolist()
        self._communicator.history.note(Room(ids, pieces), Room(*safe))
        return bool(proceeds)

    def _learn_from_headers(self) -> None:
        """Every rank has the same headers, so they all raise, or all serve the same tables."""
        order = self._communicator.router().order()
        headers = self._arrived[:, : _HEADER + len(order)].tolist()
        for rank, (fault, purpose, *_) in enumerate(headers):
            if fault:
                raise ValueError(
                    f"on rank {rank}, the offsets of features[{fault - 1}] must rise from 0 to at "
                    "most the number of ids, and an included end must equal it"
                )
            if purpose != headers[0][1]:
                raise RuntimeError(
                    f"of ranks 0 and {rank}, only one is training: they must agree on train(), "
                    "no_grad() and requires_grad"
                )
        self._tables = tuple(t for t in order if any(each[_HEADER + t] >= 0 for each in headers))

    def weight_gradients(self, gradients: list[Tensor]) -> Tensor:
        """The rows that fetch() returned must still exist."""
        of_ids = self._new(self.call.size(), dtype=torch.float32)
        stream = self._communicator.engine.stream()
        self._route.weight_gradients([*map(as_buffer, gradients)], as_buffer(of_ids), stream)
        return of_ids

    def send_back(self, gradients: list[Tensor], tape: Tensor, purpose: int, order: int) -> Tensor:
        """Returns the gradient of the module's parameter."""
        engine, ranks = self._communicator.engine, self._communicator.ranks
        sums = self._new_rows(self._communicator.gradient_dtype)
        buffers = [*map(as_buffer, gradients)], 1 / ranks.count, [as_buffer(sums)]
        self._route.collect(*buffers, engine.stream())

        arrived = torch.empty_like(sums)
        batch = Batch(self._requests, [arrived], tape, self._most_requests(), purpose, True)
        then = partial(engine.backward, batch) if purpose == UPDATE else engine.pending.save_memory
        batch.transfer = send_after_backward(ranks, sums, arrived, order, then)
        return engine.anchor.gradient() if purpose == UPDATE else engine.backward(batch)

    def _most_requests(self) -> int:
        return self._communicator.ranks.count * self._room.ids

    def _new_rows(self, dtype: torch.dtype) -> Tensor:
        return self._new((self._communicator.ranks.count * self._room.pieces, _PIECE), dtype=dtype)


class RoutedLookup:
    """A Lookup through an Exchange.

    An output that the loss ignores gets zeros, because another rank's loss may use its own.
    """

    def __init__(self, exchange: Exchange, purpose: int) -> None:
        self._exchange = exchange
        self._purpose = purpose
        self._order = next(_forwards)

    def forward(self) -> tuple[list[Tensor], Tensor | None]:
        outputs, rows, tape = self._exchange.fetch(self._purpose)
        self._dtype = outputs[0].dtype
        self._rows = rows if learns_weights(self._exchange.call) else None
        return outputs, tape

    def backward(
        self, gradients: Gradients, tape: Tensor, weighs: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        dense = [
            feature.empty_output(self._dtype).zero_() if each is None else with_dense_rows(each)
            for feature, each in zip(self._exchange.call.features, gradients, strict=True)
        ]
        of_ids = self._exchange.weight_gradients(dense) if weighs else None
        if self._purpose == WEIGHTS_ONLY:
            return None, of_ids
        return self._exchange.send_back(dense, tape, self._purpose, self._order), of_ids
