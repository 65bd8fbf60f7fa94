"""Times reductions and sorts of each list, and slicing, on the GPU: distrag beside cuda.compute and eager Awkward.

python -m benchmarks.segmented [reductions] [sorts] [slices] [--values N]
"""

import argparse
from functools import partial

import awkward as ak
import cuda.compute as cc
import cupy as cp
import numpy as np

import distrag
from benchmarks.reporting.timing import copy_bandwidth, hardware, header, row, timed, timed_on_gpu

REDUCERS = {
    "min": (ak.min, np.minimum, cc.OpKind.MINIMUM, np.inf),
    "sum": (ak.sum, np.add, cc.OpKind.PLUS, 0),
    "mean": (ak.mean, np.add, cc.OpKind.PLUS, 0),
}
SLICES = {
    "ragged index": lambda x, picks, rows, columns: x[picks],
    "advanced index": lambda x, picks, rows, columns: x[rows, columns],
    "listed rows": lambda x, picks, rows, columns: x[rows],
    "range": lambda x, picks, rows, columns: x[:, 1:-1],
    "pad_none": lambda x, picks, rows, columns: ak.pad_none(x, 10, clip=True),
}


def lists(offsets, values):
    return ak.Array(ak.contents.ListOffsetArray(ak.index.Index64(offsets), ak.contents.NumpyArray(values)))


def random_offsets(total, mean, giant=0):
    """No list is empty, so that `reduceat` can take part."""
    rng = np.random.default_rng(0)
    offsets = np.cumsum(1 + rng.poisson(mean - 1, int(1.01 * (total - giant) / mean) + 9))
    offsets = np.concatenate([[0], offsets[offsets < total - giant], [total - giant]])
    middle = len(offsets) // 2
    return np.concatenate([offsets[: middle + 1], offsets[middle:] + giant]) if giant else offsets


def bare_segmented(values, offsets, kind, start):
    result = cp.empty(len(offsets) - 1, values.dtype)
    arguments = {"d_in": values, "d_out": result, "start_offsets_in": offsets[:-1], "end_offsets_in": offsets[1:]}
    return partial(
        cc.segmented_reduce, **arguments, num_segments=len(result), op=kind, h_init=np.array([start], values.dtype)
    )


def by_cupy(name, values, offsets):
    """CuPy has `reduceat` for sums alone."""
    sums = cp.add.reduceat(values, offsets[:-1])
    return sums / cp.diff(offsets) if name == "mean" else sums


def reductions(total):
    bandwidth, values = copy_bandwidth(), cp.random.default_rng(0).standard_normal(total, np.float32)
    on_host = values.get()
    print(f"{total:,} float32 values; the device copies {bandwidth / 1e6:,.0f} GB/s; times in ms\n")
    header("lists", "reducer", "distrag", "% of copy", "eager", "speed-up", "segmented_reduce", "CuPy", "NumPy")
    for label, mean, giant in [("4", 4, 0), ("64", 64, 0), ("4,096", 4096, 0), ("64, and one giant", 64, total // 2)]:
        borders = random_offsets(total, mean, giant)
        offsets = cp.asarray(borders)
        x = lists(offsets, values)
        for name, (reducer, ufunc, kind, start) in REDUCERS.items():
            got, ours = timed_on_gpu(partial(distrag.fuse(partial(reducer, axis=1), pure=True, fallback="raise"), x))
            eager = timed_on_gpu(partial(reducer, x, axis=1), 5)[1]
            numpy = timed(partial(ufunc.reduceat, on_host, borders[:-1]), 1)[1]
            want = ufunc.reduceat(on_host, borders[:-1], dtype=np.float64) / (np.diff(borders) if name == "mean" else 1)
            np.testing.assert_allclose(ak.to_numpy(ak.to_backend(got, "cpu")), want, rtol=1e-4, atol=1e-3)
            share = 100 * (values.nbytes + offsets.nbytes + got.nbytes) / ours / bandwidth
            bare = None if name == "mean" else timed_on_gpu(bare_segmented(values, offsets, kind, start), 3)[1]
            cupy = None if name == "min" else timed_on_gpu(partial(by_cupy, name, values, offsets), 3)[1]
            row(label, name, ours, share, eager, eager / ours, bare, cupy, numpy)


def bare_sort(values, offsets, with_places):
    """As distrag does, each call makes its outputs. It returns the sorted values, or their places in the content."""
    places = cp.arange(len(values), dtype=np.uint32) if with_places else None
    segments = {"start_offsets_in": offsets[:-1], "end_offsets_in": offsets[1:], "num_segments": len(offsets) - 1}

    def sort():
        keys, order = cp.empty_like(values), cp.empty_like(places) if with_places else None
        arrays = {"d_in_keys": values, "d_out_keys": keys, "d_in_values": places, "d_out_values": order}
        cc.segmented_sort(**arrays, **segments, num_items=len(values), order=cc.SortOrder.ASCENDING)
        return order if with_places else keys

    return sort


def sorts(total):
    values = cp.random.default_rng(0).standard_normal(total, np.float32)
    print(f"\nSorting {total:,} float32 values; times in ms\n")
    header("lists", "function", "distrag", "segmented_sort", "ratio")
    for mean in (64, 4096):
        offsets = cp.asarray(random_offsets(total, mean))
        x = lists(offsets, values)
        for function in (ak.sort, ak.argsort):
            got, ours = timed_on_gpu(partial(distrag.fuse(function, pure=True, fallback="raise"), x), 7)
            wanted, bare = timed_on_gpu(bare_sort(values, offsets, function is ak.argsort), 7)
            if function is ak.argsort:
                wanted = wanted.astype(np.int64)
                wanted -= offsets[cp.searchsorted(offsets, wanted, "right") - 1]
            assert cp.array_equal(got.layout.content.data, wanted)
            row(f"{mean:,}", function.__name__, ours, bare, ours / bare)


def slices():
    print("\nSlicing, with the call's overhead; times in ms\n")
    header("lists", "operation", "distrag", "eager", "speed-up")
    rng = cp.random.default_rng(0)
    for count, length in [(32, 8), (4096, 8), (32, 4096), (10_000_000, 8)]:
        x = lists(cp.arange(count + 1) * length, rng.random(count * length, np.float32))
        picks = lists(cp.arange(count + 1) * (length // 2), rng.integers(0, length, count * length // 2))
        arrays = (x, picks, *[ak.from_cupy(rng.integers(0, size, count)) for size in (count, length)])
        on_host = [ak.to_backend(array, "cpu") for array in arrays]
        for name, function in SLICES.items():
            got, ours = timed_on_gpu(partial(distrag.fuse(function, pure=True, fallback="raise"), *arrays), 51)
            assert ak.array_equal(ak.to_backend(got, "cpu"), function(*on_host), same_content_types=False)
            eager = timed_on_gpu(partial(function, *arrays), 51)[1]
            row(f"{count:,} of {length:,}", name, ours, eager, eager / ours)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["reductions", "sorts", "slices"])
    parser.add_argument("--values", type=float, default=128e6)
    options = parser.parse_args()
    print(hardware("gpu"))
    if "reductions" in options.parts:
        reductions(int(options.values))
    if "sorts" in options.parts:
        sorts(int(options.values))
    if "slices" in options.parts:
        slices()


if __name__ == "__main__":
    main()
