"""The LZMA decoders against liblzma: the core's, the warp's as built for the host, and on a GPU the warp's itself.

For a long run under AddressSanitizer, set DISTRAG_FUZZ_ROUNDS, CXX="c++ -fsanitize=address", and preload libasan.
"""

import ctypes
import lzma
import os
from importlib import import_module

import numpy as np
import pytest

from distrag.columns.buffers import on_host
from distrag.cpu import toolchain
from distrag.engine.place import Place
from distrag.partition.decoding import blocks, planning
from distrag.partition.decoding.batch import Batch
from distrag.settings import current
from tests.helpers import xz
from tests.helpers.frames import PACKERS, frame_of, framed

ROUNDS = int(os.environ.get("DISTRAG_FUZZ_ROUNDS", "100"))
DRIVER = """
#include <stdlib.h>

// Stands for a GPU's 256 threads, which run one after another.
struct InTurn {
  u32 own;
  u64& found;
  u32 rank() const { return own; }
  u32 size() const { return 256; }
  u64 xor_of_all(u64 value) const { return found ^= value; }
  u64 sum_before(u64 value) const { return (found += value) - value; }
  void wait() const {}
};

struct OneThread {
  static u32 rank() { return 0; }
  static u32 size() { return 1; }
  static void wait() {}
  static u64 sum_before(u64) { return 0; }
  template <class T> static T crc(T crc, const u8* bytes, u32 count) {
    u64 found = 0;
    for (u32 rank = 0; rank < 256; ++rank) crc = xz::shared_crc<T>(bytes, count, InTurn{rank, found});
    return crc;
  }
};

// Everything has memory of its own, of just its size, so that a sanitizer sees any step outside.
template <class Coder, class Model> i64 expand_by(const u8* given, u32 packed, u8* result, u32 size, u32 stop) {
  u8 *const in = (u8*)__builtin_memcpy(malloc(packed), given, packed), *const out = (u8*)malloc(size);
  Model* const model = (Model*)malloc(sizeof(Model));
  const xz::Stream stream = xz::parsed(in, packed, size);
  i64 status = stream.chunks ? xz::expand<Coder>(stream, *model, out, stop) : BAD_STREAM;
  if (!status && stop == size) status = xz::seal(stream, Block{}, out, size, nullptr, OneThread());
  __builtin_memcpy(result, out, size);
  free(in), free(out), free(model);
  return status;
}

extern "C" void rebuild(const Block* b, u8* raw, const u8* counts) {
  u64 found = 0;
  for (u32 rank = 0; rank < 256; ++rank) rebuild_table(*b, raw, counts, InTurn{rank, found});
}

extern "C" i64 core(const u8* in, u32 packed, u8* out, u32 size, u32 stop) {
  return expand_by<lzma::CoreCoder, lzma::LargestModel>(in, packed, out, size, stop);
}

extern "C" i64 warp(const u8* in, u32 packed, u8* out, u32 size, u32 stop) {
  const i64 status = expand_by<lzma::WarpCoder, lzma::UsualModel>(in, packed, out, size, stop);
  return status == AGAIN ? expand_by<lzma::WarpCoder, lzma::LargestModel>(in, packed, out, size, stop) : status;
}
"""


@pytest.fixture(scope="module")
def library():
    return toolchain.library(blocks.source(*blocks.XZ_SOURCE) + DRIVER)


@pytest.fixture(params=["core", "warp"])
def expand(request, library):
    """Gives the bytes before `stop`, or None."""
    function = getattr(library, request.param)

    def expanded(stream, size, stop=None):
        out, stop = ctypes.create_string_buffer(size), size if stop is None else stop
        return None if function(stream, len(stream), out, size, stop) else out.raw[:stop]

    return expanded


def with_verdicts(streams):
    return [(stream, size, xz.by_liblzma(stream, size)) for stream, size in streams]


@pytest.fixture(scope="module")
def sound():
    rng = np.random.default_rng([0, ROUNDS])
    streams = [each for _ in range(ROUNDS) for each in (xz.compressed(rng, 30_000), xz.composed(rng), xz.composed(rng))]
    # Several chunks, for want of room for their input or for their output.
    for raw in (rng.exponential(30, 40_000).astype(">f4").tobytes(), bytes(5 << 20)):
        streams.append((lzma.compress(raw, preset=0), len(raw)))
    streams = with_verdicts(streams)
    assert all(raw is not None for _, _, raw in streams)
    return streams


@pytest.fixture(scope="module")
def doubtful():
    rng = np.random.default_rng([1, ROUNDS])
    streams = with_verdicts(each for _ in range(ROUNDS) for each in xz.doubtful(rng))
    assert ROUNDS < sum(raw is not None for _, _, raw in streams) < len(streams) / 4
    return streams


def test_sound_streams_give_liblzmas_bytes(expand, sound):
    for k, (stream, size, raw) in enumerate(sound):
        assert expand(stream, size) == raw, k
        assert expand(stream, size, stop := k * 7919 % size) == raw[:stop], k


