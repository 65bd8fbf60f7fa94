"""The stand-in's kernels: the GPU's own source, built for the host with `threads.h`."""

import ctypes
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from distrag.cpu import toolchain

ATTRIBUTES = {
    "MultiProcessorCount": 2,
    "MaxSharedMemoryPerMultiprocessor": 233_472,
    "MaxSharedMemoryPerBlockOptin": 232_448,
}
RESIDENT_BLOCKS = ATTRIBUTES["MultiProcessorCount"]  # one on each
_STATIC_SHARED, _DEFAULT_SHARED = 17_408, 48 * 1024
_THREADS = Path(__file__).with_name("threads.h").read_text()
_PROBLEMS = {1: "threads wait for each other for ever", 2: "a block wrote beyond its shared memory"}


class Launched(NamedTuple):
    """`macros` are the numbers that the function's source starts by defining."""

    name: str
    macros: dict[str, int]
    blocks: int = 0
    shared_bytes: int = 0


launched = []


def compile_source(source, architecture, *_):
    """In place of NVRTC. The text is built when it is loaded; its end is marked because the cache adds to it."""
    return source.encode() + b"\0"


def built(source, more):
    return toolchain.library(_THREADS + source + more, "-O0")


def macros_of(source):
    return {name: int(value) for name, value in re.findall(r"(\w+) (\d+)\n", re.match(r"(#define .*\n)*", source)[0])}


class RawModule:
    def __init__(self, path, enable_cooperative_groups):
        self.source, self.is_cooperative = Path(path).read_bytes().split(b"\0")[0].decode(), enable_cooperative_groups

    def get_function(self, name):
        return RawKernel(self, name)


class RawKernel:
    shared_size_bytes = _STATIC_SHARED

    def __init__(self, module, name):
        self.module, self.name, self.max_dynamic_shared_size_bytes = module, name, _DEFAULT_SHARED - _STATIC_SHARED
        self.kernel = self.ptr = self
        self._launch = built(module.source, f"\nLAUNCHER({name})\n")[f"launch_{name}"]

    def __call__(self, grid, block, arguments):
        values = [np.asarray(argument).tobytes() for argument in arguments]
        pointers = (ctypes.c_char_p * len(values))(*values)
        self.launch(*(*grid, 1)[:2], *block, 0, ctypes.addressof(pointers), self.module.is_cooperative)

    def launch(self, columns, rows, threads, shared_bytes, parameters, together=False):
        assert 0 < columns < 2**31 and 0 < rows < 2**16 and threads == 256
        assert shared_bytes <= self.max_dynamic_shared_size_bytes
        assert self.max_dynamic_shared_size_bytes + _STATIC_SHARED <= ATTRIBUTES["MaxSharedMemoryPerBlockOptin"]
        launched.append(Launched(self.name, macros_of(self.module.source), columns * rows, shared_bytes))

        def run(first, count):
            return self._launch(ctypes.c_void_p(parameters), columns, rows, threads, shared_bytes, first, count)

        if together:
            assert columns <= RESIDENT_BLOCKS
            with ThreadPoolExecutor(columns) as pool:
                problem = max(pool.map(run, range(columns), [1] * columns))
        else:
            assert launched[-1].macros.get("TEAM") != 0, "blocks that wait for each other need a cooperative launch"
            problem = run(0, columns * rows)
        assert not problem, _PROBLEMS[problem]


def launch_kernel(function, x, y, z, threads, threads_y, threads_z, shared_bytes, stream, parameters, extra):
    assert (z, threads_y, threads_z, extra) == (1, 1, 1, 0)
    function.launch(x, y, threads, shared_bytes, parameters)
