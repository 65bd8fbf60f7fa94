"""`Runner` against coffea's own."""

import concurrent.futures
import json
import operator
import shutil

import awkward as ak
import correctionlib
import hist
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import uproot
from coffea import processor
from coffea.nanoevents import BaseSchema, NanoAODSchema

import distrag
from distrag.engine.jobs.functions import PickledFunction
from tests.helpers import files
from tests.helpers.compare import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:Performed attempt")


class Spectrum(processor.ProcessorABC):
    def __init__(self):
        self.spectrum = hist.Hist.new.Reg(20, 0, 200).Weight()

    def process(self, events):
        about, pt = events.metadata, events.Jet_pt[events.passed]
        self.spectrum.fill(ak.flatten(pt), weight=about.get("xsec", 1.0))
        rows = processor.column_accumulator(ak.to_numpy(events.row))
        return {about["dataset"]: {"spectrum": self.spectrum, "count": len(events), "rows": rows}}

    def postprocess(self, accumulator):
        return {name: {**own, "rows": np.sort(own["rows"].value)} for name, own in accumulator.items()}


def borders(events):
    return [tuple(sorted(events.metadata.items()))]


@pytest.fixture
def fileset(tmp_path):
    paths, _ = files.write_several(tmp_path, [250, 0, 130, 300, 40])
    return {"a": {"files": paths[:4], "metadata": {"xsec": 2.5}}, "b": paths[4:]}


def both(executor=processor.IterativeExecutor, **options):
    return [
        kind(executor(status=False), **{"schema": BaseSchema, "metadata_cache": {}, **options})
        for kind in (processor.Runner, distrag.Runner)
    ]


def described(events):
    return {events.metadata["dataset"]: [events.layout.parameter("__doc__"), events.attrs["@form"]["contents"]]}


@pytest.mark.parametrize("kinds", [{}, {"label": "string"}])
def test_each_dataset_has_its_own_doc_strings_and_coffeas_types(tmp_path, kinds):
    """The meaning of a generator's weights stands only in their branch's title."""
    kinds = {"weights": "var * float32", "pass": "bool", "grid": "2 * 3 * uint16", "pairs": "var * 2 * int64", **kinds}
    rows = {"weights": [[1.0]], "pass": [True], "grid": np.ones((1, 2, 3)), "label": ["x"]}
    rows["pairs"] = ak.unflatten(np.ones((1, 2), np.int64), 1)[ak.Array([[True]])]
    fileset = {}
    for name, (title, weights) in {"a": ("Events", "f"), "b": ("Events", "g"), "c": ("Others", "g")}.items():
        fileset[name] = [str(path := tmp_path / f"{name}.root")]
        with uproot.recreate(path, compression=None) as file:
            file.mktree("Events", kinds, title).extend({key: rows[key] for key in kinds})
        path.write_bytes(path.read_bytes().replace(b"[nweights]/F", b"[nweights]/" + weights.encode()))
    want, got = (run(fileset, described, treename="Events") for run in both())
    assert got == want and want["a"] != want["b"] != want["c"]


def test_results_and_metrics_are_coffeas(fileset, tmp_path):
    (tmp_path / "fileset.json").write_text(json.dumps(fileset))
    given = str(tmp_path / "fileset.json")
    (want, wanted), (got, metrics) = (run(given, Spectrum(), treename="Events") for run in both(savemetrics=True))
    assert_same(want, got)
    assert metrics.keys() == wanted.keys() and metrics["entries"] == distrag.report().events == 720
    assert sorted(metrics["columns"]) == sorted(wanted["columns"])
    assert metrics["chunks"] == 3 and metrics["bytesread"] == distrag.report().bytes_read


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"chunksize": 90},
        {"chunksize": 150, "align_clusters": True},
        {"maxchunks": 2},
        {"maxchunks": 4, "chunksize": 99},
    ],
)
def test_chunks_and_their_metadata_are_coffeas(fileset, options):
    want, got = (run.run(fileset, borders, treename="Events") for run in both(**options))
    assert got == want


def test_the_default_chunksize_counts_if_it_is_given(fileset):
    assert both(chunksize=100_000)[1](fileset, lambda x: [len(x)], treename="Events") == [250, 0, 130, 300, 40]
    assert both()[1](fileset, lambda x: [len(x)], treename="Events") == [250, 430, 40]


