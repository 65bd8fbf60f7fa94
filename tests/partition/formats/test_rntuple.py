"""RNTuples that ROOT wrote, and ones that use what later versions of the format may bring."""

import struct

import awkward as ak
import dask
import numpy as np
import pytest
import uproot
import xxhash

import distrag
from distrag.partition.formats.rntuple.column_types import QUANTISED, TRUNCATED, ColumnRecord
from distrag.partition.formats.rntuple.envelopes import Frame
from distrag.partition.formats.rntuple.table import NtupleTable
from distrag.partition.storage import ReadError
from tests.helpers import files
from tests.helpers.written import FOLDER, FUZZ_ROUNDS, NTUPLES, ntuple_row, read_quietly

ROWS = [ntuple_row(i) for i in range(240)]
PLAIN = FOLDER / "ntuple_plain.root"


@pytest.fixture(autouse=True)
def enabled():
    with distrag.enable(), dask.config.set(scheduler="sync"):
        yield


def assert_rows(got, rows=slice(None)):
    reduced = uproot.open({FOLDER / "ntuple_expected.root": "t"}).arrays()
    assert got[list(ROWS[0])].tolist() == ROWS[rows]
    assert got[reduced.fields].tolist() == reduced[rows].tolist()


@pytest.mark.parametrize("step", [None, 70])
@pytest.mark.parametrize("name", NTUPLES)
def test_every_field_is_as_root_reads_it(name, step):
    assert_rows(read_quietly(FOLDER / name, step_size=step).compute())


def test_rows_from_the_middle_of_clusters():
    assert_rows(read_quietly({PLAIN: {"steps": [[90, 170]]}}).compute(), slice(90, 170))


def test_without_a_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert_rows(read_quietly(FOLDER / "ntuple_zstd.root", step_size=200).compute(optimize_graph=False))


def test_files_of_every_kind_in_one_load():
    got = read_quietly([FOLDER / name for name in NTUPLES]).compute()
    for k in range(len(NTUPLES)):
        assert_rows(got[240 * k : 240 * (k + 1)])


def test_fields_have_their_declared_types():
    events = read_quietly(PLAIN)
    types = {name: str(events[name].type.content) for name in events.fields}
    assert {types[name] for name in ("half", "truncated", "quantised")} == {"float32"}
    assert {kind for name, kind in types.items() if name.startswith("d_")} == {"float64"}
    assert types["character"] == "int8"
    assert str(events.either.compute().type.content) == "union[?unknown, ?int32, option[var * string]]"
    assert ak.max(events.half * events.half).compute() == 327.5**2


def test_the_native_decoder_widens_and_follows_changing_encodings(monkeypatch):
    events = read_quietly(FOLDER / "ntuple_zstd.root")[["row", "word", "count", "firsts", "character", "d_half"]]
    monkeypatch.delattr(NtupleTable, "through_library")
    got = events.compute()
    assert got[events.fields[:-1]].tolist() == [{name: row[name] for name in events.fields[:-1]} for row in ROWS]
    assert got.d_half.tolist() == np.float16(np.float32(np.arange(240) * 1.37)).tolist()


def test_one_field_may_be_stored_differently_in_each_file(tmp_path):
    with uproot.recreate(tmp_path / "full.root") as file:
        file["t"] = ak.Array({"half": np.float32([1e30])})
    assert read_quietly([PLAIN, tmp_path / "full.root"]).half.compute()[-2:].tolist() == [327.5, np.float32(1e30)]


def test_fields_that_cannot_be_read_are_named_and_left_out():
    with pytest.warns(UserWarning, match=r"doubtful: Awkward has no type for a std::optional.*\n.*object: .*streamer"):
        assert not {"doubtful", "object"} & set(distrag.read(PLAIN).fields)


def test_uproots_collection_keeps_its_types_unless_they_would_lose_values(faults):
    path = faults / "rn_half.root"
    files.assert_equal(uproot.dask({path: "t"}).compute(), uproot.open({path: "t"}).arrays())
    with pytest.raises(ValueError, match="'x' has the type float32, but in the collection float16"):
        uproot.dask({faults / "rn_reps.root": "t"}).x.compute()


