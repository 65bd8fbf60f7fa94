"""coffea's dense lookups, b-tagging scale factors and luminosity masks, against coffea itself."""

import json
import pickle
import subprocess
import sys

import awkward as ak
import numpy as np
import pytest

import distrag
from tests.helpers.generators.lookups import assert_alike, assert_as_coffea, both_modes, computed, in_lists, near

pytest.importorskip("coffea")

from coffea.btag_tools import BTagScaleFactor
from coffea.lookup_tools.dense_evaluated_lookup import dense_evaluated_lookup
from coffea.lookup_tools.dense_lookup import dense_lookup
from coffea.lumi_tools import LumiMask

X, Y = np.array([-2.4, -0.9, 0, 0, 0.1, 2.4]), np.array([20, 30.1, 50, 1000], np.float32)


@pytest.fixture(scope="module")
def items():
    rng = np.random.default_rng(1)
    columns = {"x": near(X, rng), "wide": near(X, rng, dtype=np.float64), "y": near(Y, rng)}
    return in_lists(columns | {"k": rng.integers(-2, 8, 2_000, np.int32), "tag": near([0, 0.3, 1], rng)}, rng)


@both_modes
def test_dense_lookups(mode, items):
    rng = np.random.default_rng(2)
    line, plane = dense_lookup(rng.random(5), X), dense_lookup(rng.random((5, 3), np.float32), (X, Y))
    cube = dense_lookup(rng.integers(0, 99, (5, 3, 4)), [X.astype(np.float32), Y.astype(">f4"), np.arange(5)])
    flags, pairs = dense_lookup(rng.random(3) < 0.5, (Y,)), dense_lookup(rng.random((5, 2)), X)
    short, open_ended = dense_lookup(rng.random(2), X), dense_lookup(rng.random(2), np.array([-np.inf, 0, np.inf]))

    def looked_up(e):
        return {
            "line": line(e.x),
            "plane": plane(e.wide, e.y),
            "cube": cube(e.wide, e.y, e.k),
            "a number": cube(0.1, e.y, 2),
            "flags": flags(e.y),
            "pairs": pairs(e.x),
            "fewer values than bins": short(e.x),
            "infinite edges": open_ended(e.x),
            "broadcast": plane(e.x, ak.sum(e.k, axis=1)),
            "missing": plane(ak.firsts(e.x), ak.firsts(e.y[e.k > 2])),
        }

    assert_as_coffea(mode, looked_up, items, rtol=0)


def test_tables_are_read_at_each_call_and_equal_ones_share_a_routine(items, monkeypatch):
    from distrag.trace.libraries.lookups.grids import NumberGrid

    def twice(table, e):
        before = table(e.x)
        table._values[1] += 1
        return {"before": before, "after": table(e.x)}

    pickled, fused = pickle.dumps(dense_lookup(np.arange(5.0), X)), distrag.fuse(twice, fallback="raise")
    want = twice(pickle.loads(pickled), items)
    assert_alike(want, fused(pickle.loads(pickled), items))
    monkeypatch.delattr(NumberGrid, "value")
    assert_alike(want, fused(pickle.loads(pickled), items))


def test_lookups_that_cannot_be_fused_run_in_coffea(items):
    class Doubled(dense_lookup):
        def _evaluate(self, *args, **kwargs):
            return 2 * super()._evaluate(*args)

    class Shifted(dense_lookup):
        def __call__(self, x):
            return super().__call__(x + 1)

    for table, reason in [
        (Shifted(np.arange(5.0), X[::-1]), "ascending"),
        (dense_lookup(np.arange(5.0), X[::-1]), "ascending"),
        (Doubled(np.arange(5.0), X), "transform"),
        (dense_evaluated_lookup(np.array(["max(x, 1)"] * 5), X, (0,)), "formulas"),
    ]:
        with pytest.warns(distrag.FallbackWarning, match=reason):
            got = distrag.fuse(table, fallback="warn")(items.x[:20])
        assert_alike(table(items.x[:20]), got)
    with pytest.raises(ValueError, match="Insufficient arguments"):
        distrag.fuse(dense_lookup(np.zeros((5, 3)), (X, Y)))(items.x)


