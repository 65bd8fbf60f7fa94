"""What all launches of one kernel on one GPU have in common."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, lru_cache, partial

import cupy as cp

from distrag.compiler.kernel import Kernel
from distrag.gpu.codegen import drivers
from distrag.gpu.codegen.kernel import GpuKernel
from distrag.gpu.runtime import kernels, shapes
from distrag.gpu.runtime.appetite import Appetite


class LoadedKernel:
    """A kernel's driver, its recent shapes and its appetite. It is the `Occupancy` of its own `function`."""

    def __init__(self, kernel: GpuKernel) -> None:
        self.kernel, self.appetite = kernel, Appetite(kernel)
        self.is_operator, self.is_state_in_memory = drivers.is_operator(kernel), drivers.is_state_in_memory(kernel)
        self.team_for = lru_cache(partial(shapes.team_for, kernel))
        self.grid_for = lru_cache(partial(shapes.grid_for, kernel, self))
        self._built: set[int] = set()  # by the threads for each row

    def loader(self, rows: int, items: int) -> Callable[[], None] | None:
        """See `Device.loader`."""
        threads, device = self.team_for(rows, items).threads, cp.cuda.runtime.getDevice()

        def build() -> None:
            cp.cuda.runtime.setDevice(device)
            if threads > 1:
                kernels.team_function(self.kernel, threads)
            elif self.is_operator:
                kernels.on_demand("runtime.algorithms").operator_of(self.kernel)
            else:
                kernels.rows_function(self.kernel)
            self._built.add(threads)

        # Numba is imported and run by the launch's own thread.
        return None if threads in self._built or self.kernel.externs else build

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
