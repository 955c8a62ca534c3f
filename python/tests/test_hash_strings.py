"""hash_strings. Users' tables are keyed by these values, so they never change."""

import numpy as np
import pytest
import torch

import emberkv

# From `b2sum -l 64`, read as little-endian.
KNOWN = {
    "": -5426141060434712860,
    "a": 3405396810240292928,
    "a\0": -4519160718603595699,
    "user:42": -9028972112616151079,
    "Am\u00e9lie \U0001f3ac": 2031327126290487075,
    "x" * 1000: 1695065728218771610,
}


def test_the_values_are_pinned():
    ids = emberkv.hash_strings([*KNOWN])
    assert (ids.dtype, ids.tolist()) == (np.int64, [*KNOWN.values()])


def test_bytes_hash_as_their_text():
    assert emberkv.hash_strings(text.encode() for text in KNOWN).tolist() == [*KNOWN.values()]


@pytest.mark.parametrize("convert", [tuple, iter, np.array, lambda each: np.array(each, object)])
def test_takes_any_iterable(convert):
    assert emberkv.hash_strings(convert(["a", ""])).tolist() == [KNOWN["a"], KNOWN[""]]
    assert emberkv.hash_strings(convert([])).shape == (0,)


@pytest.mark.filterwarnings("error")
def test_pytorch_takes_the_result_as_it_is():
    rows = emberkv.torch.Embedding(9, 2)(torch.from_numpy(emberkv.hash_strings(["a", "b", "a"])))
    assert rows[0].tolist() == rows[2].tolist() != rows[1].tolist()


@pytest.mark.parametrize("strings", ["abc", b"abc", ["a", 7], ["a", None], [["a"]]])
def test_anything_but_strings_is_refused(strings):
    with pytest.raises(TypeError, match="strings must"):
        emberkv.hash_strings(strings)
