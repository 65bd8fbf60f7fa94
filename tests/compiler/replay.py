"""Records what the compiler makes of the ADL queries and the analyses, to be compared across a change.

    python -m tests.compiler.replay /tmp/before     # and after the change:
    python -m tests.compiler.replay /tmp/after --against /tmp/before

Each launch leaves its CPU kernels, its GPU kernel, and the GPU's driver and shapes. It needs no GPU and no compiler.
"""

import argparse
import difflib
import itertools
import os
import sys
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import dask_awkward as dak

import distrag
from benchmarks.analyses import ANALYSES, systematics
from distrag.compiler.launch import Launch
from distrag.cpu import blocks
from distrag.demo import adl
from distrag.gpu.codegen import drivers
from distrag.gpu.codegen.kernel import build_kernel
from distrag.gpu.runtime import shapes
from tests.helpers.cuda import Hopper
from tests.helpers.samples import filled


def workloads(data):
    """Functions that make lazy results, by name."""
    events = dak.from_awkward(adl.events(100), 1)
    return {
        **{name: lambda query=query: filled(query(events), lazy=True) for name, query in adl.QUERIES.items()},
        **{f"{name}-values": partial(query, events) for name, query in adl.QUERIES.items()},
        **{name: partial(analysis, data, True) for name, analysis in ANALYSES.items()},
        "adl": lambda: [filled(query(events), lazy=True) for query in adl.QUERIES.values()],
        "variations": partial(systematics, None, True, 16, events),
    }


def launches_of(make):
    with distrag.enable(device="cpu", fallback="raise"):
        lazy = make()
        with mock.patch.object(Launch, "__init__", autospec=True, side_effect=Launch.__init__) as made:
            distrag.explain(lazy)
    return [call.args[0] for call in made.call_args_list]


def gpu_launch(kernel):
    yield from sorted(itertools.takewhile(lambda x: x.startswith("#define"), drivers.rows_source(kernel).splitlines()))
    sizes, means = (1, 1000, 8192, 10**5, 10**7, 2 * 10**9), (0, 1, 3, 10, 30, 3000)
    for rows, mean, output_bytes in itertools.product(sizes, means, (0, 4096)):
        team, long_list = shapes.team_for(kernel, rows, rows * mean)
        grid = shapes.grid_for(kernel, Hopper(), rows, rows * mean, output_bytes)
        parts = " ".join(f"{name}={value}" for name, value in grid._asdict().items())
        yield f"{rows=} {mean=} {output_bytes=}: {team=} {long_list=} {parts}"


def record(data):
    """Texts by their files' names."""
    texts = {}
    for name, make in workloads(data).items():
        for (k, launch), is_tidy in itertools.product(enumerate(launches_of(make)), (True, False)):
            stem, kernel = f"{name}.{k}.{'tidy' if is_tidy else 'general'}", launch.kernel(build_kernel, is_tidy)
            texts[f"{stem}.cpu-short.cpp"] = launch.kernel(blocks.builder(1, 0), is_tidy).source
            texts[f"{stem}.cpu-long.cpp"] = launch.kernel(blocks.builder(1, 1000), is_tidy).source
            texts[f"{stem}.gpu.cu"] = kernel.source + (kernel.team_source or "")
            texts[f"{stem}.gpu-launch.txt"] = "\n".join(gpu_launch(kernel)) + "\n"
    return texts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new one")
    parser.add_argument("--against", type=Path, help="an earlier record; differences are shown, and fail the run")
    options = parser.parse_args()
    options.folder.mkdir(parents=True)
    warnings.simplefilter("ignore", RuntimeWarning)  # coffea's, about the sample files
    texts = record(Path(os.environ.get("DISTRAG_SHARED") or Path(__file__).parents[3] / "shared") / "data")
    for name, text in texts.items():
        (options.folder / name).write_text(text)
    if not options.against:
        return 0
    before = {path.name: path.read_text() for path in options.against.iterdir()}
    changed = sorted(name for name in {*before, *texts} if before.get(name) != texts.get(name))
    for name in changed:
        old, new = (each.get(name, "").splitlines(keepends=True) for each in (before, texts))
        sys.stdout.writelines(difflib.unified_diff(old, new, name, name, n=1))
    print(f"{len(changed)} of {len(texts)} records differ")
    return 1 if changed else 0


if __name__ == "__main__":
    sys.exit(main())