def test_preprocessed_chunks_and_parquet(tmp_path):
    paths, _ = files.write_several(tmp_path, [50, 70], "parquet", cluster=1000)
    coffeas, ours = both(format="parquet", chunksize=30)
    chunks = list(ours.preprocess({"a": paths}, treename="Events"))
    assert ours(chunks[1:], borders) == coffeas(chunks[1:], borders)
    assert_same(coffeas(chunks, Spectrum()), ours({"a": paths}, Spectrum(), treename="Events"))


def test_parquet_lists_that_are_declared_to_have_nulls(tmp_path):
    def lists(events):
        return [repr(events.to_list())]

    columns = {"whole": [[1, 2], [3], []], "items": [[1.0, None], [], [3.0]], "lists": [[1.5], None, [2.5, 3.0]]}
    pq.write_table(pa.table(columns), path := str(tmp_path / "events.parquet"))
    want, got = (runner({"a": [path]}, lists, treename="Events") for runner in both(format="parquet"))
    assert got == want


@pytest.mark.parametrize("name", ["nano_dy.root", "nano_dy.parquet"])
def test_nanoaod_with_cross_references_in_joined_files(data, name):
    def references(events):
        muons = events.Muon[events.Muon.pt > 10]
        columns = [muons.matched_jet.pt, muons.matched_gen.parent.pdgId, events.HLT.IsoMu24]
        columns += [events.Jet.matched_muons.pt, events.Photon.mass]
        return {"version": {events.metadata["version"]}, **{k: x.tolist() for k, x in enumerate(columns)}}

    fileset = {"a": [str(data / name)] * 3}
    coffeas, ours = both(schema=NanoAODSchema, format="parquet" if "parquet" in name else "root", savemetrics=True)
    want = coffeas({"a": fileset["a"][:1]}, references, treename="Events")[0]
    got, metrics = ours(fileset, references, treename="Events")
    assert got == {key: value if key == "version" else value * 3 for key, value in want.items()}
    assert metrics["chunks"] == 2


def test_a_schema_is_built_once_unless_it_reads_the_metadata(fileset):
    class Counted(BaseSchema):
        built = 0

        def __init__(self, base_form):
            super().__init__(base_form)
            Counted.built += 1

    class Named(BaseSchema):
        def __init__(self, base_form):
            super().__init__(base_form)
            self._form["parameters"]["name"] = base_form["parameters"]["metadata"]["dataset"]

    assert both(schema=Counted, chunksize=50)[1](fileset, len, treename="Events") == 720 and Counted.built == 1
    got = distrag.run(lambda x: {x.layout.parameter("name")}, fileset, schema=Named)
    assert got == {"a": {"a"}, "b": {"b"}}


def test_only_correction_tables_are_shared_between_calls(data):
    corrections = correctionlib.CorrectionSet.from_file(str(data / "testSF2d.corr.json.gz"))
    pickled = PickledFunction({"tables": corrections, "state": []})
    first, second = pickled.copy(), pickled.copy()
    assert first["tables"] is second["tables"] and first["state"] is not second["state"]


def test_a_job_resumes_from_checkpoints_and_from_coffeas(fileset, tmp_path):
    def counting(events):
        if events.metadata["dataset"] == "b" and not (tmp_path / "mended").exists():
            raise KeyError("not yet")
        with open(tmp_path / "calls", "a") as log:
            log.write(".")
        return events.row.tolist()

    for first in (0, 1):
        runners = both(chunksize=100, checkpointer=processor.SimpleCheckpointer(str(tmp_path / f"kept{first}")))
        (tmp_path / "mended").unlink(missing_ok=True)
        with pytest.raises(Exception, match=r"Failed processing file: WorkItem\(dataset='b'.*part4.*not yet") as caught:
            runners[first](fileset, counting, treename="Events")
        assert isinstance(caught.value.__cause__, KeyError)
        (tmp_path / "mended").touch()
        (tmp_path / "calls").unlink()
        rows = runners[1](fileset, counting, treename="Events")
        assert len(rows) == 720 and rows == sorted(set(rows)) and (tmp_path / "calls").read_text() == "."


