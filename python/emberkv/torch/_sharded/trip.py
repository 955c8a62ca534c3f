"""One batch's way to the owners of its ids and back. src/routing/router.h has the compiled side.

All ranks must issue their collectives in the same order. So when one is issued may depend on the
order of the calls, but never on the batch, or on what has finished.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from emberkv import _core
from emberkv._device import gpu_of
from emberkv.torch._call import Feature, empty_tape, tape_for
from emberkv.torch._eager import look_up
from emberkv.torch._engine import Engine, lend_gradients
from emberkv.torch._sharded.ranks import Ranks

_HEADER = _core.Router.HEADER


class Fetched(NamedTuple):
    outputs: list[Tensor]
    tape: Tensor | None
    unpooled: Callable[[int], Tensor]  # The row of each id of a feature, by the feature's number.


class Network:
    """What the trips of one module share."""

    def __init__(self, engine: Engine, ranks: Ranks) -> None:
        configs = engine.configs.values()
        tables = [
            _core.RoutedTable(
                config.dim,
                config.policy == "custom",
                "lfu" in config.policy or config.admit_after > 1,
            )
            for config in configs
        ]
        self.engine = engine
        self.ranks = ranks
        self.router = _core.Router(tables, ranks.count)
        self.dims = np.array([config.dim for config in configs])
        self.sends_scores = any(config.policy == "custom" for config in configs)


class Trip:
    """Starts by telling each owner how many ids to expect."""

    def __init__(self, network: Network, features: list[Feature], training: bool) -> None:
        engine, ranks = network.engine, network.ranks
        self._network = network
        self._features = features
        self._gpu = -1 if engine.device == "cpu" else gpu_of(engine.device)
        self._route = network.router.route([feature.native() for feature in features], self._gpu)
        self._in_flight: list[Any] | None = None

        new = features[0].ids.new_empty
        size = sum([feature.ids.shape[0] for feature in features])
        self._memory = new(self._route.bytes(), dtype=torch.uint8)
        self._outbox = [new(size), new(size)] if network.sends_scores else [new(size)]
        counts = new((2, ranks.count, _HEADER + len(network.dims)))
        sending, coming = counts.unbind()
        outbox = to_dlpack(sending), *_ids_and_scores(self._outbox), training
        self._route.plan(to_dlpack(self._memory), *outbox, engine.stream())
        dist.all_to_all_single(coming, sending, group=ranks.group)

        self._counts = counts.to("cpu", non_blocking=True)
        if self._gpu >= 0:
            self._counted = torch.cuda.current_stream(self._gpu).record_event()

    def send_ids(self) -> None:
        """Waits for the counts, but not for the ids. What is wrong is left for fetch() to raise."""
        if self._in_flight is not None:
            return
        network = self._network
        if self._gpu >= 0:
            self._counted.synchronize()
        counts = self._counts.numpy()
        self._headers = counts[1, :, :_HEADER].tolist()
        sizes = np.maximum(counts[:, :, _HEADER:], 0)
        sending, coming = sizes.sum(2).tolist()
        self._floats_asked, self._floats_owed = (sizes @ network.dims).tolist()

        swaps = [
            network.ranks.swap(column[: sum(sending)], sending, coming, wait=False)
            for column in self._outbox
        ]
        self._inbox, self._in_flight = [inbox for inbox, _ in swaps], [work for _, work in swaps]
        self._requests = network.router.requests(counts[1], *_ids_and_scores(self._inbox))

    def look_ahead(self) -> None:
        self.send_ids()
        if self._network.engine.has_tiers():
            self._wait_for_ids()
            self._network.engine.prefetch_native(self._requests.features, self._inbox)

    def fetch(self, training: bool) -> Fetched:
        engine = self._network.engine
        self.send_ids()
        self._wait_for_ids()
        self._check_headers()

        owed = self._memory.new_empty(sum(self._floats_owed), dtype=torch.float32)
        tape = tape_for(self._inbox[0].shape[0], owed) if training else None
        if tape is None:
            self._requests.lookup(engine.core, to_dlpack(owed), engine.stream())
        else:
            self._requests.forward(engine.core, to_dlpack(owed), to_dlpack(tape), engine.stream())
        rows, _ = self._network.ranks.swap(owed, self._floats_owed, self._floats_asked)
        outputs = [feature.empty_output() for feature in self._features]
        self._route.spread(to_dlpack(rows), [*map(to_dlpack, outputs)], True, engine.stream())

        def unpooled(number: int) -> Tensor:
            output = self._features[number].unpooled().empty_output()
            lent = [to_dlpack(output) if i == number else None for i in range(len(outputs))]
            self._route.spread(to_dlpack(rows), lent, False, engine.stream())
            return output

        return Fetched(outputs, tape, unpooled)

    def send_back(self, gradients: Sequence[Tensor], tape: Tensor) -> None:
        engine, ranks = self._network.engine, self._network.ranks
        sums = self._memory.new_empty(sum(self._floats_asked), dtype=torch.float32)
        lent = lend_gradients(gradients)
        self._route.collect(lent, 1 / ranks.count, to_dlpack(sums), engine.stream())
        arrived, _ = ranks.swap(sums, self._floats_asked, self._floats_owed)
        if engine.shared.accumulate:
            # An overflow reaches only some owners, and all of them must skip the step.
            overflow = (sums.sum() * 0).reshape(1)
            dist.all_reduce(overflow, group=ranks.group)
            engine.begin_accumulating([overflow])
        self._requests.backward(engine.core, to_dlpack(arrived), to_dlpack(tape), engine.stream())

    def _wait_for_ids(self) -> None:
        while self._in_flight:
            self._in_flight.pop().wait()

    def _check_headers(self) -> None:
        """Every rank has the same headers, so they all raise."""
        for rank, (fault, training) in enumerate(self._headers):
            if fault:
                raise ValueError(
                    f"on rank {rank}, the offsets of features[{fault - 1}] must rise from 0 to at "
                    "most the number of ids, and an included end must equal it"
                )
            if training != self._headers[0][1]:
                raise RuntimeError(
                    f"of ranks 0 and {rank}, only one is training: they must agree on train(), "
                    "no_grad() and requires_grad"
                )


class Stay:
    """Takes the place of a Trip in a group of one rank, which owns every id."""

    def __init__(self, engine: Engine, features: list[Feature]) -> None:
        self._engine = engine
        self._features = features
        self._native = [feature.native() for feature in features]

    def look_ahead(self) -> None:
        self._engine.prefetch(self._features)

    def fetch(self, training: bool) -> Fetched:
        outputs = [feature.empty_output() for feature in self._features]
        tape = empty_tape(self._features) if training else None
        self._engine.forward(self._native, outputs, tape)
        return Fetched(outputs, tape, self._unpooled)

    def send_back(self, gradients: Sequence[Tensor], tape: Tensor) -> None:
        self._engine.backward(self._native, gradients, tape)

    def _unpooled(self, number: int) -> Tensor:
        return look_up(self._engine, [self._features[number].unpooled()])[0]


def _ids_and_scores(columns: list[Tensor]) -> tuple[Any, Any]:
    return to_dlpack(columns[0]), to_dlpack(columns[1]) if len(columns) > 1 else None
