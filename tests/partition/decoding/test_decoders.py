"""The decoders of baskets and pages, on blocks that are made here: right on valid ones, and safe on any."""

import struct
from contextlib import suppress
from functools import partial
from importlib import import_module

import dask
import numpy as np
import pytest
import xxhash

from distrag.columns.buffers import on_host
from distrag.engine.place import Place
from distrag.partition.decoding import blocks
from distrag.partition.decoding.batch import Batch, Irregular
from distrag.partition.decoding.targets import Target
from distrag.settings import current
from tests.helpers.frames import PACKERS, damaged, framed

pytestmark = pytest.mark.usefixtures("nvcomp")
KEY, GUARD = 60, 512


class Damage(Exception):
    pass


def basket(lengths, values, header, spoil=bytes):
    """A function of the codec. `spoil` changes the bytes before they are compressed."""
    rows = np.split(values.astype(values.dtype.newbyteorder(">")), np.cumsum(lengths)[:-1])
    entries = [bytes(header) + row.tobytes() for row in rows]
    starts = np.cumsum([KEY, *map(len, entries)])
    raw = spoil(b"".join(entries) + np.array([len(rows) + 1, *starts[:-1], 0], ">i4").tobytes())

    def stored(codec, most=3000):
        payload = framed(raw, codec, most)
        sizes = struct.pack(">i2xi4xh", KEY + len(payload), len(raw), KEY)
        return sizes.ljust(KEY - 9, b"\0") + struct.pack(">iix", len(rows), starts[-1]) + payload

    return stored


def page(values, encoding):
    if encoding == blocks.BITS:
        return np.packbits(values, bitorder="little").tobytes()
    if encoding == blocks.ZIGZAG:
        values = values << 1 ^ values >> 8 * values.itemsize - 1
    if encoding == blocks.SPLIT_INDEX:
        values = np.diff(values, prepend=values.dtype.type(0))
    planes = values.view(np.uint8).reshape(len(values), -1)
    return (planes if encoding in (blocks.PLAIN, blocks.INDEX) else planes.T).tobytes()


def decoded(stored, **fields):
    """The values' bytes, the offsets and the block. No byte around the outputs may change."""
    table = np.zeros(1, blocks.BLOCK)
    for name, value in {"stored": len(stored), "offsets": -1, **fields}.items():
        table[name] = value
    target = Place(current()).target()
    with target.loading():
        batch = Batch(table, np.zeros(1, int), [stored], target, lambda _, problem: Damage(problem))
        (block,) = table
        if fields["encoding"] == blocks.BASKET_OF_LISTS:
            size, lists = block["border"] - block["header"] * block["entries"], 8 * block["entries"] + 8
        else:
            size, lists = block["entries"] * (8 if fields["encoding"] >= blocks.INDEX else block["width"]), 0
        places = [batch.reserve(int(each)) for each in (GUARD, size, GUARD, lists, GUARD)]
        table["values"], table["offsets"] = places[1], places[3] if lists else -1
        if target.budget is None:
            target.staging = lambda size: np.full(size, 0xA5, np.uint8)
        arena = on_host(batch.decode())
    outside = np.ones(len(arena), bool)
    outside[places[1] : places[1] + size] = outside[places[3] : places[3] + lists] = False
    assert target.budget or (arena[outside] == 0xA5).all()
    return arena[places[1] : places[1] + size], arena[places[3] : places[3] + lists].view(np.int64), table[0]


def lists_of(rng, dtype, numbers=1):
    lengths = rng.poisson(2, rng.integers(1, 700))
    return lengths, rng.integers(0, 100, (lengths.sum(), numbers)).astype(dtype)


def as_lists(lengths, values, header):
    sizes = {"width": values.itemsize, "item": values.itemsize * values.shape[1], "header": header}
    return {"encoding": blocks.BASKET_OF_LISTS, "entries": len(lengths), "rows": len(lengths), **sizes}


@pytest.mark.parametrize("codec", [None, *PACKERS])
@pytest.mark.parametrize("header", [0, 1, 10])
def test_baskets_of_lists(codec, header, device, monkeypatch):
    if device == "gpu" and (codec == b"XZ" or import_module("distrag.gpu.runtime.nvcomp").is_installed()):
        monkeypatch.delattr(Target, "decode")  # the host must not be needed
    rng = np.random.default_rng(header)
    for dtype, numbers in [("u1", 1), ("i2", 1), ("f4", 1), ("f8", 1), ("f4", 3)]:
        lengths, values = lists_of(rng, dtype, numbers)
        got, offsets, _ = decoded(basket(lengths, values, header)(codec), **as_lists(lengths, values, header), base=5)
        assert got.tobytes() == values.tobytes()
        assert offsets.tolist() == np.cumsum([5, *lengths]).tolist()


