"""Writes generated events as NanoAOD-style ROOT files."""

from __future__ import annotations

from pathlib import Path

import awkward as ak
import numpy as np
import uproot

from distrag.demo import adl

BASKET_EVENTS = 10_000
_ZSTD = uproot.ZSTD(1)
_Z_MASS, _Z_SPREAD, _Z_SHARE = 91.2, 3.0, 0.2


def write_events(path: Path, count: int, seed: int, compression: object = _ZSTD) -> Path:
    return write_tree(path, adl.events(count, seed), compression)


def write_samples(folder: str | Path, files: int = 4, events: int = 250_000) -> list[Path]:
    """For the manual and the tutorial: that many events in each file, some with muons from a Z boson."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    return [write_tree(Path(folder, f"sample-{k}.root"), _with_z_bosons(events, k)) for k in range(files)]


def _with_z_bosons(count: int, seed: int) -> ak.Array:
    """In some events, the second muon gets the charge and the momentum that make a Z boson with the first."""
    events, rng = adl.events(count, seed), np.random.default_rng([seed, 1])
    pt, eta, phi, charge = (events[f"Muon_{name}"].layout.content.data for name in ("pt", "eta", "phi", "charge"))
    offsets = events.Muon_pt.layout.offsets.data
    first = offsets[:-1][(np.diff(offsets) >= 2) & (rng.random(count) < _Z_SHARE)]
    opening = np.cosh(eta[first] - eta[first + 1]) - np.cos(phi[first] - phi[first + 1])
    first, opening = first[opening > 1], opening[opening > 1]  # muons that are close would need an absurd momentum
    pt[first + 1] = rng.normal(_Z_MASS, _Z_SPREAD, len(first)) ** 2 / (2 * pt[first] * opening)
    charge[first + 1] = -charge[first]
    # coffea's schema insists on these.
    events["run"], events["luminosityBlock"] = np.ones(count, np.uint32), np.full(count, 1 + seed, np.uint32)
    events["event"] = np.arange(count, dtype=np.uint64)
    return events


def write_tree(path: Path, events: ak.Array, compression: object = _ZSTD) -> Path:
    """A TTree named Events, with one counter branch for each collection."""
    tree = {field: events[field] for field in events.fields if events[field].ndim == 1}
    for name in adl.MULTIPLICITY:
        tree[name] = ak.zip(
            {field.removeprefix(f"{name}_"): events[field] for field in events.fields if field.startswith(name)}
        )
    with uproot.recreate(path, compression=compression) as file:
        file.mktree("Events", {name: array.type.content for name, array in tree.items()})
        for start in range(0, len(events), BASKET_EVENTS):
            file["Events"].extend({name: array[start : start + BASKET_EVENTS] for name, array in tree.items()})
    return path
