"""Makes xz streams that use all the format has, sound or nearly so. liblzma says what each should give."""

import hashlib
import lzma
import zlib
from collections import defaultdict

import numpy as np

from tests.helpers.frames import content, damaged

CHECKS = (lzma.CHECK_NONE, lzma.CHECK_CRC32, lzma.CHECK_CRC64, lzma.CHECK_SHA256)


def by_liblzma(stream, size):
    """None if it is refused."""
    reader = lzma.LZMADecompressor(lzma.FORMAT_XZ)
    try:
        raw = reader.decompress(stream, size + 1)
    except lzma.LZMAError:
        return None
    return raw if reader.eof and len(raw) == size else None


def _settings(rng):
    if rng.random() < 0.5:
        return 3, 0, 2
    lc = int(rng.integers(5))
    return lc, int(rng.integers(5 - lc)), int(rng.integers(5))


def compressed(rng, largest):
    """A stream that liblzma wrote, and its size."""
    raw, (lc, lp, pb) = content(rng, largest), _settings(rng)
    options = {"preset": int(rng.integers(10)), "dict_size": int(rng.choice([4096, 6144, 1 << 18]))}
    chain = [{"id": lzma.FILTER_LZMA2, "lc": lc, "lp": lp, "pb": pb, **options}]
    return lzma.compress(raw, check=rng.choice(CHECKS), filters=chain), len(raw)


class _Encoder:
    """Codes random symbols, and not the best ones, so that every kind follows every other.

    With the chance `slips`, a match goes one byte too far back. Ten times as often, a chunk has a byte to spare.
    """

    def __init__(self, rng, reach, slips):
        self.rng, self.reach, self.slips, self.raw, self.start = rng, reach, slips, bytearray(), 0

    def reset(self):
        self.chances, self.state, self.distances = defaultdict(lambda: 1024), 0, [0] * 4

    def _narrow(self, bound, rest, one):
        self.low, self.range = (self.low + bound, rest) if one else (self.low, bound)
        if self.range < 1 << 24:
            self.low, self.range, self.length = self.low << 8, self.range << 8, self.length + 1

    def _bit(self, one, *name):
        chance = self.chances[name]
        bound = (self.range >> 11) * chance
        self.chances[name] += -(chance >> 5) if one else (2048 - chance) >> 5
        self._narrow(bound, self.range - bound, one)
        return one

    def _tree(self, value, order, *name):
        node = 1
        for k in order:
            node = 2 * node + self._bit(value >> k & 1, *name, node)

    def _literal(self, at):
        predicted = self._back(self.distances[0])
        byte = predicted ^ int(self.rng.integers(256)) >> int(self.rng.integers(9))
        context, node, same = (at % (1 << self.lp), self._back(0) >> 8 - self.lc), 1, self.state >= 7
        for k in reversed(range(8)):
            node = 2 * node + self._bit(byte >> k & 1, "literal", context, same and 1 + (predicted >> k & 1), node)
            same = same and byte >> k == predicted >> k
        self.raw.append(byte)
        self.state = max(self.state - (3 if self.state < 10 else 6), 0)

    def _back(self, distance):
        return self.raw[-1 - distance] if distance < len(self.raw) - self.start else 0

    def _length(self, kind, place):
        length = min(int(2 * 150 ** self.rng.random() ** 2), 273)
        if self._bit(length >= 10, kind, "longer") and self._bit(length >= 18, kind, "longest"):
            self._tree(length - 18, range(7, -1, -1), kind, "high")
        else:
            self._tree(length - 2, (2, 1, 0), kind, length >= 10, place)
        return length

    def _distance(self, distance, length):
        bits = max(distance.bit_length() - 2, 0)
        slot = distance if distance < 4 else 2 * bits + 2 + (distance >> bits & 1)
        self._tree(slot, range(5, -1, -1), "slot", min(length, 5))
        if slot < 14:
            self._tree(distance, range(bits), "near", slot)
            return
        for k in reversed(range(4, bits)):
            self._narrow(self.range >> 1, self.range >> 1, distance >> k & 1)
        self._tree(distance, range(4), "aligned")

    def _symbol(self):
        rng, state, at = self.rng, self.state, len(self.raw) - self.start
        place, most, slips = at % (1 << self.pb), min(at, self.reach), rng.random() < self.slips
        if not self._bit(slips or (at > 0 and rng.random() < 0.5), "match", state, place):
            self._literal(at)
            return
        if not self._bit(rng.random() < 0.5, "repeat", state):
            distance = most if slips else min(int((2 * most) ** rng.random()), most) - 1
            self._distance(distance, length := self._length("fresh", place))
            self.distances, self.state = [distance, *self.distances[:3]], 7 if state < 7 else 10
        else:
            older = int(rng.integers(4))
            for k in range(min(older + 1, 3)):
                self._bit(k < older, "older", k, state)
            is_long = older or self._bit(rng.random() < 0.5, "long", state, place)
            length = self._length("repeated", place) if is_long else 1
            self.distances.insert(0, self.distances.pop(older))
            self.state = 11 if state >= 7 else 8 if is_long else 9
        for _ in range(length):
            self.raw.append(self._back(self.distances[0]))

    def chunk(self, control):
        if control in (1, 0xE0):
            self.start = len(self.raw)
        if control < 0x80:
            self.raw += (stored := self.rng.bytes(int(6000 ** self.rng.random())))
            return bytes([control]) + (len(stored) - 1).to_bytes(2) + stored
        if control >= 0xC0:
            self.lc, self.lp, self.pb = _settings(self.rng)
        if control >= 0xA0:
            self.reset()
        self.low, self.range, self.length, before = 0, 0xFFFFFFFF, 5, len(self.raw)
        for _ in range(int(300 ** self.rng.random())):
            self._symbol()
        if self.rng.random() < 10 * self.slips:
            self.low, self.length = self.low << 8, self.length + 1
        header = ((control << 16) + len(self.raw) - before - 1).to_bytes(3) + (self.length - 1).to_bytes(2)
        properties = [(self.pb * 5 + self.lp) * 9 + self.lc] if control >= 0xC0 else []
        return header + bytes(properties) + self.low.to_bytes(self.length)


