"""Index arithmetic is 64-bit. Nothing here stores more than a few megabytes."""

import math

import awkward as ak
import numpy as np
from awkward import contents, index

import distrag


def test_more_than_two_billion_combinations():
    counts = [3000] * 480
    x = ak.unflatten(np.tile(np.arange(3000, dtype=np.int32), len(counts)), counts)

    def query(x):
        pairs, triples = ak.combinations(x, 2), ak.combinations(x, 3)
        gaps = ak.sum(pairs["1"] - pairs["0"], axis=1)
        return ak.sum(ak.num(pairs)), ak.sum(gaps), ak.max(ak.num(triples)), ak.num(ak.flatten(triples), axis=0)

    pairs, gaps, most, triples = distrag.fuse(query, fallback="raise")(x)
    assert pairs == 480 * math.comb(3000, 2) > 2**31
    assert gaps == 480 * math.comb(3001, 3)
    assert most == math.comb(3000, 3) > 2**32
    assert triples == 480 * most


def test_positions_past_two_billion_in_a_product():
    x = ak.unflatten(np.arange(70_000), [70_000])

    def query(x):
        pairs = ak.cartesian([x, x])
        return ak.num(pairs), pairs[:, 2**32 + 5], pairs[:, -1], pairs[:, 2**31 :: 2**31]

    count, far, last, strided = (r.tolist() for r in distrag.fuse(query, fallback="raise")(x))
    assert count == [70_000**2]
    assert far == [divmod(2**32 + 5, 70_000)]
    assert last == [(69_999, 69_999)]
    assert strided == [[divmod(2**31, 70_000), divmod(2**32, 70_000)]]


def test_unsigned_offsets_past_two_billion():
    """Records without fields give a content of any length for nothing."""
    offsets = index.IndexU32(np.array([0, 5, 2**31 + 5, 2**32 - 1], np.uint32))
    x = ak.Array(contents.ListOffsetArray(offsets, contents.RecordArray([], [], 2**32)))
    counts, total = distrag.fuse(lambda x: (ak.num(x), ak.sum(ak.num(x[:, 1:]))), fallback="raise")(x)
    assert counts.tolist() == [5, 2**31, 2**31 - 6]
    assert total == 2**32 - 4
