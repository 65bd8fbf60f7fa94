"""The tables that the decoders work from, and the decoders' source.

A block is one basket of a TTree or one page of an RNTuple, and holds zero or more compressed frames.

| fields                                                  | set by      | meaning                                   |
| ------------------------------------------------------- | ----------- | ----------------------------------------- |
| encoding, width, item, header, entries, checksummed     | the format  | bytes of a number, list item, list header |
| at, stored                                              | the format  | its bytes in the file; later, once staged |
| packed, size, border, key, frames, codecs               | the check   | what its headers say                      |
| raw                                                     | the GPU     | the address of its decompressed bytes     |
| values, offsets                                         | the format  | where in the arena it goes, or -1         |
| base, row, rows                                         | the format  | items and rows before it; rows wanted     |
| counts, count_width                                     | the format  | its lists' lengths in the arena, if known |
| status, fingerprint, first, last                        | the decoder | what it found                             |

Blocks with a `count_width` are decoded after the others, which include their counters. The counts are only a hint: they
spare LZMA the table at a basket's end, and are dropped if the stream's checksum does not bear them out.
"""

from __future__ import annotations

from importlib.resources import files

import numpy as np

from distrag.compiler.emit.headers import header
from distrag.partition.decoding import codecs


def _record(names: str) -> np.dtype[np.void]:
    return np.dtype([(name, np.int64) for name in names.split()])


BLOCK = _record(
    """encoding width item header entries checksummed at stored packed size border key frames codecs
    raw values offsets base row rows counts count_width status fingerprint first last"""
)
FRAME = _record("block codec at packed into size checksum")
RANGE = _record("file start length at done")

_ENCODINGS = "BASKET, BASKET_OF_LISTS, PLAIN, SPLIT, ZIGZAG, BITS, INDEX, SPLIT_INDEX"
BASKET, BASKET_OF_LISTS, PLAIN, SPLIT, ZIGZAG, BITS, INDEX, SPLIT_INDEX = range(8)
# AGAIN never leaves a target: the block is to be decompressed in full, and with room for any of LZMA's settings.
_STATUSES = "FINE, BAD_HEADER, BAD_SIZE, BAD_FRAME, BAD_CHECKSUM, BAD_STREAM, BAD_OFFSETS, IRREGULAR, AGAIN"
BAD_OFFSETS, IRREGULAR, AGAIN = 6, 7, 8
PROBLEMS = {
    1: "its header disagrees with the tree",
    2: "its sizes do not add up",
    3: "it is compressed in no known way",
    4: "its checksum is wrong",
    5: "it cannot be decompressed",
    BAD_OFFSETS: "its lists run backwards or past its end",
}
# The source of the LZMA decoder, for either device.
XZ_SOURCE = "coders.h", "lzma.h", "xz.h"


def source(*parts: str) -> str:
    """The declarations and `blocks.h`, and then these files."""
    records = {"Block": BLOCK, "Frame": FRAME, "Range": RANGE}
    structs = [f"struct {name} {{ i64 {', '.join(record.names or ())}; }};\n" for name, record in records.items()]
    enums = [f"enum {{ {names} }};\n" for names in (_ENCODINGS, _STATUSES)]
    here = files("distrag.partition.decoding")
    texts = [here.joinpath(name).read_text() for name in ("blocks.h", *parts)]
    return "".join([header("operations.h"), *structs, *enums, codecs.declarations(), *texts])


def starts_of(sizes: np.ndarray, alignment: int = 1) -> tuple[np.ndarray, int]:
    """Where things of these sizes start when laid end to end, and the total."""
    padded = -(-sizes // alignment) * alignment
    ends = np.cumsum(padded)
    return ends - padded, int(ends[-1]) if len(ends) else 0
