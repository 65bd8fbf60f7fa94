"""What a device is given to run one stage, and the byte layouts that `prelude.h` declares."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from distrag.compiler.program import Kernel

CONTEXT = struct.Struct("<QQqqQQQQqq")
STATUS_WORDS = 8
ERROR, SCRATCH_USED, DEFERRED, DETAILS = 0, 1, 2, 5
ROW_BITS = 40


class Cells(NamedTuple):
    address: int
    size: int
    stride: int = 0
    copy_mask: int = 0


class Output(NamedTuple):
    dtype: str
    kind: str
    length: int


class Work(NamedTuple):
    """A kernel over a range of rows. `arguments` gives its state, once the device has placed the outputs."""

    kernel: Kernel
    begin: int
    end: int
    arguments: Callable[[Sequence[Cells]], bytes]


class Outcome(NamedTuple):
    """`statuses` has a row for each kernel. `on_host` holds those outputs that are already copied back."""

    arrays: list[Any]
    on_host: list[np.ndarray | None]
    statuses: np.ndarray


class Device(Protocol):
    backend: str

    def upload(self, buffer: Any) -> Any: ...

    def download(self, array: Any) -> np.ndarray: ...

    def address(self, array: Any) -> int: ...

    def primitive(self, op: str, array: Any) -> Any: ...

    def execute(self, outputs: Sequence[Output], work: Sequence[Work], explain: int = 0) -> Outcome:
        """Make the outputs and run the kernels. `explain` asks for the details of one error."""
