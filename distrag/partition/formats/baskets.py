"""Loads the baskets of a TTree's branches, and cuts the columns from them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from distrag.columns.buffers import Column
from distrag.columns.schema import narrowed
from distrag.partition.decoding.batch import Batch
from distrag.partition.decoding.blocks import BLOCK
from distrag.partition.decoding.targets import Target
from distrag.partition.storage import UnreadableFileError
from distrag.partition.table import Request

if TYPE_CHECKING:
    from distrag.partition.formats.ttree import TreeTable


class BasketLoad:
    """The baskets of some branches over consecutive rows. Whole baskets are decoded, and the rows cut from those."""

    def __init__(
        self, parts: Sequence[tuple[TreeTable, int, int]], encodings: dict[str, Any], request: Request
    ) -> None:
        self.tables, self.encodings, self.request = [table for table, _, _ in parts], encodings, request
        lengths = np.array([stop - start for _, start, stop in parts])
        self.rows, shifts = int(lengths.sum()), np.cumsum(lengths) - lengths - [start for _, start, _ in parts]
        chosen = [table.baskets(name, start, stop) for name in encodings for table, start, stop in parts]
        counts = np.array([baskets.shape[1] for baskets in chosen])
        self.pairs = np.repeat(np.arange(len(chosen)), counts)
        self.places, stored, self.firsts, self.ends, is_embedded = np.hstack(chosen)
        bounds = np.append(0, np.cumsum(counts.reshape(len(encodings), -1).sum(axis=1))).tolist()
        self.slices = {name: slice(*bounds[k : k + 2]) for k, name in enumerate(encodings)}

        table, self.origins = np.zeros(len(stored), BLOCK), self.pairs % len(parts)
        table["at"], table["stored"], table["entries"] = self.places, stored, self.ends - self.firsts
        table["row"], table["rows"] = self.firsts + shifts[self.origins], self.rows
        for name, encoding in encodings.items():
            for key in ("encoding", "width", "item", "header"):
                table[key][self.slices[name]] = getattr(encoding, key)
        self.stores: list[Any] = [each.storage for each in self.tables]
        for k in np.flatnonzero(is_embedded).tolist():
            owner, name = self.owner(k)
            self.origins[k] = len(self.stores)
            self.stores.append(owner.branch(name).embedded)  # type: ignore[union-attr]
        self.blocks = table

    def owner(self, block: int) -> tuple[TreeTable, str]:
        field, part = divmod(int(self.pairs[block]), len(self.tables))
        return self.tables[part], list(self.encodings)[field]

    def _blame(self, block: int, problem: str) -> Exception:
        table, name = self.owner(block)
        where = f"rows {self.firsts[block]:,} to {self.ends[block]:,}, at byte {self.places[block]:,}"
        return UnreadableFileError(f"{table.storage.url} has a damaged basket of {name!r} ({where}): {problem}")

    def run(self, target: Target) -> dict[Column, Any] | None:
        """None if lists that have one counter turn out to differ."""
        batch = Batch(self.blocks, self.origins, self.stores, target, self._blame)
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
