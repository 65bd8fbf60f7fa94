"""The buffers that schemas derive from branches, against coffea's own transforms."""

import awkward as ak
import numpy as np
import pytest
from coffea.nanoevents import transforms

from distrag.columns.buffers import on_host
from distrag.engine.jobs.derived_buffers import FlatLists, derived

BRANCHES = {
    "n": np.array([0, 2, 0, 3, 1], np.uint32),
    "first": ak.values_astype([[], [1, -1, 2], [0], [2, 3, -7], []], np.int16),
    "second": ak.values_astype([[], [0, 0, 1], [5], [1, 0, 200], []], np.uint8),
    "counts": ak.Array([[], [0, 2], [], [1, 2], [1]]),
}
OFFSETS = "n,!load,!counts2offsets"
GLOBAL = [f"{name},!load,{OFFSETS},!local2global" for name in ("first", "second")]
LISTS = [
    f"{GLOBAL[0]},{GLOBAL[1]},!nestedindex",
    f"counts,!load,{OFFSETS},!counts2nestedindex",
    f"{OFFSETS},0.5,!full_like_from_offsets",
    "first,!load,!eventindex",
]


def by_coffea(program, rows):
    stack = []
    for step in program:
        if step == "!load":
            stack.append(ak.Array(BRANCHES[stack.pop()][:rows]))
        elif step.startswith("!"):
            getattr(transforms, step[1:])(stack)
        else:
            stack.append(step)
    return transforms.ensure_array(stack.pop())


def ours(program, rows, device):
    moved = pytest.importorskip("cupy").asarray if device == "gpu" else np.asarray
    branches = {"n": moved(BRANCHES["n"][:rows])}
    for name in BRANCHES.keys() - branches.keys():
        layout = ak.to_packed(BRANCHES[name][:rows]).layout
        branches[name] = FlatLists(moved(layout.offsets.data), moved(layout.content.data))
    return derived(program, branches)


@pytest.mark.parametrize("rows", [5, 1])
def test_they_are_coffeas(rows, device):
    for text in [OFFSETS, *GLOBAL, *[f"{each},{part}" for each in LISTS for part in ("!offsets", "!content")]]:
        want, got = by_coffea(text.split(","), rows), on_host(ours(text.split(","), rows, device))
        assert (got.dtype, got.tolist()) == (want.dtype, want.tolist()), text


def test_unknown_steps_and_counts_that_do_not_add_up_are_left_to_coffea(device):
    assert ours(f"{OFFSETS},{GLOBAL[0]},!children,!content".split(","), 5, device) is None
    assert ours(f"second,!load,{OFFSETS},!counts2nestedindex,!content".split(","), 5, device) is None
