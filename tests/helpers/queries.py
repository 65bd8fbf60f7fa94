"""Queries that several tests run."""

import awkward as ak
import dask
import dask_awkward as dak
import hist

from tests.helpers.samples import filled


def query(events):
    central = events.Jet_pt[abs(events.Jet_eta) < 1]
    return {
        "pt": filled(ak.flatten(central), isinstance(events, dak.Array)),
        "rows": ak.sum(events.row),
        "muons": ak.sum(ak.num(events.Muon_charge)[events.passed]),
    }


def computed(results):
    return dask.compute(results)[0]


def on_long_lists(x):
    kept = x[x > 0]
    return {
        "reduced": ak.zip([f(x, axis=1) for f in (ak.sum, ak.min, ak.max, ak.argmin, ak.argmax, ak.mean, ak.var)]),
        "tests": ak.zip([ak.any(x > 249, axis=1), ak.all(x > -249, axis=1), ak.firsts(kept), ak.argmax(kept, axis=1)]),
        "kept": kept,
        "centred": x - ak.max(x, axis=1),
        "every_third": kept[:, ::-3],
        "order": ak.argsort(x),
        "runs": ak.run_lengths(x > 0),
        "flat": ak.flatten(kept),
        "total": ak.sum(kept),
        "histogram": hist.Hist.new.Reg(10, 0, 250).Int64().fill(ak.flatten(x)),
    }
