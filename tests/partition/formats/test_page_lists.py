"""RNTuple's page lists: as uproot reads them, and safe on any bytes."""

import struct

import numpy as np
import pytest
import uproot

from distrag.columns.spans import File
from distrag.partition.formats.rntuple.envelopes import Anchor, Frame, metadata
from distrag.partition.formats.rntuple.page_lists import PageLists
from distrag.partition.formats.root_file import RootFile
from distrag.partition.storage import storage_of
from tests.helpers import files


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return files.write(tmp_path_factory.mktemp("pages") / "a.root", files.events(350), "rntuple")


def envelopes(path):
    root = RootFile(storage_of(File(path)))
    return metadata(Anchor(root.storage, root.record(root.tree(None)[1]))).page_lists


def test_as_uproot_reads_them(path):
    ntuple = uproot.open({path: "Events"})
    found = PageLists(envelopes(path), len(ntuple.column_records))
    assert found.lengths.tolist() == [100, 100, 100, 50]
    for number in range(len(ntuple.column_records)):
        assert found.of([number]).T.tolist() == [
            [x.locator.offset, x.locator.num_bytes + 8 * x.has_checksum, x.has_checksum, x.num_elements, k, number]
            for k, columns in enumerate(ntuple.page_link_list)
            for x in columns[number].pages
        ]


def test_fuzzed_ones_are_refused_or_stay_small(path):
    rng, sound, refused = np.random.default_rng(0), envelopes(path)[0], 0
    columns = len(uproot.open({path: "Events"}).column_records)
    for _ in range(2000):
        body = bytearray(sound.data)
        for at in rng.integers(0, len(body), 3):
            body[at] = rng.choice([0, 128, 255, rng.integers(256)])
        try:
            found = PageLists([Frame(bytes(body), sound.at, sound.end)], columns)
        except (ValueError, NotImplementedError, OverflowError, IndexError, struct.error):
            refused += 1
        else:
            assert found.of(range(columns)).shape[1] <= len(body) // 16
    assert 200 < refused < 2000
