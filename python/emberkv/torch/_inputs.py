"""What a collection is called with, and the names and shapes of what it returns."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from emberkv._checks import check_choice
from emberkv.torch._call import UNPOOLED, Call
from emberkv.torch._config import TableConfig
from emberkv.torch._features import FeatureReader
from emberkv.torch._flat import FlatBatch, FlatReader, SomeFeatures

Mode = Literal["sum", "mean"]


class Bags(NamedTuple):
    """One feature's input.

    Attributes:
        ids: Flat, or without offsets a bag in each row.
        offsets: Where each bag begins among the ids.
        per_sample_weights: Under mode="sum", a factor for each id.
        scores: Under policy="custom", a score for each id.
    """

    ids: Tensor
    offsets: Tensor | None = None
    per_sample_weights: Tensor | None = None
    scores: Tensor | None = None


BagInputs = Mapping[str, Bags | tuple[Any, ...] | Tensor]
SequenceInputs = Mapping[str, Tensor | tuple[Tensor, Tensor | None]]
# Of each output, unless it is the table's own. A flat batch's one output has no name.
Shapes = dict[str | None, tuple[int, ...] | None]


def check_inputs(inputs: Any) -> None:
    if not hasattr(inputs, "items"):
        raise TypeError(f"inputs must map features to their ids, not be a {type(inputs).__name__}")


def named(outputs: Sequence[Tensor], shapes: Shapes) -> Any:
    by_name = {
        name: output if shape is None else output.view(shape)
        for (name, shape), output in zip(shapes.items(), outputs, strict=True)
    }
    return by_name.get(None, by_name)


def make_readers(
    tables: Mapping[str, TableConfig],
    pools: bool,
    features: Mapping[str, str] | None = None,
    mode: Mode | Mapping[str, Mode] = "mean",
    include_last_offset: bool = False,
) -> dict[str, FeatureReader]:
    readers, numbers = {}, {name: number for number, name in enumerate(tables)}
    for feature, name in (features or {name: name for name in tables}).items():
        its_mode = mode if isinstance(mode, str) else mode.get(feature)
        check_choice(f"the table of feature {feature!r}", name, tables)
        check_choice(f"the mode of feature {feature!r}", its_mode, ("sum", "mean"))
        readers[feature] = FeatureReader(
            numbers[name],
            tables[name].dim,
            tables[name].policy,
            str(its_mode) if pools else "none",
            include_last_offset,
            label=f"feature {feature!r}: ",
        )
    return readers


class CollectionReader:
    def __init__(self, readers: dict[str, FeatureReader], pools: bool) -> None:
        self._readers = readers
        self._pools = pools
        self._flat: dict[Any, FlatReader] = {}

    def read(self, device: torch.device, training: bool, inputs: Any) -> tuple[Call, Shapes]:
        if isinstance(inputs, FlatBatch):
            return self._read_flat(device, training, inputs)
        if isinstance(inputs, SomeFeatures):
            return self._read_flat(device, training, *inputs)
        features = []
        shapes: Shapes = {}
        check_inputs(inputs)
        most = len(Bags._fields) if self._pools else 2
        for name, given in inputs.items():
            check_choice("a feature in inputs", name, self._readers)
            arguments = given if isinstance(given, tuple) else (given,)
            if not 0 < len(arguments) <= most:
                raise TypeError(
                    f"feature {name!r}: a tuple must have the ids, and at most {most} items"
                )
            features.append(feature := self._readers[name].read(device, training, *arguments))
            as_is = feature.pooling != UNPOOLED or arguments[0].ndim == 1
            shapes[name] = None if as_is else (*arguments[0].shape, feature.dim)
        return Call(features), shapes

    def _read_flat(
        self,
        device: torch.device,
        training: bool,
        batch: FlatBatch,
        outputs: tuple[str, ...] | None = None,
    ) -> tuple[Call, Shapes]:
        if isinstance(batch.features, (str, set, frozenset)):  # A set has no order.
            raise TypeError(f"features must be a list of names, not {batch.features!r}")
        names = None if batch.features is None else tuple(batch.features)
        # A compiled graph that depended on what is remembered would be compiled again.
        known = {} if torch.compiler.is_compiling() else self._flat
        if (reader := known.get((names, outputs))) is None:
            given = tuple(self._readers) if names is None else names
            reader = known[names, outputs] = FlatReader(self._readers, given, outputs or given)
        call = reader.read(device, training, batch)
        as_is = self._pools or batch.ids.ndim == 1
        return call, {None: None if as_is else (*batch.ids.shape, call.features[0].dim)}
