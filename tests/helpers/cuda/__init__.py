"""A stand-in for CuPy, cuda.compute and a GPU, on which distrag's launch logic and drivers run with no GPU.

It shows wrong arithmetic, overruns, deadlocks and results that are read before they are due. It tells nothing of
speed, and little of races. It cannot link a udf, or decode files.
"""

import sys
from contextlib import contextmanager, nullcontext
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest

import distrag.gpu
from distrag.gpu.runtime import shapes
from distrag.runtime import devices
from tests.helpers.cuda import memory, modules
from tests.helpers.cuda.compute import compute

TOTAL_BYTES = 80 << 30
_RUNTIME = "distrag.gpu.runtime"


class Hopper:
    """About what an H100 would tell of any kernel."""

    def shared_rooms(self):
        return shapes.shared_rooms(233_472, 231_424)

    def resident_blocks(self, shared_bytes):
        return 132 * min(8, 233_472 // (shared_bytes + 2048))


class MemoryPool:
    malloc = staticmethod(memory.alloc)

    def __init__(self):
        self.limit = self.emptied = 0

    def get_limit(self):
        return self.limit

    def set_limit(self, size):
        self.limit = size

    def free_all_blocks(self):
        self.emptied += 1


def _cupy(stream):
    runtime = SimpleNamespace(
        getDevice=lambda: 0,
        setDevice=lambda device: None,
        memGetInfo=lambda: (TOTAL_BYTES // 2, TOTAL_BYTES),
        memoryTypeHost=1,
        pointerGetAttributes=lambda address: SimpleNamespace(type=int(memory.is_pinned(address))),
    )
    cuda = SimpleNamespace(
        runtime=runtime,
        driver=SimpleNamespace(
            launchKernel=modules.launch_kernel, occupancyMaxActiveBlocksPerMultiprocessor=lambda *_: 1
        ),
        nvrtc=SimpleNamespace(getVersion=lambda: "of a stand-in"),
        Device=lambda *_: SimpleNamespace(compute_capability="host", attributes=modules.ATTRIBUTES),
        get_current_stream=lambda: stream,
        Memory=memory.Memory,
        MemoryPointer=memory.MemoryPointer,
        MemoryPool=MemoryPool,
        using_allocator=lambda allocator: nullcontext(),
        alloc=memory.alloc,
        alloc_pinned_memory=memory.Pinned,
    )
    return SimpleNamespace(
        cuda=cuda,
        ndarray=memory.Array,
        empty=memory.Array,
        asarray=memory.asarray,
        arange=lambda length, dtype: memory.asarray(np.arange(length, dtype=dtype)),
        RawModule=modules.RawModule,
    )


def _runtime_modules():
    return [name for name in sys.modules if name.startswith(_RUNTIME)]


@contextmanager
def stand_in():
    """Inside, all kernels run on the stand-in, through a new copy of `distrag.gpu.runtime`."""
    stream = memory.Stream()
    libraries = {
        "cupy": _cupy(stream),
        "cuda": SimpleNamespace(compute=compute),
        "cuda.compute": compute,
        "cuda.compute.op": SimpleNamespace(RawOp=SimpleNamespace),
    }
    nvrtc = SimpleNamespace(compile_source=modules.compile_source, compile_module=modules.compile_source)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(distrag.gpu, "runtime", None, raising=False)
        for name in _runtime_modules():
            patch.delitem(sys.modules, name)
        patch.setitem(sys.modules, "distrag.gpu.codegen.nvrtc", nvrtc)
        # Other libraries must not find these.
        with pytest.MonkeyPatch.context() as importing:
            for name, library in libraries.items():
                importing.setitem(sys.modules, name, library)
            own = {
                x: import_module(f"{_RUNTIME}.{x}") for x in ("algorithms", "device", "kernels", "memory", "transfer")
            }
        own["kernels"].version = lambda package: "a stand-in"
        device = own["device"].Gpu()
        patch.setattr(devices, "choose", lambda *_, **__: device)
        modules.launched.clear()
        try:
            yield SimpleNamespace(launched=modules.launched, stream=stream, **own)
            assert not memory.overruns()
        finally:
            memory.blocks.clear()
            for name in _runtime_modules():
                del sys.modules[name]
