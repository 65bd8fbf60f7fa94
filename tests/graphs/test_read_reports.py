"""uproot's report of the partitions that could not be read, when distrag reads them."""

import awkward as ak
import dask
import pytest
import uproot
from coffea.dataset_tools import apply_to_fileset, get_failed_steps_for_fileset
from coffea.nanoevents import BaseSchema

import distrag
from tests.helpers import files


def test_apply_to_fileset_reports_the_steps_that_failed(tmp_path, monkeypatch):
    paths, events = files.write_several(tmp_path, [200, 200, 200])
    start, stop = files.basket_payload(paths[1], "Jet_pt", 1)
    files.overwrite(paths[1], start, bytes(stop - start))
    about = {"object_path": "Events", "steps": [[0, 100], [100, 200]]}
    fileset = {"a": {"files": dict.fromkeys(paths, about), "metadata": {}}}
    options = {"schemaclass": BaseSchema, "uproot_options": {"allow_read_errors_with_report": True}}
    with distrag.enable(fallback="raise"):
        lazy = apply_to_fileset(lambda x: ak.sum(x.Jet_pt > 40), fileset, **options)
        (tmp_path / "part0.root").unlink()
        monkeypatch.setattr(uproot._dask.UprootReadMixin, "read_tree", None)
        got, reports = dask.compute(*lazy)
    assert got == {"a": ak.sum(events.Jet_pt[200:300] > 40) + ak.sum(events.Jet_pt[400:] > 40)}
    assert reports["a"].exception.tolist() == ["FileNotFoundError"] * 2 + [None, "OSError", None, None]
    failed = get_failed_steps_for_fileset(fileset, reports)["a"]["files"]
    assert {name: own["steps"] for name, own in failed.items()} == {paths[0]: about["steps"], paths[1]: [[100, 200]]}


def test_only_the_errors_that_were_named_are_reported(tmp_path):
    paths, events = files.write_several(tmp_path, [20])
    names = {paths[0]: "Events", str(tmp_path / "other.root"): "Events"}
    uproot.recreate(tmp_path / "other.root").close()
    with distrag.enable():
        lazy, report = uproot.dask(names, open_files=False, allow_read_errors_with_report=(uproot.KeyInFileError,))
        got, report = dask.compute(ak.sum(lazy.row), report)
        assert got == ak.sum(events.row) and report.exception.tolist() == [None, "KeyInFileError"]
        with pytest.raises(uproot.KeyInFileError):
            ak.sum(uproot.dask(names, open_files=False, allow_read_errors_with_report=True)[0].row).compute()