@pytest.mark.parametrize("bits", range(1, 33))
def test_packed_numbers_of_every_width(bits):
    numbers = [0, (1 << bits) - 1, *np.random.default_rng(bits).integers(0, 1 << bits, 35).tolist()]
    page = memoryview(sum(x << bits * k for k, x in enumerate(numbers)).to_bytes(-(-37 * bits // 8), "little"))
    assert ColumnRecord(QUANTISED, bits, 0, 0, 0, 0, (1 << bits) - 1).decoded(page, 37).tolist() == numbers
    truncated = ColumnRecord(TRUNCATED, bits, 0, 0, 0, 0, 0).decoded(page, 37)
    assert truncated.view(np.uint32).tolist() == [x << 32 - bits for x in numbers]


def rewritten(path, change):
    """The uncompressed file with its envelopes changed in place, and every checksum renewed."""
    content, ntuple = bytearray(PLAIN.read_bytes()), uproot.open({PLAIN: "t"})
    header, footer = (
        slice(start := ntuple.member(f"fSeek{name}"), start + ntuple.member(f"fLen{name}"))
        for name in ("Header", "Footer")
    )
    lists = [group.page_list_link.locator for group in ntuple.footer.cluster_group_records]
    envelopes = [
        memoryview(content)[x] for x in (header, footer, *[slice(x.offset, x.offset + x.num_bytes) for x in lists])
    ]
    change(*envelopes)
    for envelope, at in zip(envelopes, (None, 16, 8, 8), strict=True):
        if at:
            envelope[at : at + 8] = envelopes[0][-8:]
        envelope[-8:] = xxhash.xxh3_64_digest(envelope[:-8])[::-1]
    path.write_bytes(content)
    return path


@pytest.mark.parametrize("envelope", [0, 1], ids=["header", "footer"])
@pytest.mark.parametrize("flag", [0, 62])
def test_a_feature_flag_is_refused(tmp_path, envelope, flag):
    path = rewritten(tmp_path / "flag.root", lambda *found: struct.pack_into("<Q", found[envelope], 8, 1 << flag))
    with pytest.raises(ValueError, match=rf"flag\.root uses a feature that is not supported.*know: {flag}$"):
        distrag.read(path)


def test_feature_flags_go_on_in_further_words():
    words = struct.pack("<3Q", 1 << 63, 1 << 63, 1 << 11)
    with pytest.raises(NotImplementedError, match=r"know: 137$"):
        Frame(words, 0, 24).refuse_features()
    frame = Frame(words[:16] + bytes(16), 0, 32)
    frame.refuse_features()
    assert frame.at == 24


def test_a_column_of_an_unknown_type_leaves_the_other_fields(tmp_path):
    def change(header, *_):
        header[bytes(header).index(struct.pack("<qHH", 20, 0x0B, 16)) + 8] = 0x7F

    with pytest.warns(UserWarning, match="half: its column type 0x7f is unknown"):
        events = distrag.read(rewritten(tmp_path / "later.root", change))
    assert events.row.compute().tolist() == [row["row"] for row in ROWS]


def test_sharded_clusters_are_refused(tmp_path):
    path = rewritten(tmp_path / "shards.root", lambda _, __, first, ___: struct.pack_into("B", first, 51, 1))
    with pytest.raises(ValueError, match=r"not supported.*sharded"):
        distrag.read(path)


@pytest.mark.parametrize(("name", "place"), [("header", 60), ("footer", 30)])
def test_damaged_metadata_fail_their_checksum(tmp_path, name, place):
    (path := tmp_path / "a.root").write_bytes(PLAIN.read_bytes())
    files.overwrite(path, uproot.open({PLAIN: "t"}).member(f"fSeek{name.title()}") + place, b"\x55\xaa")
    with pytest.raises(OSError, match=f"a.root is truncated or damaged.*checksum of its {name}"):
        distrag.read(path)


def test_a_damaged_page_fails_its_checksum_on_the_host_too(tmp_path):
    (path := tmp_path / "a.root").write_bytes(content := (FOLDER / "ntuple_split_keys.root").read_bytes())
    files.overwrite(path, content.rindex(struct.pack("<f", 200 * 1.37) + struct.pack("<f", 201 * 1.37)), b"\x55")
    with pytest.raises(OSError, match=r"a\.root is truncated or damaged.*'d_changing'.*checksum of the page"):
        read_quietly(path).d_changing.compute()


def test_fuzzed_metadata_with_good_checksums_give_valid_arrays_or_name_the_file(tmp_path):
    rng, refused = np.random.default_rng(0), 0

    def change(*envelopes):
        envelope = envelopes[rng.integers(len(envelopes))]
        for at in rng.integers(0, len(envelope), 2):
            envelope[at] = rng.choice([0, 1, 2, 255, rng.integers(256)])

    for k in range(rounds := FUZZ_ROUNDS // 10):
        try:
            got = read_quietly(rewritten(tmp_path / f"{k}.root", change)).compute(optimize_graph=False)
            assert ak.validity_error(got) == "" or "mergeable" in ak.validity_error(got)
        except ReadError as error:
            assert f"{k}.root" in str(error)
            refused += 1
    assert rounds // 6 < refused < rounds