def test_a_tool_that_the_function_imports_itself_is_fused_at_the_first_call():
    script = """
import awkward as ak, numpy as np, distrag

def looked_up(x):
    from coffea.lookup_tools.dense_lookup import dense_lookup

    return dense_lookup(np.array([5, 7]), np.arange(3))(x)

assert distrag.fuse(looked_up, fallback="raise")(ak.Array([[0.5, 9], []])).tolist() == [[5, 7], []]
assert not distrag.report().pauses
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_evaluated_lookups(items):
    texts = np.array([["1.5", "0.9+0.1*log(x)", "0.8+0.2*log(x)"], ["-x**2/3", "sqrt(+x)", "2/(x-25)"]])
    table = dense_evaluated_lookup(texts, (Y, np.array([-1.0, 0, 1])), (0,))
    for mode in ("fuse", "graph"):
        assert_as_coffea(mode, lambda e: table(e.y * np.float64(1), e.x), items)
    dividing = dense_evaluated_lookup(np.array(["1.0", "2/(x-25)"]), np.array([0.0, 20, 30]), (0,))
    for function in (dividing, distrag.fuse(dividing, fallback="raise")):
        with pytest.raises(ZeroDivisionError):
            function(ak.Array([1.0, 25.0]))


@pytest.fixture(scope="module")
def btag_file(tmp_path_factory):
    lines = [
        "Tagger;OperatingPoint, measurementType, sysType, jetFlavor, etaMin, etaMax, ptMin, ptMax, discrMin, discrMax, "
        "formula",
        '1, comb, central, 0, -2.4, 2.4, 20, 1000, 0, 1, "0.9*((1.+(0.03*x))/(1.+(0.02*x)))"',
        '1, comb, central, 1, -2.4, 2.4, 20, 50, 0, 1, "0.8*((1.+(0.01*x))/(1.+(0.04*x)))"',
        '1, comb, central, 1, -2.4, 2.4, 50, 1000, 0, 1, "0.95"',
        '1, incl, central, 2, 0, 2.4, 20, 1000, 0, 1, "1.1+-0.01*log(x+19)+9/sqrt(x)"',
        '1, comb, up, 0, 0, 2.4, 20, 1000, 0, 1, "1.25"',
        '1, incl, up, 2, 0, 2.4, 20, 1000, 0, 1, "1+0.001*x"',
        *[
            f'3, fit, central, {flavour}, 0, 2.4, 20, 1000, {low}, {high}, "{flavour + low}+0.3*x*x"'
            for flavour in range(3)
            for low, high in ((0, 0.3), (0.3, 1))
        ],
    ]
    path = tmp_path_factory.mktemp("btag") / "tagger.csv"
    path.write_text("\n".join(lines))
    return str(path)


@both_modes
def test_b_tagging_scale_factors(mode, items, btag_file):
    medium, reshaping = BTagScaleFactor(btag_file, "medium"), BTagScaleFactor(btag_file, "reshape", "fit,fit,fit")

    def factors(e):
        return {
            "central": medium.eval("central", e.k, e.x, e.y),
            "ignored": medium("up", e.k, e.x, e.y, ignore_missing=True),
            "covered": medium("up", e.k[e.k != 4], e.x[e.k != 4], e.y[e.k != 4]),
            "reshaped": reshaping.eval("central", e.k, abs(e.x), e.y, e.tag),
        }

    assert_as_coffea(mode, factors, items, rtol=1e-12)
    with pytest.raises(ValueError, match="No correction was available"):
        computed(mode, lambda e: medium("up", e.k, e.x, e.y), items)


@both_modes
def test_luminosity_masks(mode, tmp_path):
    last = 2**32 - 1
    ranges = {7: [[1, 3], [4, 4], [9, 12]], 8: [[2, last]], 3: [], 5: [[9, 11], [2, 5], [4, 7]], 4: [[0, 5], [8, 9]]}
    (tmp_path / "golden.json").write_text(json.dumps(ranges | {last: [[3, last]]}))
    mask = LumiMask(str(tmp_path / "golden.json"))
    runs, blocks = np.meshgrid([*range(11), last, -1, 2**32 + 7], [*range(15), last - 1, last, -1])
    events = ak.zip({"run": runs.ravel(), "block": blocks.ravel()})
    assert 0 < ak.sum(mask(events.run, events.block)) < len(events)
    assert_as_coffea(mode, lambda e: mask(e.run, e.block), events)
