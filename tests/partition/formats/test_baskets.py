"""LZMA baskets of lists are decoded only as far as their values, where their counter and their checksum allow it."""

import lzma

import awkward as ak
import numpy as np
import pytest
import uproot

from distrag.columns.buffers import on_host
from distrag.columns.schema import Schema
from distrag.columns.spans import File
from distrag.engine.place import Place
from distrag.partition.catalogue import table_of
from distrag.partition.decoding.targets import Target
from distrag.partition.storage import UnreadableFileError
from distrag.partition.table import Request, load
from distrag.settings import current

pytestmark = pytest.mark.usefixtures("nvcomp")
ROWS, BASKET_ROWS = 3000, 1000


@pytest.fixture
def without_the_host(device, monkeypatch):
    if device == "gpu":
        monkeypatch.delattr(Target, "decode")


def write(path, check=lzma.CHECK_CRC32, change=bytes, seed=0, **settings):
    """`change` sees each basket's bytes before they are compressed."""
    rng = np.random.default_rng(seed)
    counts = rng.poisson(3, ROWS)
    fields = {"pt": rng.integers(0, 99, counts.sum()).astype("f4"), "ok": rng.random(counts.sum()) < 0.5}
    jets, compression = ak.unflatten(ak.zip(fields), counts), uproot.LZMA(9)
    chain = [{"id": lzma.FILTER_LZMA2, **settings}]
    compression.compress = lambda raw: lzma.compress(change(raw), check=check, filters=chain)
    with uproot.recreate(path, compression=compression) as file:
        tree = file.mktree("Events", {"Jet": jets.type.content})
        for start in range(0, ROWS, BASKET_ROWS):
            tree.extend({"Jet": jets[start : start + BASKET_ROWS]})
    return ak.zip({"nJet": counts, "Jet_pt": jets.pt, "Jet_ok": jets.ok}, depth_limit=1)


def read(names, *spans, tree="Events"):
    parts = [(table_of(File(str(path), tree)), start, stop) for path, start, stop in spans]
    schema, target = Schema(parts[0][0].form_with(names)), Place(current()).target()
    with target.loading():
        buffers = load(parts, Request(schema, schema.columns()), target)
        arrays = {column: on_host(array) for column, array in buffers.arrays.items()}
    return ak.Array(schema.layout(type(buffers)(buffers.length, arrays)))[names].tolist()


def spoil(path, name, place):
    """Changes one byte of the branch's second basket, counted as an index is."""
    with uproot.open({path: "Events"}) as tree:
        key = tree[name].basket_key(1)
    content = bytearray(path.read_bytes())
    content[key.fSeekKey + place % key.fNbytes] ^= 0x55
    path.write_bytes(content)


def as_root_ends_it(raw):
    return bytes(raw) if len(raw) == 4 * BASKET_ROWS else bytes(raw)[:-4] + bytes(4)


@pytest.mark.usefixtures("without_the_host")
@pytest.mark.parametrize("check", [lzma.CHECK_CRC32, lzma.CHECK_CRC64])
@pytest.mark.parametrize("change", [bytes, as_root_ends_it])
def test_the_tables_are_not_decompressed(tmp_path, check, change):
    paths = [tmp_path / "a.root", tmp_path / "b.root"]
    first, second = (write(path, check, change, seed) for seed, path in enumerate(paths))
    for path in paths:
        spoil(path, "Jet_pt", -100)
        spoil(path, "Jet_ok", -100)
    for names in (["Jet_ok"], ["Jet_pt", "nJet", "Jet_ok"]):
        found = read(names, (paths[0], 1500, ROWS), (paths[1], 0, 1001))
        assert found == first[names][1500:].tolist() + second[names][:1001].tolist()


@pytest.mark.parametrize(("check", "place"), [(lzma.CHECK_CRC32, 400), (lzma.CHECK_NONE, -100)])
def test_nothing_passes_without_a_checksum_that_vouches_for_it(tmp_path, check, place):
    write(path := tmp_path / "a.root", check)
    spoil(path, "Jet_pt", place)
    with pytest.raises(UnreadableFileError, match=r"a\.root has a damaged basket of 'Jet_pt' \(rows 1,000 to 2,000"):
        read(["Jet_pt"], (path, 0, ROWS))


def with_other_counts(raw):
    return np.roll(np.frombuffer(raw, ">i4"), 1).tobytes() if len(raw) == 4 * BASKET_ROWS else bytes(raw)


def with_wild_counts(raw):
    return b"\x7f\xff\xff\xff" * BASKET_ROWS if len(raw) == 4 * BASKET_ROWS else bytes(raw)


@pytest.mark.usefixtures("without_the_host")
@pytest.mark.parametrize(
    "options",
    [
        {"change": with_other_counts},
        {"change": with_wild_counts},
        {"change": with_other_counts, "check": lzma.CHECK_NONE},
        {"check": lzma.CHECK_SHA256},
        {"lc": 2, "lp": 2, "pb": 4},
    ],
)
def test_baskets_are_decoded_in_full_where_they_must_be(tmp_path, options):
    expected, names = write(path := tmp_path / "a.root", **options), ["Jet_pt", "Jet_ok"]
    assert read(names, (path, 0, ROWS)) == expected[names].tolist()


@pytest.mark.parametrize("place", [2, 200])
def test_a_damaged_counter_matters_only_if_it_is_asked_for(tmp_path, place):
    expected = write(path := tmp_path / "a.root")
    spoil(path, "nJet", place)
    assert read(["Jet_pt"], (path, 0, ROWS)) == expected[["Jet_pt"]].tolist()
    with pytest.raises(UnreadableFileError, match="nJet"):
        read(["Jet_pt", "nJet"], (path, 0, ROWS))


@pytest.mark.usefixtures("without_the_host")
def test_a_file_that_root_wrote(data, tmp_path):
    path, names = tmp_path / "a.root", ["Jet_Px", "Jet_ID", "Muon_Charge", "MET_px"]
    content = bytearray((data / "uproot-HZZ-lzma.root").read_bytes())
    with uproot.open({data / "uproot-HZZ-lzma.root": "events"}) as tree:
        expected, key = tree.arrays(names), tree["Jet_Px"].basket_key(0)
    content[key.fSeekKey + key.fNbytes - 100] ^= 0x55
    path.write_bytes(content)
    assert read(names, (path, 0, len(expected)), tree="events") == expected.tolist()
