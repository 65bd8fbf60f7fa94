"""Lays out the statuses and the accumulating outputs of one stage in a GPU's memory. It makes no CUDA call."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from distrag.compiler.abi import STATUS, Cells
from distrag.compiler.device import Output
from distrag.gpu.codegen import tuning
from distrag.gpu.runtime.shapes import groups

_FEWEST_COPIES = tuning.WARP  # a warp merges each cell
_LINE_WORDS = 16  # copies do not share a cache line
# Larger outputs have one copy, and come back to the host only when asked for.
_LARGEST_SMALL = tuning.COPY_WORDS // _FEWEST_COPIES


class Bank(NamedTuple):
    """Neighbouring small outputs of one kind."""

    kind: str
    dtype: str
    is_copied: bool
    start: int
    length: int


class StageLayout(NamedTuple):
    """A header that holds the statuses and the small accumulators, so that one transfer brings all back.

    Its `copies` follow it, `stride` apart. Those, `banks` and `places` count words of 8 bytes. `cells` are as a kernel
    would get them if the header were at address zero. They and `places` are by the output's number.
    """

    header: int
    stride: int
    copies: int
    total_bytes: int
    shared_bytes: int
    banks: list[Bank]
    places: dict[int, int]
    cells: dict[int, Cells]


def layout_for(outputs: Sequence[Output], kernels: int, writers: int, share: bool) -> StageLayout:
    """If `share`, the kernels can keep small outputs in shared memory."""
    most_copies = min(tuning.MOST_COPIES, 1 << (writers // tuning.WRITERS_FOR_EACH_COPY).bit_length())
    small = tuple([(k, x) for k, x in enumerate(outputs) if x.kind != "set" and x.length <= _LARGEST_SMALL])
    return _layout(small, kernels, tuning.SHARED_WORDS if share else 0, most_copies)


@lru_cache(maxsize=256)
def _layout(small: tuple[tuple[int, Output], ...], kernels: int, shared_words: int, most_copies: int) -> StageLayout:
    shared, used = {}, 0
    for k, output in sorted(small, key=lambda pair: pair[1].length):
        if used + output.length <= shared_words:
            shared[k], used = used, used + output.length
    lanes = min(max(tuning.SHARED_COPY_WORDS // max(used, 1), 1), tuning.BLOCK).bit_length() - 1

    header, places, banks = kernels * STATUS.size // 8, {}, []
    for bank in dict.fromkeys((output.kind, output.dtype, k not in shared) for k, output in small):
        start = header
        for k, output in small:
            if (output.kind, output.dtype, k not in shared) == bank:
                places[k], header = header, header + output.length
        banks.append(Bank(*bank, start, header - start))
    stride = groups(header, _LINE_WORDS) * _LINE_WORDS
    wanted = min(most_copies, tuning.COPY_WORDS // max(stride, 1)) if len(shared) < len(small) else 0
    copies = 1 << wanted.bit_length() - 1 if wanted >= _FEWEST_COPIES else 0
    cells = {
        k: Cells(8 * places[k], output.length, place=shared[k] << lanes, lanes=lanes)
        if k in shared
        else Cells(8 * (places[k] + (stride if copies else 0)), output.length, stride, max(copies - 1, 0))
        for k, output in small
    }
    banks = [bank._replace(is_copied=bank.is_copied and copies > 0) for bank in banks]
    return StageLayout(header, stride, copies, 8 * stride * (1 + copies), 8 * used << lanes, banks, places, cells)
