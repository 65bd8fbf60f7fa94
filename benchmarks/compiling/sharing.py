"""Queries of several launches, with costly values stored between them, and computed again in each.

python -m benchmarks.compiling.sharing [QUERY ...] [--events 300000] [--device gpu]

The ADL queries give their values as arrays, which takes a count and a write.
"""

import argparse
from functools import partial
from pathlib import Path
from unittest import mock

import awkward as ak
import correctionlib
import numpy as np

import distrag
from benchmarks import adl
from benchmarks.decoding import workload
from benchmarks.reporting.timing import hardware, header, row, timed, timed_on_gpu
from distrag.compiler.passes import share
from distrag.demo.adl import QUERIES
from distrag.trace.deferred.memo import shared_memo


def corrected(correction, events):
    pt = events.Jet_pt
    return pt * correction.evaluate(pt * 0 + 0.5, events.Jet_eta, pt, ak.broadcast_arrays(events.MET_pt, pt)[0])


def selected(correction, events):
    pt = corrected(correction, events)
    return pt[pt > 30]


def centred(correction, events):
    total = ak.sum(corrected(correction, events), axis=1)
    return total - ak.sum(total) / ak.num(total, axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("queries", nargs="*", default=["selected", "centred", "q5", "q6", "q7", "q8"])
    parser.add_argument("--events", type=int, default=300_000)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    tables = Path(workload().__file__).parents[1] / "data" / "jet_jerc_Summer22_V3.json.gz"
    correction = correctionlib.CorrectionSet.from_file(str(tables)).compound[
        "Summer22_22Sep2023_V3_MC_L1L2L3Res_AK4PFPuppi"
    ]
    queries = {function.__name__: partial(function, correction) for function in (selected, centred)}
    queries |= QUERIES
    columns, timer = adl.generate(options.events), timed
    if options.device == "gpu":
        import cupy as cp

        columns, timer = adl.moved(columns, cp.asarray), timed_on_gpu
    events = adl.as_events(columns, own_offsets=False)
    print(f"{hardware(options.device)}, {options.events:,} events\n")
    header("query", "stored, ms", "computed again, ms", "ratio")
    for name in options.queries:
        runs, query = [], queries[name]
        for worth in (share.WORTH_STORING, 10**9):
            shared_memo(is_outdated=True)
            with mock.patch.object(share, "WORTH_STORING", worth), adl.one_core():
                result, ms = timer(partial(distrag.fuse(query, device=options.device, fallback="raise"), events))
            runs.append((ak.to_backend(result, "cpu"), ms))
        (got, stored), (want, again) = runs
        np.testing.assert_allclose(ak.ravel(got).to_numpy(), ak.ravel(want).to_numpy(), atol=1e-9)
        row(name, stored, again, stored / again)


if __name__ == "__main__":
    main()