@pytest.mark.parametrize(("width", "header"), [(1, 0), (2, 1), (4, 10), (8, 0)])
def test_counts_of_any_width_stand_in_for_a_damaged_table(width, header):
    rng = np.random.default_rng(width)
    lengths = rng.poisson(2, 700)
    values = rng.integers(0, 100, (lengths.sum(), 3)).astype("i2")
    counts, lists = lengths.astype(f"u{width}").tobytes(), bytearray(basket(lengths, values, header)(b"XZ", 1 << 20))
    lists[-100] ^= 1
    table = np.zeros(2, blocks.BLOCK)
    for name, value in as_lists(lengths, values, header).items():
        table[name] = value
    table["encoding"][1], table["width"][1], table["stored"] = blocks.PLAIN, width, [len(lists), len(counts)]
    target = Place(current()).target()
    with target.loading():
        batch = Batch(table, np.arange(2), [bytes(lists), counts], target, lambda _, problem: Damage(problem))
        table["values"], table["offsets"] = [-1, batch.reserve(len(counts))], batch.reserve(8 * len(lengths) + 8)
        table["counts"][0], table["count_width"][0] = table["values"][1], width
        offsets = on_host(batch.decode())[table["offsets"][0] :].view(np.int64)
    assert offsets[: len(lengths) + 1].tolist() == np.cumsum([0, *lengths]).tolist()


def test_a_table_of_sizes_is_left_to_the_format():
    lengths, values = np.array([2, 1]), np.zeros((3, 1), "f4")
    stored = basket(lengths, values, 0, lambda raw: raw[:-12] + np.array([0, 8, 4], ">i4").tobytes())
    with pytest.raises(Irregular):
        decoded(stored(b"XZ"), **as_lists(lengths, values, 0))


def test_fingerprints_tell_lengths_apart_in_the_wanted_rows_only():
    def fingerprint(lengths, **rows):
        values = np.zeros((sum(lengths), 1), "f4")
        return decoded(basket(lengths, values, 0)(None), **as_lists(lengths, values, 0) | rows)[2]["fingerprint"]

    assert fingerprint([1, 2, 0]) != fingerprint([2, 1, 0]) != fingerprint([2, 0, 1])
    assert fingerprint([9, 2, 1, 7], row=-1, rows=2) == fingerprint([2, 1])


@pytest.mark.parametrize("codec", [None, b"ZS", b"XZ"])
@pytest.mark.parametrize("count", [1, 255, 257, 5000])
def test_pages(codec, count):
    rng = np.random.default_rng(count)
    cases = [(blocks.BITS, rng.random(count) < 0.5)]
    for dtype in ("i2", "i4", "i8"):
        values = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, count, dtype)
        cases += [(encoding, values) for encoding in (blocks.PLAIN, blocks.SPLIT, blocks.ZIGZAG)]
    for dtype in ("i4", "i8"):
        cases += [
            (encoding, rng.poisson(90, count).cumsum().astype(dtype)) for encoding in (blocks.INDEX, blocks.SPLIT_INDEX)
        ]
    for encoding, values in cases:
        stored = framed(page(values, encoding), codec)
        fields = {"encoding": encoding, "width": values.itemsize, "entries": count, "rows": values[-1], "base": 3}
        got, _, _ = decoded(stored + xxhash.xxh3_64_intdigest(stored).to_bytes(8, "little"), checksummed=1, **fields)
        expected = values + np.int64(3) if encoding >= blocks.INDEX else values
        assert got.tobytes() == expected.tobytes(), (encoding, values.dtype)


def test_a_header_cannot_ask_for_more_memory_than_its_frames_can_fill():
    lengths, values = lists_of(np.random.default_rng(0), "f4")
    stored = bytearray(basket(lengths, values, 0)(b"ZS"))
    stored[6:10] = (2**31 - 1).to_bytes(4, "big")
    table = np.zeros(1, blocks.BLOCK)
    for name, value in {"stored": len(stored), **as_lists(lengths, values, 0)}.items():
        table[name] = value
    with pytest.raises(Damage):  # by the check alone, before any arena
        Batch(table, np.zeros(1, int), [bytes(stored)], Place(current()).host(), lambda _, problem: Damage(problem))


