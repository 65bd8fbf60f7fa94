"""The bytes that pass between Python and a kernel. Both the C++ declarations and the packers come from here.

A kernel takes one structure, its state: a `Context`, and then its arguments. It answers in a `Status`.
"""

from __future__ import annotations

import struct
from typing import Annotated, NamedTuple, get_type_hints

U32 = Annotated[int, "u32"]
I32 = Annotated[int, "i32"]
U64 = Annotated[int, "u64"]
I64 = Annotated[int, "i64"]

# An error is the complement of a check's number and a row, so that the highest is the earliest.
ROW_BITS = 40
UNTIDY = 2**64 - 1  # an error that no check gives, because their numbers start at 1


class Status(NamedTuple):
    """What a launch reports. It is all zero beforehand."""

    error: U64 = 0
    scratch_used: U64 = 0  # the bytes that tables asked for
    long_rows: U64 = 0  # how many rows were deferred to a team of threads,
    giant_rows: U64 = 0  # and how many to all threads
    explained: U64 = 0  # whether the details have been written
    first_detail: I64 = 0
    second_detail: I64 = 0
    barrier: U64 = 0


class Context(NamedTuple):
    """The start of every kernel's state. A device leaves at zero what it has no use for."""

    status: Annotated[int, "Status*"]
    explain: U64  # the error whose details are wanted
    begin: I64
    end: I64
    scratch: Annotated[int, "char*"] = 0  # for tables that are too long for a thread's own memory
    scratch_size: U64 = 0
    deferred: Annotated[int, "i64*"] = 0  # room for `deferred_size` long rows, and then for as many giant ones
    deferred_size: U64 = 0
    long_list: I64 = 0  # a row with a longer list is deferred,
    giant_list: I64 = 0  # and with a list longer than this it is giant
    stretch: I64 = 0  # the rows for each warp
    shared_items: I32 = 0  # the longest table that is kept in shared memory,
    shared_tables: U32 = 0  # and the byte at which the tables start there


class Cells(NamedTuple):
    """An output of items of the type `T`.

    So that threads do not wait for each other, they may add into different copies: 2^`lanes` at `place` in shared
    memory, or where that is negative, `copy_mask + 1` in global memory that are `stride` items apart.
    """

    data: Annotated[int, "T*"]
    size: U64
    stride: U32 = 0
    copy_mask: U32 = 0
    place: I32 = -1
    lanes: U32 = 0


def _ctypes(structure: type) -> dict[str, str]:
    return {name: hint.__metadata__[0] for name, hint in get_type_hints(structure, include_extras=True).items()}


def _packer(structure: type) -> struct.Struct:
    codes = {"u32": "I", "i32": "i", "u64": "Q", "i64": "q"}
    return struct.Struct("".join("P" if ctype.endswith("*") else codes[ctype] for ctype in _ctypes(structure).values()))


STATUS, CONTEXT, CELLS = _packer(Status), _packer(Context), _packer(Cells)
# How the state holds each kind of argument: its C++ type, given that of an item, and its size.
ARGUMENT_CTYPES = {"number": "alignas(8) {}", "array": "const {}*", "cells": "Cells<{}>"}
ARGUMENT_BYTES = {"number": 8, "array": 8, "cells": CELLS.size}


def _declaration(structure: type) -> str:
    members = " ".join(f"{ctype} {name};" for name, ctype in _ctypes(structure).items())
    return f"struct {structure.__name__} {{ {members} }};"


def declarations() -> str:
    """The same structures and constants in C++."""
    lines = [
        f"constexpr int ROW_BITS = {ROW_BITS};",
        f"constexpr u64 UNTIDY = {UNTIDY:#x}ull;",
        _declaration(Status),
        _declaration(Context),
        f"template <class T> {_declaration(Cells)}",
    ]
    return "\n".join(lines) + "\n"


def check_and_row(error: int) -> tuple[int, int]:
    """The number of the check that failed, and the row where it did."""
    return divmod(2**64 - 1 - error, 1 << ROW_BITS)
