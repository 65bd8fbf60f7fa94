"""vector, coffea and users' own behaviours are traced."""

import itertools

import awkward as ak
import hist
import numpy as np
import pytest

import distrag
from tests.helpers.compare import assert_same
from tests.helpers.samples import assert_fuses, sample
from tests.helpers.scenarios import assert_same_call, flat, reasons_for_pauses

vector = pytest.importorskip("vector")
vector.register_awkward()

SYSTEMS = [
    (*a, b, c) for a, b, c in itertools.product([("x", "y"), ("rho", "phi")], ["z", "theta", "eta"], ["t", "tau"])
]


def vectors(system, seed):
    rng = np.random.default_rng(seed)
    x, y, z = (ak.unflatten(rng.normal(0, 20, 9), [2, 0, 4, 3]) for _ in "xyz")
    start = ak.zip({"x": x, "y": y, "z": z, "tau": abs(x) / 4 + 1}, with_name="Momentum4D")
    return ak.zip({name: getattr(start, name) for name in system}, with_name="Momentum4D")


@pytest.mark.parametrize(("first", "second"), list(zip(SYSTEMS, SYSTEMS[5:] + SYSTEMS[:5], strict=True)), ids="-".join)
def test_vector(first, second):
    def function(a, b):
        names = "px py pz energy pt phi eta theta mass p rapidity beta gamma Et Mt".split()
        return {
            **{name: getattr(a, name) for name in names},
            "sum": a + b,
            "difference": a - b,
            "scaled": -a * 2.5,
            "deltaR": a.deltaR(b),
            "dot": a.dot(b),
            "boosted": a.boost_p4(b),
            "at_rest": a.boostCM_of(a + b).energy,
            "rotated": a.rotateZ(0.3).rotateX(b.phi),
            "cross": a.to_Vector3D().cross(b.to_Vector3D()),
            "converted": a.to_rhophietatau(),
            "equal": a == b,
            "close": a.isclose(a),
            "length": abs(a),
            "total": ak.sum(a, axis=1),
            "leading_pair": (ak.firsts(a) + ak.firsts(b[:, 1:])).mass,
        }

    got = assert_fuses(function, vectors(first, 1), vectors(second, 2))
    assert isinstance(got["sum"], vector.backends.awkward.MomentumArray4D)


BEHAVIOR = {}


@ak.mixin_class(BEHAVIOR)
class Track:
    @property
    def signed_pt(self):
        return self.pt * self.q

    def is_within(self, limit=1.0):
        return abs(self.eta) < limit

    @ak.mixin_class_method(np.add, {"Track"})
    def merged(self, other):
        fields = {"pt": self.pt + other.pt, "eta": (self.eta + other.eta) / 2, "q": self.q + other.q}
        return ak.zip(fields, with_name="Track", behavior=self.behavior)

    @property
    def doubled_by_hand(self):
        def double(layout, **_):
            return ak.contents.NumpyArray(layout.data * 2) if layout.is_numpy else None

        return ak.Array(ak.transform(double, self.pt.layout, highlevel=False))


def tracks():
    return ak.with_name(sample().jets, "Track", behavior=BEHAVIOR)


def test_vectors_constructor_needs_only_the_type():
    def function(x):
        return vector.Array(ak.zip({"x": x, "y": x})).x, x.type, x[x > 2].type

    assert_same_call(function, flat)
    assert reasons_for_pauses() == ["len()"]


def test_a_users_mixin():
    got = assert_fuses(lambda t: {"kept": t[t.is_within(limit=2)], "sum": (t + ak.firsts(t)).signed_pt}, tracks())
    assert_same(tracks()[tracks().is_within(2)].signed_pt, got["kept"].signed_pt)


def test_records_of_two_kinds_in_one_list_are_added():
    def function(t):
        mixed = ak.concatenate([t, ak.with_field(t[:, 1:], t.pt[:, 1:] > 0, "is_other")], axis=1)
        first, second = ak.unzip(ak.combinations(mixed, 2))
        return (first + second).signed_pt

    assert_fuses(function, tracks())


def test_a_behaviour_that_needs_the_layout_pauses():
    def function(t):
        return ak.sum(t[t.q > 0].doubled_by_hand, axis=1)

    assert_fuses(function, tracks())
    assert [pause.reason for pause in distrag.report().pauses] == ["its layout is used"]


def nano(data, **options):
    nanoevents = pytest.importorskip("coffea.nanoevents")
    source = {str(data / "nano_dy.root"): "Events"}
    # Describing all 1,500 branches would take most of each test's time.
    few = "run luminosityBlock event genWeight MET_* nJet Jet_* nMuon Muon_* nGenPart GenPart_*".split()
    options["uproot_options" if options["mode"] == "dask" else "iteritems_options"] = {"filter_name": few}
    return nanoevents.NanoEventsFactory.from_root(source, schemaclass=nanoevents.NanoAODSchema, **options).events()


def nano_methods(events):
    muons, jets, generated = events.Muon[events.Muon.pt > 10], events.Jet, events.GenPart
    nearest, distance = jets.nearest(muons, return_metric=True, threshold=2.0)
    return {
        "table": jets.metric_table(muons),
        "nearest": nearest.pt,
        "distance": distance,
        "to_generated": muons.delta_r(muons.matched_gen),
        "jet": muons.matched_jet.pt,
        "grandparent": generated.parent.parent.pdgId,
        "children": generated[generated.hasFlags("isLastCopy")].children.pdgId,
        "total": muons.sum().energy,
        "pair": ak.sum(ak.combinations(muons, 2)["0"].charge),
    }


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("mode", ["dask", "virtual", "eager"])
def test_nanoevents_methods(data, mode):
    want = nano_methods(nano(data, mode="eager"))
    if mode == "dask":
        (got,) = distrag.compute(nano_methods(nano(data, mode="dask", steps_per_file=3)), fallback="raise")
    else:
        got = distrag.fuse(nano_methods, fallback="raise")(nano(data, mode=mode))
    assert_same(want, got)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_processor_on_virtual_arrays_loads_only_its_columns(data):
    tools = pytest.importorskip("coffea.analysis_tools")

    def process(events):
        selection, weights = tools.PackedSelection(), tools.Weights(len(events))
        selection.add("muon", ak.firsts(events.Muon.pt) > 20)
        selection.add("jets", ak.sum(events.Jet.pt > 30, axis=1) < 3)
        weights.add("generator", events.genWeight, weightUp=events.genWeight * 1.1)
        weights.add("luminosity", np.full(len(events), 0.5))
        cut = selection.all("muon", "jets")
        met = hist.Hist.new.StrCat([], growth=True).Reg(5, 0, 100).Weight()
        for variation in (None, "generatorUp", "generatorDown"):
            met.fill(variation or "nominal", events.MET.pt[cut], weight=weights.weight(variation)[cut])
        return {"met": met, "passed": ak.sum(cut)}

    loaded = []
    got = distrag.fuse(process, fallback="raise")(nano(data, mode="virtual", access_log=loaded))
    assert_same(process(nano(data, mode="eager")), got)
    assert {getattr(x, "branch", x) for x in loaded} == {"nMuon", "Muon_pt", "nJet", "Jet_pt", "genWeight", "MET_pt"}
