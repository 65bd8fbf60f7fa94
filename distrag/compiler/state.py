"""What a device is given to run one stage, and the byte layouts that `prelude.h` declares."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from distrag.compiler.program import Kernel

CONTEXT = struct.Struct("<QQqqQQQQqqqiI")
CELLS = struct.Struct("<QQIIiI")
STATUS_WORDS = 8
ERROR, SCRATCH_USED, DEFERRED, DETAILS = 0, 1, 2, 5
ROW_BITS = 40
UNTIDY = 2**64 - 1  # an error that no check gives, because their numbers start at 1


class Cells(NamedTuple):
    address: int
    size: int
    stride: int = 0
    copy_mask: int = 0
    place: int = -1
    lanes: int = 0


class Output(NamedTuple):
    dtype: str
    kind: str
    length: int


class Work(NamedTuple):
    """A kernel over a range of rows. `arguments` gives its state, once the device has placed the outputs.

    `items` is about how many list items the rows hold in all.
    """

    kernel: Kernel
    begin: int
    end: int
    arguments: Callable[[Sequence[Cells]], bytes]
    items: int


class Outcome(Protocol):
    """A stage that has been started."""

    def array(self, output: int, /) -> Any:
        """Later work on the same device may use it at once."""

    def wait(self) -> list[list[int]]:
        """Finish the stage, and give each kernel's status."""

    def on_host(self, output: int, /) -> np.ndarray | None:
        """After `wait`, the output if it is already on the host."""


class Device(Protocol):
    backend: str

    def identity(self) -> object:
        """Tells apart the GPUs that one process may switch between."""

    def upload(self, buffer: Any) -> Any: ...

    def table(self, content: bytes, dtype: str) -> Any:
        """One of the program's constant tables."""

    def download(self, array: Any) -> np.ndarray: ...

    def address(self, array: Any) -> int: ...

    def primitive(self, op: str, array: Any) -> Any: ...

    def execute(self, outputs: Sequence[Output], work: Sequence[Work], explain: int = 0) -> Outcome:
        """Make the outputs and start the kernels. `explain` asks for the details of one error."""
