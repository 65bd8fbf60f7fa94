"""Compressed frames for the decoders' tests."""

import cramjam
import numpy as np
import xxhash

PACKERS = {
    b"ZS": cramjam.zstd.compress,
    b"ZL": cramjam.zlib.compress,
    b"XZ": cramjam.xz.compress,
    b"L4": lambda raw: xxhash.xxh64_digest(body := bytes(cramjam.lz4.compress_block(raw, store_size=False))) + body,
}


def frame_of(body, codec, size):
    return codec + b"\1" + len(body).to_bytes(3, "little") + size.to_bytes(3, "little") + body


def framed(raw, codec, most=3000):
    if codec is None:
        return raw
    frames = b""
    for start in range(0, len(raw), most):
        part = raw[start : start + most]
        frames += frame_of(bytes(PACKERS[codec](part)), codec, len(part))
    return frames if len(frames) != len(raw) else raw


def content(rng, largest):
    """Parts that call for each kind of block, literals and table."""
    makers = [
        lambda n: rng.exponential(30, n).astype(">f4"),
        lambda n: rng.poisson(12, n).cumsum().astype(">i4"),
        lambda n: rng.poisson(rng.choice([0.01, 1, 40]), n).astype("u1"),
        lambda n: rng.integers(0, rng.choice([1, 2, 5, 256]), n, "u1"),
        lambda n: np.resize(rng.integers(0, 256, rng.integers(1, 300), "u1"), n),
        lambda n: rng.integers(0, 256, (40, rng.integers(1, 30)), "u1")[rng.integers(0, 40, n // 8 + 1)],
    ]
    return b"".join(rng.choice(makers)(int(largest ** rng.random())).tobytes() for _ in range(rng.integers(1, 4)))


def damaged(rng, frame):
    frame, count = bytearray(frame), rng.choice([1, 1, 2, 40])
    at = rng.choice([rng.integers(len(frame)), int(len(frame) ** rng.random()), -int(len(frame) ** rng.random())])
    for k in range(at, min(at + count, len(frame))):
        frame[k] = rng.choice([frame[k] ^ 1 << rng.integers(8), rng.integers(256)])
    return bytes(frame)
