"""RNTuple's page lists: as uproot reads them, and safe on any bytes."""

import struct

import numpy as np
import pytest
import uproot
import xxhash

from distrag.partition.formats import page_lists, rntuple_adapter
from tests.helpers import files


@pytest.fixture(scope="module")
def ntuple(tmp_path_factory):
    path = files.write(tmp_path_factory.mktemp("pages") / "a.root", files.events(350), "rntuple")
    with uproot.open({path: "Events"}) as opened:
        yield opened


def test_as_uproot_reads_them(ntuple):
    found = page_lists.parsed(rntuple_adapter.rntuple_page_lists(ntuple), len(ntuple.column_records))
    assert found.lengths.tolist() == [100, 100, 100, 50]
    assert len(found.pages) == len(ntuple.column_records)
    for number, table in enumerate(found.pages):
        assert table.T.tolist() == [
            [x.locator.offset, x.locator.num_bytes + 8 * x.has_checksum, x.has_checksum, x.num_elements, cluster]
            for cluster, columns in enumerate(ntuple.page_link_list)
            for x in columns[number].pages
        ]


def test_damage_fails_the_checksum(ntuple):
    envelope = bytearray(next(rntuple_adapter.rntuple_page_lists(ntuple)))
    envelope[-30] ^= 1
    with pytest.raises(ValueError, match="checksum of its page list"):
        page_lists.parsed([bytes(envelope)], 3)


def test_fuzzed_ones_are_refused_or_stay_small(ntuple):
    rng, sound, refused = np.random.default_rng(0), next(rntuple_adapter.rntuple_page_lists(ntuple))[:-8], 0
    for _ in range(2000):
        body = bytearray(sound)
        for at in rng.integers(0, len(body), 3):
            body[at] = rng.choice([0, 128, 255, rng.integers(256)])
        envelope = bytes(body) + xxhash.xxh3_64_intdigest(body).to_bytes(8, "little")
        try:
            found = page_lists.parsed([envelope], len(ntuple.column_records))
        except (ValueError, OverflowError, struct.error):
            refused += 1
        else:
            assert sum(table.shape[1] for table in found.pages) <= len(body)
    assert 200 < refused < 2000
