"""A warning names the user's line."""

import shutil
import warnings

import awkward as ak
import dask_awkward as dak
import pytest

import distrag
from distrag.warning import warn
from tests.helpers.files import write_several


def copied(array):
    return ak.transform(lambda layout, **_: None, array)


def total(events):
    return ak.sum(events.met)


def test_every_way_in_names_the_users_line(tmp_path, monkeypatch):
    # As dask-cuda's import hook leaves it after a failed import.
    plain = warnings.warn
    monkeypatch.setattr(warnings, "warn", lambda *given, stacklevel=1, **_: plain(*given[:2], stacklevel + 4))
    (path,), _ = write_several(tmp_path, [20])
    shutil.copy(path, f"{path}.1")
    array = ak.Array([[1, 2], [3]])

    def in_a_graph():
        with distrag.enable(fallback="warn"):
            distrag.compute(dak.from_awkward(array, 1).map_partitions(copied) + 1, scheduler="sync")

    calls = [
        ("not fused", lambda: distrag.fuse(copied, fallback="warn")(array)),
        ("not fused", in_a_graph),
        ("look like copies", lambda: distrag.run(total, tmp_path, "Events")),
        ("look like copies", lambda: distrag.read(tmp_path, "Events")),
    ]
    for text, call in calls:
        with pytest.warns(UserWarning, match=text) as caught:
            call()
        assert {each.filename for each in caught if text in str(each.message)} == {__file__}


def test_a_line_warns_once():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(2):
            warn("again")
    assert len(caught) == 1
