"""The stand-in's memory. It is the host's, but starts as garbage, is fenced, and reaches the host only when due."""

import ctypes
import weakref
from types import SimpleNamespace

import numpy as np

GARBAGE, FENCE = 0xA5, 256
blocks = []
in_use = weakref.WeakSet()
_pinned = weakref.WeakValueDictionary()


class Memory:
    """The bytes outlive this object, so that `overruns` can still look at their fences."""

    def __init__(self, size):
        self.size, whole = size, np.full(size + 2 * FENCE, GARBAGE, np.uint8)
        self.bytes, self.ptr = whole[FENCE : FENCE + size], whole.ctypes.data + FENCE
        blocks.append(whole)
        in_use.add(self)


def overruns():
    """How many allocations were written beyond their ends."""
    return sum(bool((block[:FENCE] != GARBAGE).any() or (block[-FENCE:] != GARBAGE).any()) for block in blocks)


class Stream:
    ptr = 7

    def __init__(self):
        self.arrivals, self.waits = [], 0

    def synchronize(self):
        self.waits += 1
        while self.arrivals:
            address, content = self.arrivals.pop(0)
            ctypes.memmove(address, content, len(content))

    def record(self):
        return self


class MemoryPointer:
    def __init__(self, memory, offset):
        self.memory, self.offset, self.ptr = memory, offset, memory.ptr + offset

    def __add__(self, offset):
        return MemoryPointer(self.memory, self.offset + offset)

    def bytes(self, size):
        assert self.offset + size <= self.memory.size, "beyond the allocation"
        return self.memory.bytes[self.offset : self.offset + size]

    def memset_async(self, value, size, stream):
        self.bytes(size)[:] = value

    def copy_to_host_async(self, address, size, stream):
        stream.arrivals.append((address, self.bytes(size).tobytes()))

    def copy_from_host_async(self, address, size, stream):
        ctypes.memmove(self.bytes(size).ctypes.data, address, size)


def alloc(size):
    return MemoryPointer(Memory(size), 0)


class Pinned(bytearray):
    def __init__(self, size):
        super().__init__(size)
        self.ptr = np.frombuffer(self, np.uint8).ctypes.data
        _pinned[self.ptr] = self


def is_pinned(address):
    return any(start <= address < start + len(block) for start, block in list(_pinned.items()))


class Array:
    """CuPy's `ndarray`, flat. Like it, this is no NumPy array, and does not turn into one unasked."""

    device = SimpleNamespace(id=0)

    def __init__(self, shape, dtype, memptr=None):
        (length,) = np.atleast_1d(shape).tolist()
        self.shape, self.dtype = (length,), np.dtype(dtype)
        self.nbytes = length * self.dtype.itemsize
        self.data = memptr or alloc(self.nbytes)
        self._values = self.data.bytes(self.nbytes).view(dtype)

    def __len__(self):
        return self.shape[0]

    def __getitem__(self, part):
        start, stop, _ = part.indices(len(self))
        return Array(stop - start, self.dtype, self.data + start * self.dtype.itemsize)

    def view(self, dtype):
        return Array(self.nbytes // np.dtype(dtype).itemsize, dtype, self.data)

    def __array__(self, *_, **__):
        raise TypeError("implicit conversion to a NumPy array is not allowed")

    def get(self):
        return self._values.copy()

    def set(self, values):
        self._values[:] = values


def asarray(values):
    array = Array(len(values), values.dtype)
    array.set(values)
    return array