def test_damaged_streams_are_refused_as_by_liblzma(expand, doubtful):
    for k, (stream, size, raw) in enumerate(doubtful):
        assert expand(stream, size) == raw, k
        assert len(expand(stream, size, size // 2) or b"") in (0, size // 2)


@pytest.mark.parametrize(("distance", "is_sound"), [(4096, True), (4097, False)])
def test_a_match_stays_within_the_stated_dictionary(expand, distance, is_sound):
    raw = np.random.default_rng(2).bytes(distance) * 2
    small, large = (lzma.compress(raw, filters=[{"id": lzma.FILTER_LZMA2, "dict_size": n}]) for n in (4096, 8192))
    stream = small[:24] + large[24:]
    assert expand(stream, len(raw)) == xz.by_liblzma(stream, len(raw)) == (raw if is_sound else None)


@pytest.mark.parametrize("entries", [1, 255, 257, 1000])
def test_many_threads_rebuild_one_table(library, entries):
    counts, block = np.random.default_rng(entries).poisson(3, entries).astype("u2"), np.zeros(1, blocks.BLOCK)
    block[["entries", "item", "header", "key", "border", "count_width"]] = entries, 12, 1, 70, 3, 2
    raw = ctypes.create_string_buffer(3 + 4 * entries + 8)
    library.rebuild(block.tobytes(), raw, counts.tobytes())
    starts = np.cumsum([70, *(1 + 12 * counts[:-1].astype(int))])
    assert np.frombuffer(raw.raw[3:], ">i4").tolist() == [entries + 1, *starts, 0]


def test_the_kernels_compile():
    nvrtc = pytest.importorskip("distrag.gpu.codegen.nvrtc", reason="NVRTC is not installed", exc_type=ImportError)
    assert b"seal_xz" in nvrtc.compile_source(blocks.source(*blocks.XZ_SOURCE, "xz.cuh"), "sm_80", "cubin")


def batch_of(pages, sizes, target):
    """Pages of plain bytes."""
    table = np.zeros(len(pages), blocks.BLOCK)
    table["encoding"], table["width"], table["entries"], table["stored"] = blocks.PLAIN, 1, sizes, list(map(len, pages))
    table["at"] = blocks.starts_of(table["stored"])[0]
    batch = Batch(table, np.zeros(len(table), int), [b"".join(pages)], target, lambda _, problem: OSError(problem))
    table["values"] = [batch.reserve(size) for size in sizes]
    return batch


def contents(table, arena):
    return [arena[start : start + size].tobytes() for start, size in table[["values", "size"]].tolist()]


def loaded(pages, sizes):
    target = Place(current()).target()
    with target.loading():
        batch = batch_of(pages, sizes, target)
        return contents(batch.blocks, on_host(batch.decode()))


@pytest.mark.usefixtures("nvcomp")
def test_what_is_sound_but_unusual_goes_to_liblzma(expand):
    raw = np.arange(3000).tobytes()
    stream = lzma.compress(raw, filters=[{"id": lzma.FILTER_DELTA, "dist": 8}, {"id": lzma.FILTER_LZMA2}])
    assert expand(stream, len(raw)) is None
    assert loaded([frame_of(stream, b"XZ", len(raw))], [len(raw)]) == [raw]


def test_a_batch_of_several_codecs_and_one_huge_block(device, monkeypatch):
    """Beside a GPU, one core takes the huge one, and the one of two codecs."""
    rng, shares, host_share = np.random.default_rng(3), [], planning.host_share

    def with_one_core(table, _, has_nvcomp):
        shares.append(host_share(table, 1, has_nvcomp))
        return shares[-1]

    monkeypatch.setattr(planning, "host_share", with_one_core)
    if device == "gpu":
        monkeypatch.delattr("distrag.partition.decoding.targets.Target.decode")
    raws = [rng.poisson(5, size).astype("u1").tobytes() for size in (100_000, *[500] * 20)]
    pages = [framed(raw, codec, 1 << 20) for raw, codec in zip(raws, [b"XZ", *[*PACKERS, None] * 4], strict=True)]
    pages, raws = [*pages, *pages[1:] * 200, pages[1] + pages[3]], [*raws, *raws[1:] * 200, raws[1] + raws[3]]
    assert loaded(pages, list(map(len, raws))) == raws
    assert [share[[0, 3, -1]].tolist() for share in shares] == [[True, False, True]] * (device == "gpu")


@pytest.mark.gpu
def test_a_gpu_takes_and_refuses_what_liblzma_does(sound, doubtful):
    on_gpu, target = import_module("distrag.partition.decoding.on_gpu"), Place(current()).target()
    streams = [(stream, size, raw) for stream, size, raw in sound + doubtful if len(stream) + 9 != size]
    with target.loading():
        pages = [frame_of(stream, b"XZ", size) for stream, size, _ in streams]
        batch = batch_of(pages, [size for _, size, _ in streams], target)
        table, arena = batch.blocks, target.adopt(np.zeros(batch.reserve(0), np.uint8))
        with target.streams.bay() as bay:
            on_gpu._Decompression(bay, target, table, np.zeros(len(table), bool), batch.staged).run(arena)
        found = contents(table, on_host(arena))
    for k, (_, _, raw) in enumerate(streams):
        assert (None if table["status"][k] else found[k]) == raw, k