def spoiled(rng, content, first=None, last=None):
    """With a few bytes changed, among the `first` or the `last` so many."""
    content = bytearray(content)
    for at in rng.integers(len(content) - last if last else 0, first or len(content), rng.integers(1, 4)):
        content[at] = rng.choice([0, 255, 128, rng.integers(256)])
    return bytes(content)


def test_fuzzed_baskets_are_refused_or_give_valid_lists():
    rng, refused = np.random.default_rng(2), 0
    for _ in range(600):
        header, codec = rng.choice([0, 1, 10]), [None, *PACKERS][rng.integers(5)]
        lengths, values = lists_of(rng, rng.choice(["u1", "f4", "f8"]), rng.choice([1, 3]))
        if rng.random() < 0.5:
            stored = basket(lengths, values, header, partial(spoiled, rng, last=4 * len(lengths) + 8))(codec)
        else:
            stored = basket(lengths, values, header)(codec)
            stored = spoiled(rng, stored, rng.choice([KEY + 9, len(stored)]))
        try:
            got, offsets, _ = decoded(stored, **as_lists(lengths, values, header))
        except (Damage, Irregular):
            refused += 1
        else:
            assert offsets[0] == 0 and (np.diff(offsets) >= 0).all()
            assert offsets[-1] * values[:1].itemsize * values.shape[1] == len(got)
    assert 150 < refused < 600


@pytest.mark.gpu
@pytest.mark.parametrize("codec", list(PACKERS))
def test_a_gpu_treats_damaged_streams_as_the_host_does(codec):
    rng, refused = np.random.default_rng(4), 0

    def outcome(device):
        with dask.config.set({"distrag.device": device}), suppress(Damage):
            return [part.tobytes() for part in decoded(stored, **as_lists(lengths, values, 0))[:2]]

    for _ in range(20):
        lengths = rng.poisson(3, int(rng.choice([300, 12_000])))
        values = rng.exponential(30, (lengths.sum(), 1)).astype("f4")
        stored = sound = basket(lengths, values, 0)(codec, 1 << 22)
        undamaged = outcome("cpu")
        for _ in range(30):
            stored = sound[: KEY + 9] + damaged(rng, sound[KEY + 9 :])
            on_the_host = outcome("cpu")
            assert outcome("gpu") in (on_the_host, undamaged)  # nvCOMP never sees zlib's header
            refused += on_the_host is None
    assert refused > 200


@pytest.mark.gpu
def test_working_memory_is_free_before_the_next_load_may_ask_for_it(monkeypatch):
    pytest.importorskip("nvidia.libnvcomp")
    pool, idle, used = import_module("distrag.gpu.runtime.memory").pool(), Place(current()).target().streams._idle, []
    lengths = np.full(100_000, 3)
    values = np.random.default_rng(5).random((lengths.sum(), 1), "f4")
    before, put = pool.used_bytes(), idle.put
    monkeypatch.setattr(idle, "put", lambda bay: (used.append(pool.used_bytes() - before), put(bay)))
    got, offsets, _ = decoded(basket(lengths, values, 0)(b"ZS", 1 << 16), **as_lists(lengths, values, 0))
    assert got.tobytes() == values.tobytes()
    assert len(used) == 1 and used[0] < 1.25 * (got.nbytes + offsets.nbytes)


def test_fuzzed_indexes_are_refused_or_stay_in_their_cluster():
    rng, refused = np.random.default_rng(3), 0
    for _ in range(300):
        encoding = rng.choice([blocks.INDEX, blocks.SPLIT_INDEX])
        values = rng.poisson(3, rng.integers(1, 900)).cumsum().astype(rng.choice(["i4", "i8"]))
        stored = spoiled(rng, page(values, encoding))[: rng.choice([None, None, None, 5, 20])]
        try:
            got, _, _ = decoded(stored, encoding=encoding, width=values.itemsize, entries=len(values), rows=values[-1])
        except (Damage, Irregular):
            refused += 1
        else:
            assert (np.diff(got.view(np.int64), prepend=0, append=values[-1]) >= 0).all()
    assert 100 < refused < 300
