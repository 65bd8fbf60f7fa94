"""The tables that the decoders work from. `blocks.h` has the same declarations.

A block is one basket of a TTree or one page of an RNTuple, and holds zero or more compressed frames.

| fields                                                  | set by      | meaning                                   |
| ------------------------------------------------------- | ----------- | ----------------------------------------- |
| encoding, width, item, header, entries, checksummed     | the format  | bytes of a number, list item, list header |
| at, stored                                              | the format  | its bytes in the file; later, once staged |
| packed, size, border, key, frames, codecs               | the check   | what its headers say                      |
| raw                                                     | the GPU     | the address of its decompressed bytes     |
| values, offsets                                         | the format  | where in the arena it goes, or -1         |
| base, row, rows                                         | the format  | items and rows before it; rows wanted     |
| status, fingerprint, first, last                        | the decoder | what it found                             |
"""

from __future__ import annotations

from importlib.resources import files

import numpy as np

from distrag.compiler.emit.headers import header


def _record(names: str) -> np.dtype[np.void]:
    return np.dtype([(name, np.int64) for name in names.split()])


BLOCK = _record(
    """encoding width item header entries checksummed at stored packed size border key frames codecs
    raw values offsets base row rows status fingerprint first last"""
)
FRAME = _record("block codec at packed into size checksum")
RANGE = _record("file start length at done")

BASKET, BASKET_OF_LISTS, PLAIN, SPLIT, ZIGZAG, BITS, INDEX, SPLIT_INDEX = range(8)
ZSTD, LZ4, ZLIB, LZMA, XXH64, XXH3 = range(6)
BAD_OFFSETS, IRREGULAR = 6, 7
PROBLEMS = {
    1: "its header disagrees with the tree",
    2: "its sizes do not add up",
    3: "it is compressed in no known way",
    4: "its checksum is wrong",
    5: "it cannot be decompressed",
    BAD_OFFSETS: "its lists run backwards or past its end",
}


def source(*parts: str) -> str:
    here = files("distrag.partition.decoding")
    return header("operations.h") + "".join(here.joinpath(name).read_text() for name in ("blocks.h", *parts))


def starts_of(sizes: np.ndarray, alignment: int = 1) -> tuple[np.ndarray, int]:
    """Where things of these sizes start when laid end to end, and the total."""
    padded = -(-sizes // alignment) * alignment
    ends = np.cumsum(padded)
    return ends - padded, int(ends[-1]) if len(ends) else 0