def test_a_retry_starts_afresh(fileset, tmp_path):
    class Flaky(Spectrum):
        def process(self, events):
            result = super().process(events)
            if not (tmp_path / "failed").exists():
                (tmp_path / "failed").touch()
                raise RuntimeError("once")
            return result

    coffeas, ours = both()
    assert_same(coffeas(fileset, Spectrum(), treename="Events"), ours(fileset, Flaky(), treename="Events"))


@pytest.mark.parametrize("options", [{}, {"maxchunks": 2}])
def test_bad_files_are_skipped_as_in_coffea_and_can_be_run_again(fileset, tmp_path, options):
    fileset["a"]["files"].insert(1, late := str(tmp_path / "late.root"))
    with pytest.raises(FileNotFoundError, match=r"late\.root"):
        both(**options)[1](fileset, Spectrum(), treename="Events")
    runners = both(skipbadfiles=True, **options)
    with pytest.warns(UserWarning, match=r"late\.root") as caught:
        assert_same(*[run(fileset, Spectrum(), treename="Events") for run in runners])
    assert [each.filename for each in caught if "report().skipped" in str(each.message)] == [__file__]
    (skipped,) = distrag.report().skipped
    shutil.copy(fileset["b"][0], late)
    again = runners[1]([skipped], lambda x: [(x.metadata["dataset"], x.metadata["xsec"], len(x))])
    assert again == [("a", 2.5, 40)]


def test_the_errors_that_skipbadfiles_names_are_coffeas(fileset):
    def picky(events):
        if ak.any(events.row == 2_000_000):
            raise OSError("the user's")
        return len(events)

    for run in both(skipbadfiles=True):
        with pytest.raises(processor.executor.UprootMissTreeError):
            run(fileset, len, treename="Other")
        with pytest.warns(UserWarning, match="the user's"):
            assert run(fileset, picky, treename="Events") == 590
        with pytest.raises(ValueError, match="should not be None"):
            run(fileset, lambda _: None, treename="Events")
    for run in both(skipbadfiles=True, use_result_type=True):
        assert run(fileset, len, treename="Events").unwrap() == 720
        assert isinstance(run(fileset, picky, treename="Events").exception.__cause__, OSError)


def test_local_workers(fileset):
    def failing(events):
        return 1 // (len(events) - 40) * 0 + len(events)

    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        ours = distrag.Runner(processor.FuturesExecutor(pool=threads), schema=BaseSchema)
        assert_same(both()[0](fileset, Spectrum(), treename="Events"), ours(fileset, Spectrum(), treename="Events"))
    ours = distrag.Runner(processor.FuturesExecutor(recoverable=True), schema=BaseSchema)
    with pytest.raises(Exception, match="Failed processing file") as caught:
        ours(fileset, failing, treename="Events")
    assert isinstance(caught.value.__cause__, ZeroDivisionError) and caught.value.partial_output == 680
    assert list(distrag.report().workers) != ["this process"]


def test_what_is_refused(fileset):
    with pytest.raises(TypeError, match="not a ExecutorBase"):
        distrag.Runner(processor.executor.ExecutorBase())
    with pytest.raises(ValueError, match="use_dataframes"):
        distrag.Runner(processor.DaskExecutor(use_dataframes=True))
    with pytest.raises(ValueError, match="Reserved word"):
        both()[1]({"a": {"files": [], "metadata": {"filename": 1}}}, operator.neg, treename="Events")


def test_nanoevents_that_are_returned_join_and_random_numbers_ignore_the_chunks(fileset):
    def chosen(events):
        return {"events": events[events.met > 90], "random": distrag.random(events.met, "normal", seed=3)}

    joined, cut = (distrag.run(chosen, fileset, schema=BaseSchema, step_size=size)["a"] for size in (None, 70))
    assert joined["random"].tolist() == cut["random"].tolist() and len(set(cut["random"].tolist())) == 680
    assert joined["events"].tolist() == cut["events"].tolist() and ak.all(cut["events"].met > 90)
    assert cut["events"].metadata == {"dataset": "a", "treename": "Events", "xsec": 2.5}
