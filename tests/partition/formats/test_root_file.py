"""Telling the format, finding the tree, and ROOT's compression."""

import zlib

import awkward as ak
import numpy as np
import pytest
import uproot

import distrag
from distrag.columns.spans import File
from distrag.partition.catalogue import table_of
from distrag.partition.formats.frames import expanded
from tests.helpers import files, web
from tests.helpers.written import FOLDER


@pytest.mark.parametrize("text", ["root:x:0:0:root:/root:/bin/sh\n", "root", "root files für 2024\n", "PAR1 = 0.5\n"])
def test_a_text_that_starts_like_a_data_file_is_none(tmp_path, text):
    (tmp_path / "notes").write_text(text)
    with pytest.raises(OSError, match=r"notes is neither a ROOT file nor a Parquet file: .* is text"):
        distrag.read(tmp_path / "notes")
    files.write(tmp_path / "a.root", files.events(7))
    assert len(distrag.read(tmp_path)) == 7


def test_cycles_and_directories_are_named_as_in_root(tmp_path):
    with uproot.recreate(tmp_path / "a.root") as file:
        for rows, name in enumerate(["t", "t", "d/e/t"], 1):
            file.mktree(name, {"x": np.int32}).extend({"x": np.zeros(rows, np.int32)})
        file["note"] = "not a tree"
    for name, rows in {"t": 2, "t;1": 1, "/t;2": 2, "d/e/t": 3, "/d/e/t;1": 3}.items():
        assert len(distrag.read(tmp_path / "a.root", name)) == rows
    for name in ["t;3", "note", "d", "t/x", "e/t", ""]:
        with pytest.raises(ValueError, match="its trees are: 't', 'd/e/t'"):
            distrag.read({tmp_path / "a.root": name or "/"})


def test_an_rntuple_from_before_the_format_was_fixed_is_named(tmp_path):
    content = (FOLDER / "ntuple_expected.root").read_bytes()
    at = content.rindex(b"\x0dROOT::RNTuple\x01t")
    early = b"\x1bROOT::Experimental::RNTuple\x01t\x00"
    # The list of keys has eight bytes to spare, and the key of the list gives up its name for the rest.
    start = content.rindex(b"\x14ntuple_expected.root", 0, at)
    between = content[start + 21 : at]
    patched = content[:start] + b"\x06" + b"n.root" + between + early
    (tmp_path / "early.root").write_bytes(patched + content[len(patched) :])
    with pytest.raises(ValueError, match=r"'t' is an RNTuple from before version 1\.0"):
        distrag.read(tmp_path / "early.root")


def test_a_remote_tree_opens_in_few_requests(tmp_path):
    """Its size and its two ends, and then the record with the two ends again."""
    files.write(tmp_path / "a.root", files.events(3000), cluster=40)
    with web.serving(tmp_path) as server:
        assert len(distrag.read(f"{server.url}/a.root")) == 3000
        assert 0 < len(server.requests) <= 6


def frame(codec, packed, size):
    return codec + b"\x08" + len(packed).to_bytes(3, "little") + size.to_bytes(3, "little") + packed


def test_frames_of_several_codecs_follow_each_other():
    data = bytes(range(200))
    stored = frame(b"ZL", zlib.compress(data), 200) + frame(b"CS", zlib.compress(data, wbits=-15), 200)
    assert bytes(expanded(stored, 400)) == data * 2


@pytest.mark.parametrize(
    ("stored", "size", "message"),
    [
        (frame(b"??", b"x" * 9, 50), 50, "no known way"),
        (frame(b"ZL", zlib.compress(bytes(50)), 50), 1 << 50, "no known way"),
        (frame(b"ZL", zlib.compress(bytes(50)), 50), 40, "do not add up"),
        (frame(b"ZL", zlib.compress(bytes(50)), 50)[:-1], 50, "do not add up"),
        (frame(b"ZS", b"x", 1 << 23), 1 << 23, "do not add up"),
        (frame(b"ZL", zlib.compress(bytes(40)), 50), 50, "shorter than its header says"),
        (frame(b"L4", bytes(12), 50), 50, "checksum"),
    ],
)
def test_wrong_frames_are_refused(stored, size, message):
    with pytest.raises(ValueError, match=message):
        expanded(stored, size)


@pytest.mark.parametrize("kind", files.FORMATS)
@pytest.mark.parametrize("compiler", ["", "no-such-compiler"])
def test_tables_have_one_fingerprint_only_if_they_have_one_description(tmp_path, monkeypatch, kind, compiler):
    monkeypatch.setenv("CXX", compiler)
    base = files.events(10)
    arrays = [
        files.events(250, 1),
        files.events(10),
        base[["row"]],
        ak.with_field(base, ak.values_astype(base.row, "u8"), "row"),
    ]
    tables = [table_of(File(files.write(tmp_path / str(k), array, kind))) for k, array in enumerate(arrays)]
    assert tables[0].fingerprint == tables[1].fingerprint
    assert len({table.fingerprint for table in tables}) == 3
    assert tables[0].uuid == (b"" if kind == "parquet" else uproot.open(tmp_path / "0").file.uuid.bytes)
