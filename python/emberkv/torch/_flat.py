"""A collection's features as one batch, which costs the host the same for any number of them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from emberkv._checks import check_choice
from emberkv.torch._call import MEAN, POOLING_NUMBERS, UNPOOLED, Call, spell_columns
from emberkv.torch._features import FeatureReader


class FlatBatch(NamedTuple):
    """The ids of many features in one tensor: all of the first, then all of the second, and so on.

    Attributes:
        ids: Flat. Or, without offsets, of the shape (features, batch) or (features, batch, bag).
        offsets: Where each bag begins, feature by feature, and at the end the number of ids.
        per_sample_weights: If all features are summed, a factor for each id.
        scores: If any table has policy="custom", a score for each id.
        features: Their names, in order. By default they are all of the module's.
    """

    ids: Tensor
    offsets: Tensor | None = None
    per_sample_weights: Tensor | None = None
    scores: Tensor | None = None
    features: Sequence[str] | None = None


class SomeFeatures(NamedTuple):
    """A flat batch of which only some features are looked up, in the order of `outputs`."""

    batch: FlatBatch
    outputs: tuple[str, ...]


class FlatReader:
    """Reads batches that have the features `names`. Those of `outputs` give the columns."""

    def __init__(
        self, readers: Mapping[str, FeatureReader], names: Sequence[str], outputs: Sequence[str]
    ) -> None:
        places = {name: place for place, name in enumerate(names)}
        if len(places) < len(names) or not names:
            raise ValueError(f"a flat batch must name each of its features once, not {[*names]}")
        for name in outputs:
            check_choice("a feature of the batch", name, readers)
        own = [readers[name] for name in outputs]
        modes, dims = {each.mode for each in own}, [each.dim for each in own]
        self._pooled = modes != {"none"}
        if not self._pooled and len({*dims}) > 1:
            raise ValueError(
                f"a flat batch gives one matrix, but its features have the dims {dims}"
            )
        self._count = len(names)
        self._columns = spell_columns(
            [
                (places[name], reader.table, POOLING_NUMBERS[reader.mode])
                for name, reader in zip(outputs, own, strict=True)
            ]
        )
        self._reader = FeatureReader(
            table=0,
            dim=sum(dims) if self._pooled else dims[0],
            policy="custom" if "custom" in [each.policy for each in own] else own[0].policy,
            mode="sum" if modes == {"sum"} else "mean",
            include_last_offset=True,
        )
        self._pooling = (
            UNPOOLED if not self._pooled else MEAN if "mean" in modes else POOLING_NUMBERS["sum"]
        )

    def read(self, device: torch.device, training: bool, batch: FlatBatch) -> Call:
        ids, offsets, weights, scores, _ = batch
        if weights is not None and not self._pooled:
            raise ValueError("per_sample_weights need a collection that pools")
        if offsets is None:
            feature = self._reader.bags_of_one_size(device, training, ids, weights, scores)
            if ids.ndim < 2 or ids.shape[0] != self._count or (self._pooled and ids.ndim > 3):
                raise ValueError(
                    f"without offsets, ids must have the shape ({self._count}, batch) or "
                    f"({self._count}, batch, bag), not {tuple(ids.shape)}"
                )
            bags = ids.shape[1]
        else:
            feature = self._reader.bags(device, training, ids, offsets, weights, scores)
            bags = feature.bags // self._count
            if feature.bags % self._count != 0:
                raise ValueError(
                    f"offsets must have an entry for each bag of {self._count} features and one "
                    f"for the end, but it has {offsets.shape[0]}"
                )
        feature = feature._replace(pooling=self._pooling, bags=bags)
        return Call([feature], self._columns, self._count)
