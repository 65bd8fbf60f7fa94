"""Builds a kernel into a shared library, and loads it."""

from __future__ import annotations

import ctypes
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

from distrag import cache as kernel_cache
from distrag import metering
from distrag.compiler.emit.headers import header, prelude
from distrag.compiler.kernel import Kernel

# Without contraction, `a * b + c` rounds as it does in NumPy.
FLAGS = """-std=c++17 -O2 -ftree-vectorize -ffp-contract=off -fno-math-errno -fno-trapping-math -fno-exceptions
-w -shared -fPIC""".split()
_NATIVE = "-march=native" if platform.machine() in ("x86_64", "AMD64") else "-mcpu=native"
_NO_SECOND_VECTOR_LOOP = "--param=vect-epilogues-nomask=0"  # it takes a fifth of the time to compile
NO_COMPILER = "no C++ compiler was found; install g++ or clang++, or name one in the variable CXX"
_loaded: dict[str, Callable[[bytes], None]] = {}
# A draft is built without optimisation, in a fifth of the time, and gives the same bits. After so many rows and items
# its slowness has cost about as much as optimising does.
DRAFTS_FROM_LINES, WORK_OF_A_DRAFT = 4000, 100_000
_drafts: dict[str, Callable[[bytes], None]] = {}
_drafted_work: Counter[str] = Counter()


def compiler() -> tuple[str, ...] | None:
    """The command that compiles C++, if there is one."""
    return _find_compiler(os.environ.get("CXX"), os.environ.get("PATH"))


@cache
def _find_compiler(named: str | None, path: str | None) -> tuple[str, ...] | None:
    for program, *options in [shlex.split(named)] if named and named.strip() else [["c++"], ["g++"], ["clang++"]]:
        if found := shutil.which(program, path=path):
            return found, *options
    return None


@cache
def _processor() -> str:
    """A library is built for this processor's instructions, and must not be loaded on another."""
    described = Path("/proc/cpuinfo")
    if not described.exists():
        return f"{platform.machine()} {platform.node()}"
    wanted = ("vendor_id", "model", "flags", "Features", "CPU implementer", "CPU part", "cpu\t")
    return "\n".join(line for line in described.read_text().split("\n\n")[0].splitlines() if line.startswith(wanted))


def source_of(kernel: Kernel) -> str:
    own = [header(name, "distrag.cpu") for name in ("prelude.h", "host_math.h", "blocks.h")]
    return "".join([prelude(), *own, kernel.source])


def _build(command: tuple[str, ...], source: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="distrag-") as folder:
        library = Path(folder, "kernel.so")
        done = subprocess.run(
            [*command, "-xc++", "-", "-o", library], input=source, text=True, capture_output=True, check=False
        )
        if done.returncode:
            raise RuntimeError(f"{command[0]} could not build a kernel (it must support C++17):\n{done.stderr[-4000:]}")
        return library.read_bytes()


def _recipe(source: str, flags: Sequence[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The command that builds a library, and all that the library depends on."""
    found = compiler()
    if found is None:
        raise RuntimeError(NO_COMPILER)
    command, program = (*found, *FLAGS, _NATIVE, *flags), Path(found[0]).stat()
    return command, (source, f"{command} {program.st_size} {program.st_mtime_ns} {platform.libc_ver()}", _processor())


def library(source: str, *flags: str) -> ctypes.CDLL:
    command, parts = _recipe(source, flags)
    with metering.stage("compile", len(source)):
        path, _ = kernel_cache.fetch(parts, ".so", lambda: _build(command, source))
        return ctypes.CDLL(str(path))


def _function(kernel: Kernel, flag: str) -> Callable[[bytes], None]:
    built = library(source_of(kernel), flag)
    for extern in kernel.externs:
        ctypes.c_void_p.in_dll(built, extern.symbol).value = extern.for_cpu()
    run = built.run
    run.argtypes, run.restype = [ctypes.c_char_p], None
    return run


def _optimise(kernel: Kernel) -> Callable[[bytes], None]:
    return _loaded.setdefault(kernel.digest, _function(kernel, _NO_SECOND_VECTOR_LOOP))


def _draft(kernel: Kernel) -> None:
    if kernel.digest in _drafts:
        return
    if kernel_cache.holds(_recipe(source_of(kernel), [_NO_SECOND_VECTOR_LOOP])[1], ".so"):
        _optimise(kernel)
    else:
        _drafts[kernel.digest] = _function(kernel, "-O0")


def loader(kernel: Kernel, work: int, lines: int) -> Callable[[], object] | None:
    """What builds the kernel, as a draft or optimised. None once it is optimised.

    `work` is the launch's rows and items, and `lines` are those of all the kernels that are to be built with it.
    """
    if kernel.digest in _loaded:
        return None
    _drafted_work[kernel.digest] += work
    is_draft = lines >= DRAFTS_FROM_LINES and _drafted_work[kernel.digest] <= WORK_OF_A_DRAFT
    return partial(_draft if is_draft else _optimise, kernel)


def load(kernel: Kernel) -> Callable[[bytes], None]:
    """The kernel as a function of its state. ctypes releases the GIL while it runs."""
    return _loaded.get(kernel.digest) or _drafts.get(kernel.digest) or _optimise(kernel)
