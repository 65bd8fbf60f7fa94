"""TTrees that ROOT wrote, in each of its ways."""

import shutil

import awkward as ak
import dask
import numpy as np
import pytest
import uproot
from uproot.interpretation.custom import CustomInterpretation

import distrag
from distrag.partition.formats import ttree
from distrag.partition.formats.host_baskets import Basket
from tests.helpers import files
from tests.helpers.written import FOLDER, TREES, tree_row

ROWS = [tree_row(i) for i in range(300)]


@pytest.fixture(autouse=True)
def enabled():
    with distrag.enable(), dask.config.set(scheduler="sync"):
        yield


@pytest.mark.parametrize("step", [None, 130])
@pytest.mark.parametrize("name", TREES)
def test_every_branch_has_the_rows_that_were_filled(name, step):
    assert distrag.read(FOLDER / name, step_size=step).compute().tolist() == ROWS


@pytest.mark.parametrize("name", TREES[1::2] + TREES[4:])
def test_without_a_compiler(name, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert distrag.read(FOLDER / name).compute(optimize_graph=False).tolist() == ROWS


def test_files_of_every_kind_in_one_load():
    events = distrag.read([FOLDER / name for name in TREES])
    assert events.npartitions == 1
    assert events[["x", "floats"]].compute().tolist() == [{"x": r["x"], "floats": r["floats"]} for r in ROWS] * 5


def test_leaf_lists_keep_their_arrays_types():
    events = distrag.read(FOLDER / "tree_lzma.root")
    assert str(events.mixed.type.content) == "{d: float64, p: 3 * float32, m: 2 * 2 * int16}"
    assert str(events.counted.type.content) == "{k: int32, y: var * float32}"


def test_a_group_that_uproot_dask_chose_is_read_as_records():
    events = uproot.dask({FOLDER / "tree_offset_map.root": "t"}, filter_name=["b", "floats"])
    assert events.b.compute().tolist() == [{"first": -i, "second": -i} for i in range(300)]


def test_plain_branches_need_nothing_of_uproot(tmp_path, monkeypatch):
    paths, expected = files.write_several(tmp_path, [120, 80])
    monkeypatch.setattr(ttree, "LibraryTree", None)
    files.assert_equal(distrag.read(paths).compute()[expected.fields], expected)


def test_a_branch_that_is_not_there_needs_nothing_of_uproot(tmp_path, monkeypatch):
    arrays = [files.events(10), files.events(10)[["row"]]]
    paths = [files.write(tmp_path / f"{k}.root", array) for k, array in enumerate(arrays)]
    monkeypatch.setattr(ttree, "LibraryTree", None)
    with pytest.raises(ValueError, match=r"1\.root has no column 'met'"):
        distrag.read(paths).met.compute()


def test_a_users_own_interpretation_is_heeded(tmp_path):
    class Doubled(CustomInterpretation):
        @classmethod
        def match_branch(cls, branch, context, simplify):
            return branch.name == "row"

        def awkward_form(self, *_, **__):
            return ak.forms.NumpyForm("int64")

        def basket_array(self, data, *_):
            return 2 * data.view(">i8").astype(np.int64)

        def final_array(self, arrays, start, stop, *_):
            return ak.Array(np.concatenate(list(arrays.values()))[start:stop])

    path = files.write(tmp_path / "a.root", files.events(150))
    uproot.register_interpretation(Doubled)
    try:
        assert distrag.read(path).row.compute().tolist() == list(range(0, 300, 2))
    finally:
        uproot.unregister_interpretation(Doubled)


def test_of_two_branches_with_one_name_the_first_is_read(tmp_path):
    path = tmp_path / "a.root"
    files.write(path, ak.Array({"twin1": [1, 2], "twin2": [0.5, 1.5]}), codec="none")
    path.write_bytes(path.read_bytes().replace(b"twin2", b"twin1"))
    with pytest.warns(UserWarning, match=r"twin1 \(again\): an earlier branch has the same name"):
        assert distrag.read(path).compute().tolist() == [{"twin1": 1}, {"twin1": 2}]


def test_what_uproot_fails_on_is_not_called_damage(monkeypatch):
    events = distrag.read(FOLDER / "tree_lzma.root")
    monkeypatch.setattr(uproot.AsObjects, "basket_array", None)
    with pytest.raises(OSError, match=r"^uproot cannot interpret rows 0 to 300 of 'nested' in .*tree_lzma\.root: "):
        events.nested.compute()


def test_the_bits_of_referenced_objects_lose_their_process_ids():
    referenced, plain = bytes.fromhex("03000010"), bytes.fromhex("03000000")
    data = referenced + b"\0\x10" + plain + referenced + b"\0\0"
    found = Basket(70, 4, data, np.array([0, 10, 10, 16])).without_process_ids()
    assert (found.data, found.starts.tolist()) == (referenced + plain + referenced, [0, 8, 8, 12])


def test_a_branch_whose_baskets_lie_in_another_file():
    path = FOLDER / "tree_elsewhere.root"
    with pytest.warns(UserWarning, match="away: its baskets lie in another file"):
        events = distrag.read(path)
    assert events.compute().tolist() == [{"here": k} for k in range(5)]
    with pytest.raises(ValueError, match="lie in another file"):
        distrag.compute(uproot.dask({path: "t"}).away)


def test_a_type_name_that_uproot_cannot_parse_leaves_out_one_branch(monkeypatch, tmp_path):
    own = uproot.interpretation.identify.interpretation_of

    def failing(branch, *args, **kwargs):
        if branch.name == "floats":
            raise ValueError("invalid C++ type name syntax")
        return own(branch, *args, **kwargs)

    monkeypatch.setattr(uproot.interpretation.identify, "interpretation_of", failing)
    monkeypatch.setenv("CXX", "no-such-compiler")  # so that uproot interprets every branch
    with pytest.warns(UserWarning, match="floats: uproot cannot read it"):
        events = distrag.read(shutil.copy(FOLDER / TREES[0], tmp_path))
    assert "floats" not in events.fields
    assert events.x.compute(optimize_graph=False).tolist() == [row["x"] for row in ROWS]
