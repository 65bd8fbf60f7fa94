"""The native parser of a tree's record: it agrees with uproot, and is safe on any bytes.

For a long run under AddressSanitizer, see "Testing the parsers" in docs/formats.md.
"""

import struct

import numpy as np
import pytest
import uproot

from distrag.columns.spans import File
from distrag.partition.formats.branches import form_of
from distrag.partition.formats.library_tree import LibraryTree
from distrag.partition.formats.root_file import RootFile
from distrag.partition.formats.tree_record import TreeRecord
from distrag.partition.storage import storage_of
from tests.helpers import files
from tests.helpers.samples import TTBAR
from tests.helpers.written import FOLDER, FUZZ_ROUNDS, TREES


def opened(path, name=None):
    root = RootFile(storage_of(File(str(path))))
    key = root.tree(name)[1]
    return root, key, root.record(key)


def facts(tree, name):
    index = tree.basket_index(name)
    return tree.summary(name), [x.tolist() for x in index[:3]], [basket.as_stored() for basket in index.inside()]


def assert_as_uproot(path, name=None, step=1, file_bytes=0):
    root, key, record = opened(path, name)
    ours, theirs = TreeRecord(record, key, file_bytes), LibraryTree(root, key, record)
    assert (ours.header, ours.names) == (theirs.header, theirs.names)
    known = [name for name in ours.names[::step] if ours.summary(name)]
    for name in known:
        assert facts(ours, name) == facts(theirs, name)
        assert form_of(ours.summary(name).numbers) == theirs.form(name)
    return known


@pytest.mark.parametrize("file_bytes", [1 << 20, 1 << 40])
@pytest.mark.parametrize("name", TREES)
def test_it_knows_numbers_and_vectors_as_uproot_does(name, file_bytes):
    known = assert_as_uproot(FOLDER / name, file_bytes=file_bytes)
    assert known == ["n", "byte", "x", "grid", "fixed", "floats", "flags", "rvec"]


@pytest.mark.parametrize(
    ("name", "tree"), [("nano_dy.root", "Events"), (TTBAR, "Events"), ("uproot-HZZ-lzma.root", None)]
)
def test_it_knows_the_experiments_files(data, name, tree):
    assert len(assert_as_uproot(data / name, tree, step=11)) == len(
        uproot.open(data / name)[tree or "events"].keys()[::11]
    )


def test_places_past_four_gigabytes(tmp_path):
    _, key, record = opened(files.write(tmp_path / "a.root", files.events(200)))
    place = int(TreeRecord(record, key, 0).basket_index("met").places[1])
    moved = memoryview(bytes(record).replace(struct.pack(">q", place), struct.pack(">q", place + (5 << 32))))
    assert TreeRecord(moved, key, 6 << 32).basket_index("met").places[1] == place + (5 << 32)
    assert TreeRecord(moved, key, 1 << 20).summary("met") is None


def test_files_with_the_same_branches_share_their_names_and_keep_little(tmp_path):
    paths, _ = files.write_several(tmp_path, [200, 1000], cluster=5)
    first, second = (TreeRecord(record, key, 0) for _, key, record in map(opened, paths))
    assert first.names is second.names
    assert second.footprint < len(opened(paths[1])[2]) / 2


def damaged(record, rng):
    """In memory of its own, so that a sanitizer sees a step past either end."""
    data = np.frombuffer(record, np.uint8)[: rng.integers(len(record)) if rng.random() < 0.05 else None].copy()
    for at in rng.integers(0, max(len(data), 1), rng.integers(1, 6) if len(data) else 0):
        data[at] = rng.choice([0, 1, 64, 127, 128, 255, rng.integers(256), data[at] ^ 1])
    return data.data


@pytest.mark.parametrize("name", ["tree_lzma.root", "tree_offset_map_unflushed.root", None])
def test_on_a_damaged_record_it_declines_or_agrees_with_uproot(tmp_path, name):
    root, key, sound = opened(FOLDER / name if name else files.write(tmp_path / "a.root", files.events(250)))
    before, rng, declined, compared = TreeRecord(sound, key, 0), np.random.default_rng(0), 0, 0
    expected = {name: facts(before, name) for name in before.names if before.summary(name)}
    for round_ in range(FUZZ_ROUNDS):
        record = damaged(sound, rng)
        try:
            ours = TreeRecord(record, key, 1 << 40 * (round_ % 2))
            found = {name: facts(ours, name) for name in ours.names if ours.summary(name)}
        except (ValueError, NotImplementedError, struct.error):
            declined += 1
            continue
        # What still is as in the sound record needs no second opinion.
        for name in [name for name in found if found[name] != expected.get(name)]:
            try:
                theirs = facts(LibraryTree(root, key, record), name)
            except Exception:
                continue
            assert found[name] == theirs, (round_, name)
            compared += 1
    assert 0 < declined < FUZZ_ROUNDS and compared
