"""The ADL queries on events in memory: distrag, hand-written kernels, Numba and eager Awkward."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial

import awkward as ak
import hist
import numpy as np

import distrag
from benchmarks.peers import ceiling
from benchmarks.reporting.results import Table
from benchmarks.reporting.timing import copy_bandwidth, first_and_warm, hardware, timed, timed_on_gpu
from distrag.demo import adl

OURS, PURE, OWN_OFFSETS = "distrag", "distrag, pure", "distrag, pure, own offsets"
DEFAULTS_OWN_OFFSETS, BY_HAND, EAGER = "distrag, own offsets", "hand-written", "eager Awkward"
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


def moved(columns, move):
    return {k: (o if o is None else move(o), {f: move(x) for f, x in v.items()}) for k, (o, v) in columns.items()}


def needed_bytes(name, columns):
    """The columns that the query names, and one offsets buffer for each of their collections."""
    events, named = adl.events(20), set()

    class Watched:
        def __getitem__(self, field):
            named.add(tuple(field.split("_")))
            return events[field]

        __getattr__ = __getitem__

    adl.QUERIES[name](Watched())
    offsets = [columns[collection][0] for collection in {collection for collection, _ in named} - {"MET"}]
    return sum(x.nbytes for x in [*offsets, *[columns[collection][1][field] for collection, field in named]])


@cache
def fused(name, device, pure=False):
    return distrag.fuse(partial(filled, adl.QUERIES[name]), pure=pure, device=device, fallback="raise")


def time_ours(table, peer, name, device, events):
    got, ms = timed(partial(fused(name, device, peer in (PURE, OWN_OFFSETS)), events), 9 if device == "gpu" else 5)
    table.time(name, peer, got.values(flow=True), ms)
    return ms


def compile_side_by_side(queries, device, *samples):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda job: job[0](job[1][:9]), [(fused(x, device), each) for x in queries for each in samples]))


@contextmanager
def one_core():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [max(cores)])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def against_hand_written(device, columns, queries, place):
    count, by_hand = len(columns["MET"][1]["pt"]), ceiling.on_gpu if device == "gpu" else ceiling.on_cpu
    table = Table(f"{count:,} resident events on {place}, ms", count)
    shared, own = as_events(columns, own_offsets=False), as_events(columns, own_offsets=True)
    samples = {OURS: shared, PURE: shared, OWN_OFFSETS: own}
    compile_side_by_side(queries, device, shared, own)
    with ThreadPoolExecutor() as pool:
        written = [name for name in queries if name in ceiling.BODIES]
        hands = dict(pool.map(lambda name: (name, by_hand(name, ceiling.buffers(columns), count)), written))
    for name in queries:
        if name in hands:
            table.time(name, BY_HAND, *timed(hands[name], 9 if device == "gpu" else 3))
        for peer, events in samples.items():
            time_ours(table, peer, name, device, events)
    for peer in samples:
        table.compare(BY_HAND, peer)
    return table


def against_eager(device, columns, queries, place):
    events = as_events(columns, own_offsets=True)
    table, cold = Table(f"{len(events):,} resident events on {place}, ms", len(events)), {}
    compile_side_by_side(queries, device, events)
    for name in queries:
        want, ms, cold[name] = first_and_warm(partial(eager_counts, adl.QUERIES[name], events, device), 3)
        table.time(name, EAGER, want, ms)
        for peer in (DEFAULTS_OWN_OFFSETS, OWN_OFFSETS):
            time_ours(table, peer, name, device, events)
    for peer in (DEFAULTS_OWN_OFFSETS, OWN_OFFSETS):
        table.compare(EAGER, peer)
    return table, cold


def on_cpu(results, queries, scale):
    from benchmarks.peers import loops

    place, columns = f"one core of {hardware('cpu')}", generate(int(1e7 * scale))
    with one_core():
        table = against_hand_written("cpu", columns, queries, place)
        for name in queries:
            table.time(name, "Numba", *timed(loops.on_cpu(name, columns), 3))
        table.compare("Numba", OURS)
        results.add("cpu", table)
        results.add("cpu-eager", against_eager("cpu", generate(int(1e6 * scale)), queries, place)[0])


def temporary_megabytes(function):
    import cupy as cp

    with cp.cuda.using_allocator((pool := cp.cuda.MemoryPool()).malloc):
        function()
    return pool.total_bytes() / 1e6


def on_gpu(results, queries, scale):
    import cupy as cp

    columns = moved(generate(int(1e8 * scale)), cp.asarray)
    times = against_hand_written("gpu", columns, queries, hardware("gpu"))
    results.add("gpu", times)
    rate = copy_bandwidth()
    table = Table(f"Needed bytes, in % of the device's copy rate of {rate / 1e6:,.0f} GB/s, and temporary memory")
    for name in queries:
        table.put(name, "needed GB", (size := needed_bytes(name, columns)) / 1e9)
        for peer in (PURE, OWN_OFFSETS):
            table.put(name, f"{peer}, %", 100 * size / times.cells[name][peer] / rate)
        call = partial(fused(name, "gpu"), as_events(columns, own_offsets=False))
        table.put(name, "temporary MB", temporary_megabytes(call))
    results.add("gpu-bandwidth", table)


def on_gpu_against_eager(results, queries, scale):
    import cupy as cp

    columns = moved(generate(int(1e7 * scale)), cp.asarray)
    times, cold = against_eager("gpu", columns, queries, hardware("gpu"))
    results.add("gpu-eager", times)
    table, events = Table("Eager Awkward on CUDA: the first call, and temporary memory"), as_events(columns, True)
    for name in queries:
        table.put(name, "first call, s", cold[name])
        table.put(name, "temporary MB", temporary_megabytes(partial(eager_counts, adl.QUERIES[name], events, "gpu")))
    results.add("gpu-eager-cold", table)


def from_host(results, queries, scale):
    import cupy as cp
    import cupyx

    def pinned(array):
        copy = cupyx.empty_like_pinned(array)
        copy[:] = array
        return copy

    count = int(5e7 * scale)
    columns, source, target = generate(count), cupyx.zeros_pinned(1 << 28, np.uint8), cp.empty(1 << 28, np.uint8)
    rate = source.nbytes / timed_on_gpu(lambda: target.set(source))[1]
    times = Table(f"{count:,} events in host memory, to {hardware('gpu')}, with the transfer, ms", count)
    shares = Table(f"Needed bytes, in % of the link's rate of {rate / 1e6:.1f} GB/s")
    for memory, own in (("pinned", moved(columns, pinned)), ("pageable", columns)):
        events = as_events(own, own_offsets=False)
        compile_side_by_side(queries, "gpu", events)
        for name in queries:
            ms = time_ours(times, memory, name, "gpu", events)
            shares.put(name, f"{memory}, %", 100 * needed_bytes(name, columns) / ms / rate)
    results.add("host", times)
    results.add("host-bandwidth", shares)
