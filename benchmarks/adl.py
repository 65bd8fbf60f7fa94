"""Times the ADL queries into histograms: distrag, hand-written kernels and eager Awkward, on the same events.

python -m benchmarks.adl cpu|gpu [EVENTS] [--eager-events N] [--queries q1 q6]
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import awkward as ak
import hist
import numpy as np

import distrag
from benchmarks import ceiling
from benchmarks.timing import hardware, header, row, timed
from distrag.demo import adl

PIECE = 5_000_000


def generate(count):
    """As `adl.columns`, made in pieces on all cores."""
    sizes = [min(PIECE, count - start) for start in range(0, count, PIECE)]
    with ThreadPoolExecutor() as pool:
        pieces = list(pool.map(adl.columns, sizes, range(len(sizes))))

        def join(name):
            offsets, fields = pieces[0][name]
            if offsets is not None:
                offsets = np.concatenate([[0], *[np.diff(piece[name][0]) for piece in pieces]]).cumsum()
            return offsets, {field: np.concatenate([piece[name][1][field] for piece in pieces]) for field in fields}

        return dict(zip(pieces[0], pool.map(join, pieces[0]), strict=True))


def as_events(columns, own_offsets):
    """`ak.to_backend` and uproot give each branch its own offsets, which distrag then has to compare."""
    fields = {}
    for name, (offsets, values) in columns.items():
        for field, data in values.items():
            layout = ak.contents.NumpyArray(data)
            if offsets is not None:
                layout = ak.contents.ListOffsetArray(
                    ak.index.Index64(offsets.copy() if own_offsets else offsets), layout
                )
            fields[f"{name}_{field}"] = layout
    return ak.Array(ak.contents.RecordArray(list(fields.values()), list(fields)))


def filled(query, events):
    return hist.Hist.new.Reg(100, 0, 200).Double().fill(query(events))


def eager_counts(query, events, device):
    if device == "cpu":
        return filled(query, events).values(flow=True)
    import cupy as cp

    values = ak.to_cupy(query(events))
    return cp.bincount(cp.clip(cp.floor(values * 0.5) + 1, 0, 101).astype(cp.int32), minlength=102).get()


def assert_agree(a, b, what):
    """float32 values near an edge may land in the next bin."""
    moved = np.abs(a.astype(np.int64) - b.astype(np.int64)).sum()
    assert moved <= max(2, 1e-4 * a.sum()), f"{what}: {moved} of {a.sum()} entries differ"


def temporary_megabytes(function):
    import cupy as cp

    with cp.cuda.using_allocator((pool := cp.cuda.MemoryPool()).malloc):
        function()
    return pool.total_bytes() / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=("cpu", "gpu"))
    parser.add_argument("events", nargs="?", type=float)
    parser.add_argument(
        "--eager-events", type=float, help="eager Awkward needs far more memory, so it gets fewer; 0 leaves it out"
    )
    parser.add_argument("--queries", nargs="+", default=list(adl.QUERIES))
    options = parser.parse_args()
    device, on_gpu = options.device, options.device == "gpu"
    count = int(options.events or (1e8 if on_gpu else 1e7))
    few = min(count, int((1e7 if on_gpu else 5e5) if options.eager_events is None else options.eager_events))

    columns = generate(count)
    if on_gpu:
        import cupy as cp

        columns = {
            k: (o if o is None else cp.asarray(o), {f: cp.asarray(x) for f, x in v.items()})
            for k, (o, v) in columns.items()
        }
    shared, separate = as_events(columns, own_offsets=False), as_events(columns, own_offsets=True)
    small, buffers = separate[:few], ceiling.buffers(columns)
    fused = {
        name: distrag.fuse(partial(filled, adl.QUERIES[name]), device=device, fallback="raise")
        for name in options.queries
    }
    by_hand = ceiling.on_gpu if on_gpu else ceiling.on_cpu
    with ThreadPoolExecutor() as pool:  # compile side by side, before anything is timed
        list(
            pool.map(
                lambda job: job[0](job[1][:9]), [(f, events) for f in fused.values() for events in (shared, separate)]
            )
        )
        hands = dict(pool.map(lambda name: (name, by_hand(name, buffers, count)), fused.keys() & ceiling.BODIES.keys()))

    print(f"{hardware(device)}; {count:,} events, and {few:,} in the last three columns; times in ms\n")
    header(
        "query",
        "hand-written",
        "distrag",
        "ratio",
        "own offsets",
        "ratio",
        *["temporary MB"] * on_gpu,
        "eager",
        "distrag",
        "speed-up",
    )
    for name, function in fused.items():
        repeats = 9 if on_gpu else 3
        (got, first), (again, second) = (timed(partial(function, events), repeats) for events in (shared, separate))
        assert got == again
        hand = None
        if name in hands:
            want, hand = timed(hands[name], repeats)
            assert_agree(want, got.values(flow=True), f"{name} against the hand-written kernel")
        cells = [hand, first, hand and first / hand, second, hand and second / hand]
        if on_gpu:
            cells.append(max(temporary_megabytes(partial(function, events)) for events in (shared, separate)))
        if few:
            want, eager = timed(partial(eager_counts, adl.QUERIES[name], small, device), 3)
            got, ours = timed(partial(function, small), repeats)
            assert_agree(want, got.values(flow=True), f"{name} against eager Awkward")
            cells += [eager, ours, eager / ours]
        row(name.upper(), *cells)


if __name__ == "__main__":
    main()
