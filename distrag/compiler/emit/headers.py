"""The C++ headers that kernels are compiled with."""

from functools import cache
from importlib.resources import files


@cache
def header(name: str) -> str:
    return files("distrag.compiler.emit").joinpath(name).read_text()


def prelude() -> str:
    """What precedes a kernel's source on either device."""
    return header("operations.h") + header("host_math.h") + header("prelude.h")
