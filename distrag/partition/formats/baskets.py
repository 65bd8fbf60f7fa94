"""Loads the baskets of a TTree's branches, and cuts the columns from them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from distrag.columns.buffers import Column
from distrag.columns.schema import narrowed
from distrag.partition.decoding.batch import Batch
from distrag.partition.decoding.blocks import BASKET, BLOCK, starts_of
from distrag.partition.decoding.targets import Target
from distrag.partition.storage import ReadError, UnreadableFileError
from distrag.partition.table import Request

if TYPE_CHECKING:
    from distrag.partition.formats.ttree import TreeTable


class _BasketRun(NamedTuple):
    """Consecutive baskets of one branch, in the file of one of a load's parts. `branch` comes from its table."""

    name: str
    part: int
    branch: Any
    baskets: np.ndarray

    @property
    def rows(self) -> tuple[int, int]:
        return int(self.baskets[2, 0]), int(self.baskets[3, -1])


class _DamagedCounter(Exception):
    """A counter that nobody asked for cannot be read. The lists have tables of their own."""


class BasketLoad:
    """The baskets of some branches over consecutive rows. Whole baskets are decoded, and the rows cut from those.

    LZMA spends a quarter of its time on the tables that end baskets of lists. So it is given those lists' counters.
    """

    def __init__(
        self, parts: Sequence[tuple[TreeTable, int, int]], encodings: dict[str, Any], request: Request
    ) -> None:
        self.tables, self.encodings, self.request = [table for table, _, _ in parts], encodings, request
        lengths = np.array([stop - start for _, start, stop in parts])
        self.rows, self.shifts = int(lengths.sum()), np.cumsum(lengths) - lengths - [start for _, start, _ in parts]
        self.runs = [
            _BasketRun(name, part, table.branch(name), table.baskets(name, start, stop))
            for name in encodings
            for part, (table, start, stop) in enumerate(parts)
        ]
        self.requested = len(self.runs)
        # For runs of lists, the run that has their lengths.
        self.counters: dict[int, int] = {}

    def _add_counters(self) -> None:
        numbers = {(run.name, run.part): k for k, run in enumerate(self.runs)}
        counted: dict[tuple[str, int], list[int]] = {}
        for k, (name, part, branch, _) in enumerate(self.runs):
            if (counter := self.encodings[name].counter) and branch.is_lzma:
                counted.setdefault((counter, part), []).append(k)
        for (counter, part), lists in counted.items():
            starts, stops = zip(*(self.runs[k].rows for k in lists), strict=True)
            if run := self._counter_run(counter, part, min(starts), max(stops)):
                number = numbers.get((counter, part))
                if number is None or self.runs[number].rows != run.rows:
                    number = len(self.runs)
                    self.runs.append(run)
                self.counters |= dict.fromkeys(lists, number)

    def _counter_run(self, name: str, part: int, start: int, stop: int) -> _BasketRun | None:
        try:
            branch = self.tables[part].branch(name)
            if branch is None or branch.encoding.encoding != BASKET or branch.encoding.item != branch.encoding.width:
                return None
            return _BasketRun(name, part, branch, self.tables[part].baskets(name, start, stop))
        except ReadError:
            return None  # as for `_DamagedCounter`

    def _batch(self, target: Target) -> Batch:
        lengths = np.array([run.baskets.shape[1] for run in self.runs])
        self.run_of, self.bounds = np.repeat(np.arange(len(lengths)), lengths), np.append(0, np.cumsum(lengths))
        self.places, stored, self.firsts, self.ends, is_embedded = np.hstack([run.baskets for run in self.runs])
        bounds = self.bounds[: self.requested + 1 : len(self.tables)].tolist()
        self.slices = {name: slice(*bounds[k : k + 2]) for k, name in enumerate(self.encodings)}

        table, origins = np.zeros(len(stored), BLOCK), np.array([run.part for run in self.runs])[self.run_of]
        table["at"], table["stored"], table["entries"] = self.places, stored, self.ends - self.firsts
        table["row"], table["rows"] = self.firsts + self.shifts[origins], self.rows
        for key in ("encoding", "width", "item", "header"):
            table[key] = np.array([getattr(run.branch.encoding, key) for run in self.runs])[self.run_of]
        stores: list[Any] = [each.storage for each in self.tables]
        for k in np.flatnonzero(is_embedded).tolist():
            origins[k] = len(stores)
            stores.append(self.runs[self.run_of[k]].branch.embedded)
        self.blocks = table
        return Batch(table, origins, stores, target, self._blame)

    def _place_counts(self, batch: Batch) -> None:
        """Sets room aside for the counters that were added, and points each basket of lists to its first count."""
        for k in range(self.requested, len(self.runs)):
            own = self.blocks[self.bounds[k] : self.bounds[k + 1]]
            starts, size = starts_of(own["border"])
            own["values"] = batch.reserve(size) + starts
        counters = np.array([self.counters.get(k, -1) for k in range(len(self.runs))])[self.run_of]
        lists = np.flatnonzero(counters >= 0)
        first = self.bounds[counters[lists]]
        self.blocks["count_width"][lists] = width = self.blocks["width"][first]
        self.blocks["counts"][lists] = self.blocks["values"][first] + (self.firsts[lists] - self.firsts[first]) * width

    def owner(self, block: int) -> tuple[TreeTable, str]:
        run = self.runs[self.run_of[block]]
        return self.tables[run.part], run.name

    def _blame(self, block: int, problem: str) -> Exception:
        if self.run_of[block] >= self.requested:
            return _DamagedCounter()
        table, name = self.owner(block)
        where = f"rows {self.firsts[block]:,} to {self.ends[block]:,}, at byte {self.places[block]:,}"
        return UnreadableFileError(f"{table.storage.url} has a damaged basket of {name!r} ({where}): {problem}")

    def run(self, target: Target) -> dict[Column, Any] | None:
        """None if lists that have one counter turn out to differ."""
        self._add_counters()
        try:
            return self._columns(target)
        except _DamagedCounter:
            self.runs, self.counters = self.runs[: self.requested], {}
        return self._columns(target)

    def _columns(self, target: Target) -> dict[Column, Any] | None:
        batch = self._batch(target)
        wanted = {(column.path[0], column.role): column for column in self.request.columns}
        leaders: dict[str | None, str] = {}
        for name, encoding in self.encodings.items():
            own = self.blocks[self.slices[name]]
            sizes = own["border"] - encoding.header * own["entries"]
            before = np.cumsum(sizes) - sizes
            own["base"], own["values"], own["offsets"] = before // encoding.item, -1, -1
            if (name, "data") in wanted:
                own["values"] = batch.reserve(int(sizes.sum())) + before
            if (name, "offsets") in wanted and (
                not encoding.counter or leaders.setdefault(encoding.counter, name) == name
            ):
                own["offsets"] = batch.reserve(8 * int(own["entries"].sum()) + 8) + 8 * (own["row"] - own["row"][0])
        self._place_counts(batch)
        arena, arrays, offsets = batch.decode(), {}, {}
        for name, encoding in self.encodings.items():
            own = self.blocks[self.slices[name]]
            skip = -int(own["row"][0])
            low, high = skip, skip + self.rows
            if column := wanted.get((name, "offsets")):
                low, high, leader = int(own["first"][0]), int(own["last"][-1]), leaders.get(encoding.counter, name)
                if leader == name:
                    start = int(own["offsets"][0]) + 8 * skip
                    found = arena[start : start + 8 * self.rows + 8].view(np.int64)
                    if low:
                        found -= low
                    offsets[name] = narrowed(found, self.request.columns[column])
                elif own["fingerprint"].sum() != self.blocks[self.slices[leader]]["fingerprint"].sum():
                    return None
                arrays[column] = offsets[leader]
            if column := wanted.get((name, "data")):
                start = int(own["values"][0])
                arrays[column] = arena[start + low * encoding.item : start + high * encoding.item].view(
                    self.request.columns[column]
                )
        return arrays
