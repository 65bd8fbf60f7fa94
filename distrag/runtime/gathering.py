"""Gathers any number of columns with the kernels of `gather.h`, on either device."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any

import numpy as np

from distrag.compiler.device import Device, DeviceArray
from distrag.compiler.ir.evaluate import Memory
from distrag.compiler.ir.scalar import INDEX
from distrag.trace.sinks.gathers import Hop, Need, Reading

# The numbers that `gather.h` knows them by.
_READINGS = {Reading.FLAG: 0, Reading.LOW_BIT_FIRST: -1, Reading.HIGH_BIT_FIRST: -2}
_INDEX_READINGS = {"int32": -3, "uint32": -4, "int64": 8}
_ALIGNMENT = 64


class Gathered(dict[int, Any]):
    """The buffers and lengths that meet some needs, by their numbers."""

    def number(self, output: int) -> Any:
        return self[output]

    array = own_array = number


class Gatherer:
    """Adds to what it has `found`. `deliver` puts a buffer where results go."""

    def __init__(self, inputs: Memory, device: Device, deliver: Callable[[DeviceArray], Any]) -> None:
        self._inputs, self._device, self._deliver = inputs, device, deliver
        self.found = Gathered()

    def gather(self, needs: Mapping[int, Need], positions: DeviceArray, depth: int = 0) -> None:
        """`positions` are those that the first `depth` hops of all the needs lead to."""
        deeper: dict[Hop, dict[int, Need]] = {}
        columns = {}
        for k, need in needs.items():
            if len(need.hops) > depth:
                deeper.setdefault(need.hops[depth], {})[k] = need
            elif need.reading is Reading.LENGTH:
                self.found[k] = len(positions)
            elif need.reading is not Reading.OFFSETS:
                columns[k] = need
        self._take(columns, positions)
        for hop, inner in self._alike(deeper).items():
            offsets, items = self._enter(hop, positions)
            own = [k for k, need in inner.items() if need.reading is Reading.OFFSETS and len(need.hops) == depth + 1]
            self.found.update(dict.fromkeys(own, self._deliver(offsets)))
            self.gather(inner, items, depth + 1)

    def _alike(self, deeper: Mapping[Hop, dict[int, Need]]) -> dict[Hop, dict[int, Need]]:
        """Joins the needs behind equal offsets. In Parquet, each column of a collection has its own copy of them."""
        joined: dict[Hop, dict[int, Need]] = {}
        latest: dict[int, Hop] = {}
        for hop, needs in deeper.items():
            offsets, limit = self._inputs.array(hop.starts), self._inputs.extent(hop.limit)
            if hop.stops is hop.starts and isinstance(offsets, np.ndarray):
                if limit in latest and np.array_equal(self._inputs.array(latest[limit].starts), offsets):
                    joined[latest[limit]].update(needs)
                    continue
                latest[limit] = hop
            joined[hop] = needs
        return joined

    def _take(self, needs: Mapping[int, Need], positions: DeviceArray) -> None:
        """The columns share one allocation: many small ones would cost more in page faults than the copying."""
        if not needs:
            return
        device = self._device
        sizes = [len(positions) * np.dtype(need.dtype).itemsize for need in needs.values()]
        *places, total = accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
        targets, sources, words = device.empty(total, "uint8"), [], list[int]()
        for need, place in zip(needs.values(), places, strict=True):
            assert need.column is not None
            sources.append(source := device.upload(self._inputs.array(need.column)))
            reading = _READINGS.get(need.reading, source.dtype.itemsize)
            length = len(source) * (8 if reading < 0 else 1)
            words += device.address(source), length, reading, device.address(targets) + place
        columns = device.upload(np.array(words, np.int64))
        device.gather("take", len(positions), len(needs), *map(device.address, (positions, columns)), len(needs))
        delivered = self._deliver(targets)
        for (k, need), place, size in zip(needs.items(), places, sizes, strict=True):
            self.found[k] = delivered[place : place + size].view(need.dtype)

    def _enter(self, hop: Hop, positions: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
        """The offsets of the lists at the positions, laid end to end, and the positions of their items."""
        device, address = self._device, self._device.address
        starts = device.upload(self._inputs.array(hop.starts))
        stops = starts[1:] if hop.stops is hop.starts else device.upload(self._inputs.array(hop.stops))
        reading, limit = _INDEX_READINGS[hop.starts.dtype], self._inputs.extent(hop.limit)
        counts, broken = device.empty(len(positions), INDEX), device.upload(np.zeros(1, np.int64))
        lists = *map(address, (positions, starts, stops)), min(len(starts), len(stops)), reading, limit
        device.gather("measure", len(positions), 1, *lists, address(counts), address(broken))
        offsets = device.primitive("scan", counts)
        if after := int(device.download(broken)[0]):
            ends = [device.download(x[after - 1 : after])[0] for x in (starts, stops)]
            raise hop.failure.error(hop.failure.message.format(*ends))
        items = device.empty(int(device.download(offsets[-1:])[0]), INDEX)
        places = address(positions), address(starts), reading, address(offsets), len(positions), address(items)
        device.gather("spread", len(items), 1, *places)
        return offsets, items
