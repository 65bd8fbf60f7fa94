"""Collections whose partitions end where a test wants them to."""

import itertools

import awkward as ak
import dask_awkward as dak


def cut_at(array, divisions, known=False):
    meta = ak.Array(array.layout.to_typetracer(forget_length=True), behavior=array.behavior)
    spans = [slice(*span) for span in itertools.pairwise(divisions)]
    return dak.from_map(array.__getitem__, spans, meta=meta, divisions=tuple(divisions) if known else None)


def random_divisions(rng, length, partitions):
    """Some partitions may be empty."""
    return (0, *sorted(rng.integers(0, length + 1, partitions - 1).tolist()), length)
