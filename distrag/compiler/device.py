"""What a device must do to run a program's stages."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from distrag.compiler.abi import Cells, Status
from distrag.compiler.kernel import Kernel
from distrag.compiler.launch import Launch

# NumPy's or CuPy's flat array. CuPy's type cannot be named where it is not installed.
DeviceArray: TypeAlias = Any


class Output(NamedTuple):
    """An array that a stage writes; see `Allocation`."""

    dtype: str
    kind: str
    length: int


class SizedKernel(NamedTuple):
    """A kernel for so many rows, whose lists hold about so many items. Their `offsets` may be on any device."""

    kernel: Kernel
    rows: int
    items: int
    offsets: Sequence[DeviceArray]


# Builds a kernel and loads it, in any thread.
Loader = Callable[[], object]


class KernelCall(NamedTuple):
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

    def array(self, output: int, /) -> DeviceArray:
        """Later work on the same device may use it at once."""

    def wait(self) -> list[Status]:
        """Finish the stage, and give each kernel's status."""

    def on_host(self, output: int, /) -> np.ndarray | None:
        """After `wait`, the output if it is already on the host."""


class Device(Protocol):
    """Where kernels run. `backend` is Awkward's name for its memory."""

    backend: str

    def identity(self) -> object:
        """Tells apart the GPUs that one process may switch between."""

    def kernel(self, launch: Launch, rows: int, items: int, assumes_tidy: bool) -> Kernel:
        """This device's kernel for a launch over so many rows, whose lists hold about so many items."""

    def loaders(self, wanted: Sequence[SizedKernel], primitives: Collection[str]) -> list[Loader]:
        """For what these launches and primitives will need. There are none once all is loaded for good."""

    def upload(self, buffer: DeviceArray) -> DeviceArray: ...

    def table(self, content: bytes, dtype: str) -> DeviceArray:
        """One of the program's constant tables."""

    def download(self, array: DeviceArray) -> np.ndarray: ...

    def address(self, array: DeviceArray) -> int: ...

    def primitive(self, op: str, array: DeviceArray) -> DeviceArray: ...

    def empty(self, length: int, dtype: str) -> DeviceArray: ...

    def gather(self, kernel: str, items: int, columns: int, *words: int) -> None:
        """Start a kernel of `gather.h`, for so many items of so many columns."""

    def execute(self, outputs: Sequence[Output], calls: Sequence[KernelCall], explain: int = 0) -> Outcome:
        """Make the outputs and start the kernels. `explain` asks for the details of one error."""
