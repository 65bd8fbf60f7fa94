"""Writes generated events as NanoAOD-style ROOT files."""

from __future__ import annotations

from pathlib import Path

import awkward as ak
import uproot

from distrag.demo import adl

BASKET_EVENTS = 10_000
_ZSTD = uproot.ZSTD(1)


def write_events(path: Path, count: int, seed: int, compression: object = _ZSTD) -> Path:
    """A TTree named Events, with one counter branch for each collection."""
    events = adl.events(count, seed)
    tree = {field: events[field] for field in events.fields if field.startswith("MET")}
    for name in adl.MULTIPLICITY:
        tree[name] = ak.zip(
            {field.removeprefix(f"{name}_"): events[field] for field in events.fields if field.startswith(name)}
        )
    with uproot.recreate(path, compression=compression) as file:
        file.mktree("Events", {name: array.type.content for name, array in tree.items()})
        for start in range(0, count, BASKET_EVENTS):
            file["Events"].extend({name: array[start : start + BASKET_EVENTS] for name, array in tree.items()})
    return path
