"""The check that guards nvCOMP, built for the host: it passes what zstd writes, and nothing that libzstd refuses."""

import ctypes

import cramjam
import numpy as np
import pytest

from distrag.cpu import toolchain
from distrag.partition.decoding import blocks
from tests.helpers.frames import content, damaged

DRIVER = """
extern "C" bool is_sound(const u8* start, int packed, int size) {
  zstd::Room room;
  for (int part = 0; part <= zstd::SEQUENCES; ++part)
    if (!zstd::is_sound(start, packed, size, part, room)) return false;
  return true;
}
"""


@pytest.fixture(scope="module")
def is_sound():
    function = toolchain.library(blocks.source("zstd.h") + DRIVER).is_sound
    function.restype = ctypes.c_bool

    def check(frame, size, shift=0):
        words = np.full(-(-(shift + len(frame)) // 4) * 4, 0xFF, np.uint8)
        words[shift : shift + len(frame)] = np.frombuffer(frame, np.uint8)
        return function(ctypes.c_void_p(words.ctypes.data + shift), len(frame), size)

    return check


def compressed(rng, raw):
    level = int(rng.choice([-5, 1, 1, 3, 5, 9, 16]))
    if rng.random() < 0.7:
        return bytes(cramjam.zstd.compress(raw, level))
    writer = cramjam.zstd.Compressor(level)  # states a window and no size, and ends blocks where it is told to
    frame = b""
    for start in range(0, len(raw), step := len(raw) // 5 + 1):
        writer.compress(raw[start : start + step])
        frame += bytes(writer.flush())
    return frame + bytes(writer.finish())


def test_what_zstd_writes_is_sound(is_sound):
    rng = np.random.default_rng(0)
    for k in range(500):
        frame = compressed(rng, raw := content(rng, 200_000))
        assert is_sound(frame, len(raw), k % 4), k
        assert not is_sound(frame, len(raw) + 1) and not is_sound(frame, len(raw) - 1)
        assert not is_sound(frame[:-1], len(raw)) and not is_sound(frame + b"\0", len(raw))


def test_libzstd_takes_every_damaged_frame_that_passes(is_sound):
    rng, passed = np.random.default_rng(1), 0
    for k in range(300):
        frame = compressed(rng, raw := content(rng, 20_000))
        for _ in range(40):
            if is_sound(spoiled := damaged(rng, frame), len(raw), k % 4):
                passed += 1
                assert len(cramjam.zstd.decompress(spoiled)) == len(raw)
    assert 1000 < passed < 6000
