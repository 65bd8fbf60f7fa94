"""Compressed frames for the decoders' tests."""


def damaged(rng, frame):
    frame, count = bytearray(frame), rng.choice([1, 1, 2, 40])
    at = rng.choice([rng.integers(len(frame)), int(len(frame) ** rng.random()), -int(len(frame) ** rng.random())])
    for k in range(at, min(at + count, len(frame))):
        frame[k] = rng.choice([frame[k] ^ 1 << rng.integers(8), rng.integers(256)])
    return bytes(frame)
