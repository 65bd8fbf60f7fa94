"""What all launches of one kernel on one GPU have in common."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache, partial

import cupy as cp
import numpy as np

from distrag import metering
from distrag.compiler.device import Loader, SizedKernel
from distrag.compiler.kernel import Kernel
from distrag.gpu.codegen import drivers
from distrag.gpu.codegen.kernel import GpuKernel
from distrag.gpu.runtime import kernels, shapes
from distrag.gpu.runtime.appetite import Appetite
from distrag.gpu.runtime.scans import scan_functions

# So many rows tell whether a launch will defer any.
_SAMPLE = 1 << 20


class LoadedKernel:
    """A kernel's driver, its recent shapes and its appetite. It is the `Occupancy` of its own `function`."""

    def __init__(self, kernel: GpuKernel) -> None:
        self.kernel, self.appetite = kernel, Appetite(kernel)
        self.is_state_in_memory = drivers.is_state_in_memory(kernel)
        self.team_for = lru_cache(partial(shapes.team_for, kernel))
        self.grid_for = lru_cache(partial(shapes.grid_for, kernel, self))
        self.built: set[int] = set()  # by the threads for each row

    def build(self, threads: int) -> None:
        """The function that gives so many threads to each row."""
        if threads > 1:
            kernels.team_function(self.kernel, threads)
        else:
            kernels.rows_function(self.kernel)
        self.built.add(threads)

    @cached_property
    def function(self) -> cp.cuda.Function:
        """The function that gives a thread to each row."""
        return kernels.rows_function(self.kernel).kernel

    @cached_property
    def _shared_rooms(self) -> list[int]:
        function, device = kernels.rows_function(self.kernel), cp.cuda.Device().attributes
        most = device["MaxSharedMemoryPerBlockOptin"] - function.shared_size_bytes
        function.max_dynamic_shared_size_bytes = most  # without this, a launch may ask for only 48 kB
        return shapes.shared_rooms(device["MaxSharedMemoryPerMultiprocessor"], most)

    def shared_rooms(self) -> list[int]:
        return self._shared_rooms

    def resident_blocks(self, shared_bytes: int) -> int:
        return kernels.resident_blocks(self.function, shared_bytes)


_loaded: dict[tuple[str, int], LoadedKernel] = {}


def load(kernel: Kernel) -> LoadedKernel:
    assert isinstance(kernel, GpuKernel)
    key = kernel.digest, cp.cuda.runtime.getDevice()
    return _loaded.get(key) or _loaded.setdefault(key, LoadedKernel(kernel))


def loaders_for(wanted: Sequence[SizedKernel], primitives: Collection[str]) -> list[Loader]:
    """See `Device.loaders`. Numba, which builds a kernel's outside functions, is left to the launch's own thread."""
    teams = [(load(each.kernel), threads) for each in wanted if not each.kernel.externs for threads in _teams(each)]
    builds: list[Loader] = [partial(loaded.build, threads) for loaded, threads in dict.fromkeys(teams)]
    if builds and "scan" in primitives:
        builds.append(scan_functions)
    if any(loaded.kernel.accumulates for loaded, _ in teams):
        builds.append(partial(kernels.cells_function, "fill_cells"))
    return _on_this_gpu(builds)


def build_teams(wanted: Iterable[tuple[LoadedKernel, int]]) -> None:
    """Side by side, for deferred rows that the sample of the offsets did not foretell."""
    missing = [partial(loaded.build, threads) for loaded, threads in set(wanted) if threads not in loaded.built]
    if len(missing) > 1:
        with metering.stage("compile"), ThreadPoolExecutor(thread_name_prefix="distrag-compiler") as pool:
            list(pool.map(operator.call, _on_this_gpu(missing)))


def _on_this_gpu(builds: Sequence[Loader]) -> list[Loader]:
    """For other threads, whose current GPU may be another."""
    device = cp.cuda.runtime.getDevice()

    def run(build: Loader) -> None:
        cp.cuda.runtime.setDevice(device)
        build()

    return [partial(run, build) for build in builds]


def _teams(sized: SizedKernel) -> Iterator[int]:
    """If the launch's function is still to be built: its threads for each row, and those for the rows it defers."""
    loaded = load(sized.kernel)
    team = loaded.team_for(sized.rows, sized.items)
    if team.threads in loaded.built:
        return
    yield team.threads
    if loaded.kernel.team_source and loaded.kernel.loop_depth > 1:
        long_rows = max(
            [_longer_than(team.long_list, offsets[: sized.rows + 1]) for offsets in sized.offsets], default=0
        )
        if long_rows:
            yield shapes.for_deferred(team, long_rows)[0]


def _longer_than(length: int, offsets: np.ndarray | cp.ndarray) -> int:
    """About how many lists are. It takes no kernel, which CuPy would have to compile."""
    sample = offsets[: _SAMPLE + 1]
    lengths = np.diff(sample if isinstance(sample, np.ndarray) else sample.get())
    return int(np.count_nonzero(lengths > length)) * (len(offsets) - 1) // max(len(lengths), 1)
