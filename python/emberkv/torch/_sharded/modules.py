"""The sharded modules."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from emberkv._checks import check_choice
from emberkv.torch._base import attach_weights, trains_weights
from emberkv.torch._call import Feature
from emberkv.torch._config import ModuleConfig, TableConfig
from emberkv.torch._modules import BagInputs, Mode
from emberkv.torch._sharded.ranks import Ranks
from emberkv.torch._sharded.saving import SavedByRanks
from emberkv.torch._sharded.trip import Network, Stay, Trip

SequenceInputs = Mapping[str, Tensor | tuple[Tensor, Tensor | None]]


@dataclass(frozen=True, eq=False, repr=False)
class RoutedBatch:
    """What route() returns, for the same module's forward."""

    _core: object  # Of the tables that it is for.
    _trip: Trip | Stay
    _features: list[Feature]
    _shapes: dict[str, tuple[int, ...] | None]  # Of each output, unless it is the table's own.
    _training: bool


class _Sharded(SavedByRanks):
    # Tests and benchmarks set this, so that a lone rank runs the routing and the collectives.
    _always_routes = False

    def __init__(
        self,
        tables: Mapping[str, TableConfig],
        features: Mapping[str, str] | None,
        mode: Mode | Mapping[str, Mode],
        include_last_offset: bool,
        group: Any,
        options: dict[str, Any],
    ) -> None:
        ranks = Ranks(group)
        loading = options.pop("_loading", False)  # Then the sizes are this rank's already.
        shared = ModuleConfig(**options)
        if not loading:
            whole, tables = tables, ranks.part_of_tables(tables)
            settings = f"{dict(whole)} with accumulate={shared.accumulate}"
            ranks.check_same(shared.device, "tables", lambda: settings)
            shared = replace(shared, seed=ranks.each(shared.device, lambda: shared.seed)[0])
        super().__init__(tables, features, mode, include_last_offset, shared)
        self._ranks = ranks
        self._network = Network(self._engine, ranks)
        self._ahead: list[RoutedBatch] = []

    def _read(
        self, inputs: Any, training: bool
    ) -> tuple[list[Feature], dict[str, tuple[int, ...] | None]]:
        raise NotImplementedError

    def _start(self, inputs: Any, ahead: bool) -> RoutedBatch:
        if not inputs:
            raise ValueError("inputs has no feature: on a rank without samples, give empty tensors")
        training = self._trains()
        features, shapes = self._read(inputs, training)
        trip: Trip | Stay
        if self._ranks.count == 1 and not self._always_routes:
            trip = Stay(self._engine, features)
        else:
            if ahead:  # Offsets are checked now and read later, so they must not change.
                features = [_with_own_offsets(feature) for feature in features]
            trip = Trip(self._network, features, training)
        batch = RoutedBatch(self._engine.core, trip, features, shapes, training)
        if ahead:
            self._ahead.append(batch)
        return batch

    def _forward(self, inputs: Any) -> dict[str, Tensor]:
        if torch.compiler.is_compiling():  # The sizes of the exchanges depend on the ids.
            return torch.compiler.disable(self._forward)(inputs)  # type: ignore[no-any-return]
        if torch.jit.is_tracing():
            raise RuntimeError("torch.jit.trace cannot record EmberKV's tables")
        batch = inputs if isinstance(inputs, RoutedBatch) else self._start(inputs, ahead=False)
        training = self._trains()
        if batch._core is not self._engine.core:
            raise ValueError("the batch was routed by another module, or before this one moved")
        if training and not batch._training:
            raise ValueError("the batch was routed under eval() or no_grad(), and cannot train")

        outputs, tape, unpooled = batch._trip.fetch(training)
        while self._ahead:  # Now, so that the device has work while the host waits for counts.
            if (coming := self._ahead.pop(0)) is not batch:
                coming._trip.look_ahead()
        if training:
            outputs = list(_Attach.apply(self.anchor, (batch._trip, outputs, tape)))
        for i, feature in enumerate(batch._features):
            if trains_weights(outputs[i], feature):
                outputs[i] = attach_weights(outputs[i], feature, unpooled(i))
        return {
            name: output if shape is None else output.view(shape)
            for (name, shape), output in zip(batch._shapes.items(), outputs, strict=True)
        }


class ShardedEmbeddingBagCollection(_Sharded):
    """An EmbeddingBagCollection whose keys are spread over the ranks of `group`.

    Every rank makes it, calls it and runs its backward, in the same order. Capacities are for all
    ranks together, the seed is rank 0's, and `tables` has this rank's keys.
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
        **options: Any,
    ) -> None:
        super().__init__(tables, features, mode, include_last_offset, group, options)

    def forward(self, inputs: BagInputs | RoutedBatch) -> dict[str, Tensor]:
        """Takes this rank's samples, as EmbeddingBagCollection does, or what route() returned."""
        return self._forward(inputs)

    def route(self, inputs: BagInputs) -> RoutedBatch:
        """Starts to send a coming batch's ids. Leave its tensors unchanged until its forward."""
        return self._start(inputs, ahead=True)

    def _read(self, inputs: BagInputs, training: bool) -> tuple[list[Feature], dict[str, Any]]:
        return self._read_bags(inputs, training), dict.fromkeys(inputs)


class ShardedEmbeddingCollection(_Sharded):
    """Like ShardedEmbeddingBagCollection, but gives each id a row and pools nothing."""

    _KIND = "EmbeddingCollection"

    def __init__(
        self,
        tables: Mapping[str, TableConfig],
        features: Mapping[str, str] | None = None,
        *,
        group: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(tables, features, "sum", False, group, options)  # The mode goes unused.

    def forward(self, inputs: SequenceInputs | RoutedBatch) -> dict[str, Tensor]:
        """Takes ids, or ids and scores, for each feature. Outputs are (*ids.shape, dim)."""
        return self._forward(inputs)

    def route(self, inputs: SequenceInputs) -> RoutedBatch:
        """Starts to send a coming batch's ids. Leave its tensors unchanged until its forward."""
        return self._start(inputs, ahead=True)

    def _read(self, inputs: SequenceInputs, training: bool) -> tuple[list[Feature], dict[str, Any]]:
        features, shapes = [], {}
        for name, given in inputs.items():
            check_choice("a feature in inputs", name, self._readers)
            ids, scores = given if isinstance(given, tuple) else (given, None)
            reader = self._readers[name]
            features.append(reader.sequence(self._engine.torch_device, training, ids, scores))
            shapes[name] = None if ids.ndim == 1 else (*ids.shape, reader.dim)
        return features, shapes

    def _layout(self) -> dict[str, Any]:
        return {"features": super()._layout()["features"]}


class _Attach(torch.autograd.Function):
    """An output that the loss ignores gets zeros, because another rank's loss may use its own."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, call: tuple[Any, ...]) -> tuple[Tensor, ...]:
        ctx.trip, outputs, tape = call
        ctx.save_for_backward(tape)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None]:
        ctx.trip.send_back(gradients, *ctx.saved_tensors)
        return None, None


def _with_own_offsets(feature: Feature) -> Feature:
    return feature if feature.offsets is None else feature._replace(offsets=feature.offsets.clone())
