"""What help() and an editor show of the modules, and what they take that torch.nn's take."""

import dataclasses
import inspect

import pytest
import torch
from torch import nn

from emberkv.torch import (
    Embedding,
    EmbeddingBag,
    EmbeddingBagCollection,
    EmbeddingCollection,
    ShardedEmbeddingBagCollection,
    ShardedEmbeddingCollection,
    TableConfig,
)

ONE_TABLE = [Embedding, EmbeddingBag]
SHARDED = {
    ShardedEmbeddingBagCollection: EmbeddingBagCollection,
    ShardedEmbeddingCollection: EmbeddingCollection,
}
MODULES = [*ONE_TABLE, *SHARDED.values(), *SHARDED]
OF_EVERY_MODULE = {
    "device": None,
    "seed": None,
    "accumulate": True,
    "output_dtype": torch.float32,
    "check_offsets": False,
    "allocator": "torch",
}


def defaults_of(kind):
    return {name: each.default for name, each in inspect.signature(kind).parameters.items()}


@pytest.mark.parametrize("kind", MODULES)
def test_every_option_has_a_name_and_a_type(kind):
    for parameter in inspect.signature(kind).parameters.values():
        assert parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        assert parameter.annotation is not parameter.empty
    assert defaults_of(kind).items() >= OF_EVERY_MODULE.items()


@pytest.mark.parametrize("kind", ONE_TABLE)
def test_a_module_has_the_options_and_defaults_of_a_table(kind):
    assert defaults_of(kind).keys() >= {field.name for field in dataclasses.fields(TableConfig)}
    assert kind(9, 2).config == TableConfig(9, 2)


@pytest.mark.parametrize(("sharded", "local"), SHARDED.items())
def test_a_sharded_module_adds_only_its_group_and_wire(sharded, local):
    assert defaults_of(sharded) == defaults_of(local) | {"group": None, "wire_dtype": torch.float32}


@pytest.mark.parametrize("kind", [*MODULES, TableConfig])
def test_every_option_is_explained(kind):
    """Or is left to the docstring of the module that this one is like."""
    likes = [] if kind is TableConfig else [Embedding, SHARDED.get(kind, kind)]
    if "Collection" in kind.__name__:
        likes.append(EmbeddingBagCollection)
    text = " ".join(each.__doc__ for each in (kind, *likes))
    assert [name for name in defaults_of(kind) if name not in text] == []


@pytest.mark.parametrize(
    ("ours", "theirs"), [(Embedding, nn.Embedding), (EmbeddingBag, nn.EmbeddingBag)]
)
def test_attributes_are_those_of_pytorchs_modules(ours, theirs):
    arguments, options = (9, 2, 3), {"sparse": False}
    if ours is EmbeddingBag:
        arguments, options = (9, 2), {"padding_idx": 3, "mode": "sum", "include_last_offset": True}
    ours, theirs = ours(*arguments, **options), theirs(*arguments, **options)
    for name in {"embedding_dim", "padding_idx", *options} - {"sparse"}:
        assert getattr(ours, name) == getattr(theirs, name)
    assert repr(ours).startswith(f"{type(theirs).__name__}(9, 2, padding_idx=3")


@pytest.mark.parametrize("kind", MODULES)
def test_a_misspelled_option_is_named(kind):
    arguments = (9, 2) if kind in ONE_TABLE else ({"a": TableConfig(9, 2)},)
    with pytest.raises(TypeError, match="acumulate"):
        kind(*arguments, acumulate=False)