def _number(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _number(value >> 7)


def _padded(fields):
    return fields + bytes(-len(fields) % 4)


def _crc(fields):
    return zlib.crc32(fields).to_bytes(4, "little")


def _check(kind, raw):
    if kind == lzma.CHECK_CRC64:  # Python has none but liblzma's own, which stands before the index
        stream = lzma.compress(raw, check=kind, preset=0)
        return stream[: -16 - 4 * int.from_bytes(stream[-8:-4], "little")][-8:]
    return {lzma.CHECK_NONE: b"", lzma.CHECK_CRC32: _crc(raw), lzma.CHECK_SHA256: hashlib.sha256(raw).digest()}[kind]


def composed(rng, slips=0.0, spoil=bytes):
    """A stream of chunks of all kinds, and its size. `spoil` sees each part before its CRC is taken."""
    dictionary, kind = int(rng.choice([0, 1, 18])), rng.choice(CHECKS)
    encoder, chunks, allowed = _Encoder(rng, (2 | dictionary & 1) << dictionary // 2 + 11, slips), b"", [1, 0xE0]
    for _ in range(rng.integers(1, 7)):
        chunks += spoil(encoder.chunk(control := int(rng.choice(allowed))))
        if control != 2:
            allowed = [1, 2, 0xC0, 0xE0] + [0x80, 0x80, 0xA0] * (control != 1)
    chunks, raw, stated = chunks + b"\0", bytes(encoder.raw), int(rng.integers(4))
    sizes = _number(len(chunks)) * (stated & 1) + _number(len(raw)) * (stated >> 1)
    header = _padded(bytes([0, stated << 6]) + sizes + bytes([0x21, 1, dictionary]) + bytes(rng.integers(5)))
    header, check = spoil(bytes([len(header) // 4]) + header[1:]), _check(kind, raw)
    listed = np.array([len(header) + 4 + len(chunks) + len(check), len(raw)]) + (rng.random(2) < 10 * slips)
    index = spoil(_padded(b"\0\1" + b"".join(map(_number, listed.tolist()))))
    flags, footer = spoil(bytes([0, kind])), spoil((len(index) // 4).to_bytes(4, "little") + bytes([0, kind]))
    parts = [b"\xfd7zXZ\0", flags, _crc(flags), header, _crc(header), _padded(chunks), check, index, _crc(index)]
    return b"".join([*parts, _crc(footer), footer, b"YZ"]), len(raw)


def doubtful(rng):
    """Streams that may well be damaged, each with the size that its frame states."""
    yield composed(rng, slips=0.01)
    yield composed(rng, spoil=lambda part: damaged(rng, part[:6]) + part[6:] if rng.random() < 0.15 else part)
    yield composed(rng, spoil=lambda part: damaged(rng, part) if rng.random() < 0.15 else part)
    for stream, size in (composed(rng), compressed(rng, 3000)):
        yield from ((damaged(rng, stream), size) for _ in range(20))
        cut = 4 * int(rng.integers(3, len(stream) // 4))
        yield from [(stream, size + 1), (stream, max(size - 1, 1)), (stream[:cut], size)]
        yield stream[: cut - 4] + stream[cut:], size
