"""The files and the processors of workloads/, under $DISTRAG_SHARED or ../shared, and coffea's answers for them."""

import importlib
import pickle
from functools import partial

import hist
import numpy as np
from coffea import processor
from coffea.nanoevents import NanoAODSchema

from benchmarks.decoding import copies_of, workload
from benchmarks.jobs.rdataframe import uncorrected

DATASETS = 8


def assert_multiple(got, want, factor, where="result"):
    """A value on a bin's edge may move to the next bin."""
    if isinstance(want, dict):
        assert got.keys() == want.keys(), where
        for key in want:
            assert_multiple(got[key], want[key], factor, f"{where}[{key!r}]")
    elif isinstance(want, hist.Hist):
        a, b = got.values(flow=True), want.values(flow=True)
        for k, axis in enumerate(want.axes):
            a = np.take(a, got.axes[k].index(list(axis)), k) if axis.traits.growth else a
        assert np.abs(a - factor * b).sum() <= 1e-3 * factor * np.abs(b).sum(), where
    else:
        np.testing.assert_allclose(got, factor * want, rtol=1e-4, err_msg=where)


class Workload:
    """Each file is a copy of the first with a UUID of its own, and repeats its first `distinct` events.

    So coffea's result for those events, once in each dataset, tells the result of any job.
    """

    def __init__(self, folder, events):
        self._nanoaod, self._module = workload(), importlib.import_module("processors")
        self.folder, self.events, self.distinct = folder, events, min(events, self._nanoaod.DISTINCT_EVENTS)
        if events % self.distinct:
            raise SystemExit(f"a file's events must be a multiple of {self.distinct:,}, or fewer")
        self.names, self.sources = list(self._module.PROCESSORS), self._module.SOURCES
        self.processors = {
            **self._module.PROCESSORS,
            "uncorrected_top_pairs": lambda: uncorrected(self._module.TopPairs(), self.sources),
        }

    def comparable(self, result):
        return result

    def new_files(self, count):
        """No process has seen them."""
        (first,) = self._nanoaod.write_files(self.folder, 1, "lzma", self.events)
        return self._nanoaod.renewed(copies_of(first, count))

    def fileset(self, paths):
        return self._module.fileset(paths, DATASETS)

    def answer(self, name, datasets):
        kept = self.folder / f"coffea-{name}-{self.distinct}-{datasets}.pickle"
        if not kept.exists():
            executor = processor.IterativeExecutor(status=False)
            run = processor.Runner(executor, schema=NanoAODSchema, chunksize=self.distinct, maxchunks=1)
            fileset = self.fileset(self.new_files(1) * datasets)
            kept.write_bytes(pickle.dumps(run(fileset, self.processors[name](), treename="Events")))
        return pickle.loads(kept.read_bytes())

    def check(self, name, result, files, datasets=DATASETS):
        datasets = min(datasets, files)
        if files % datasets:
            raise SystemExit(f"{files} files cannot be dealt out evenly to {datasets} datasets")
        got, want = self.comparable(result), self.comparable(self.answer(name, datasets))
        assert_multiple(got, want, files // datasets * self.events // self.distinct, name)


class GrandChallenge(Workload):
    """The Analysis Grand Challenge's processor on the same files, without its trained model and with it."""

    def __init__(self, folder, events):
        super().__init__(folder, events)
        self._agc = importlib.import_module("benchmarks.jobs.grand_challenge")
        self.processors = {"agc": partial(self._agc.analysis, False), "agc_model": partial(self._agc.analysis, True)}
        self.names = list(self.processors)

    def comparable(self, result):
        return self._agc.repeatable(result)

    def fileset(self, paths):
        fileset = super().fileset(paths)
        for number, dataset in enumerate(fileset.values()):
            dataset["metadata"] |= self._agc.metadata(number)
        return fileset
