"""The C++ headers that kernels are compiled with."""

from functools import cache
from importlib.resources import files

from distrag.compiler import abi


@cache
def header(name: str, package: str = "distrag.compiler.emit") -> str:
    return files(package).joinpath(name).read_text()


def prelude() -> str:
    """What precedes a kernel's source, and the device's own headers."""
    return header("operations.h") + abi.declarations() + header("prelude.h")


def gather_source() -> str:
    return header("operations.h") + header("gather.h")
