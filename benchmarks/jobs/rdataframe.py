"""ROOT's RDataFrame as a peer, for `CentralJets` and for `TopPairs` without its corrections."""

import statistics

import awkward as ak
import numpy as np
from dask.system import CPU_COUNT

from benchmarks.jobs.passes import Pass
from benchmarks.peers.rdataframe import RDataFrame

WITH_A_PEER_IN_ROOT = ("central_jets", "uncorrected_top_pairs")
# peers/rdataframe_jobs.cxx has the same.
_JET_SCALE, _ELECTRON_SCALE, _SHIFT_STEP = 1.125, 0.96875, 1 / 128
_WEIGHT_VARIATIONS = ("electronDown", "electronUp", "pileupDown", "pileupUp")


class _Constant:
    """Stands for a correction."""

    def __init__(self, value):
        self.value = value

    def evaluate(self, *inputs):
        return ak.full_like(inputs[1], self.value)


class _JetConstants:
    """Stands for the set of the jets' corrections."""

    def __init__(self, sources):
        self.sources, self.compound = sources, self

    def __getitem__(self, name):
        shifted = [k for k, source in enumerate(self.sources, 1) if f"Regrouped_{source}_" in name]
        return _Constant(shifted[0] * _SHIFT_STEP if shifted else _JET_SCALE)


def uncorrected(top_pairs, sources):
    """Its `process` stays as it is."""
    top_pairs.jets, top_pairs.leptons = (
        _JetConstants(sources),
        {"scalefactors_Tight_Electron": _Constant(_ELECTRON_SCALE)},
    )
    return top_pairs


def _in_its_order(result, sources):
    """A processor's result as the numbers that the program prints."""
    if "pt" in result:
        return result["pt"].values(flow=True)
    variations = ["nominal", *[source + way for source in sources for way in ("Up", "Down")], *_WEIGHT_VARIATIONS]
    spectra = [result[name][x, y, :] for name in ("mass", "ht") for x in ("1b", "2b") for y in variations]
    cells = [np.stack([each.values(flow=True), each.variances(flow=True)], axis=1) for each in spectra]
    return np.append(cells, result["sumw"])


class RootPasses:
    """Jobs of a workload in a compiled program, with a thread on each core."""

    def __init__(self, workload, root_config):
        self._workload, self._program = workload, RDataFrame(root_config, workload.folder, "rdataframe_jobs")
        self.version = self._program.version

    def median(self, name, files, repeats):
        """The first run, in which ROOT starts up, does not count."""
        workload = self._workload
        runs = self._program.printed(CPU_COUNT, 1 + repeats, name, *workload.new_files(files))[1:]
        want = _in_its_order(workload.answer(name, 1), workload.sources) * (files * workload.events / workload.distinct)
        got = runs[0, 2:]
        assert np.abs(got - want)[:-1].sum() <= 1e-3 * np.abs(want[:-1]).sum() and np.isclose(
            got[-1], want[-1], 1e-3
        ), name
        seconds, cpu_seconds = map(statistics.median, runs[:, :2].T.tolist())
        return Pass(seconds, files * workload.events, cpu_seconds)
