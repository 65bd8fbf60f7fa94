"""XGBoost's files: a sound one opens, and a damaged one is refused before XGBoost can crash on it."""

import bz2
import gzip
import json
import lzma

import numpy as np
import pytest

import distrag
from distrag.trace.libraries.models.booster_files import require_sound
from tests.helpers.models import booster, features

xgboost = pytest.importorskip("xgboost")

SMALL = {"rounds": 2, "max_depth": 2}
CLASSES = {"classes": 3, "objective": "multi:softprob"}
KINDS = {
    "plain": SMALL,
    "categories": {**SMALL, "categorical": True},
    "classes": {**SMALL, **CLASSES, "num_parallel_tree": 2},
    "vector leaves": {**SMALL, **CLASSES, "multi_strategy": "multi_output_tree"},
    "pruned": {"tree_method": "exact", "gamma": 5},
    "only leaves": {"gamma": 1e9},
    "dart": {**SMALL, "booster": "dart", "rate_drop": 0.5},
    "linear": {**CLASSES, "booster": "gblinear"},
}


def saved(kind, form):
    return bytes(booster(**KINDS[kind]).save_raw(form))


@pytest.mark.parametrize("form", ["json", "ubj"])
def test_sound_files_give_xgboosts_answers(tmp_path, form):
    rows = features(50, seed=1)
    for kind, parameters in KINDS.items():
        (tmp_path / "model").write_bytes(saved(kind, form))
        wanted = booster(**parameters).predict(xgboost.DMatrix(rows))
        np.testing.assert_array_equal(distrag.model(tmp_path / "model")(*rows.T), wanted, kind)


@pytest.mark.parametrize(("form", "problem"), [("json", "line 1 column"), ("ubj", "ends too early")])
def test_a_file_that_is_cut_anywhere_is_refused(form, problem):
    whole = saved("categories", form)
    for size in range(2, len(whole)):
        with pytest.raises(ValueError, match=problem):
            require_sound(whole[:size])


@pytest.mark.parametrize("suffix", ["", ".gz", ".bz2", ".xz"])
def test_cut_and_foreign_files_are_named(tmp_path, suffix):
    pack = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}[suffix]
    cut = [pack(saved("plain", form))[:-43] for form in ("json", "ubj")]
    for content in (*cut, pack(b'{"corrections": []}'), pack(b'{"learner": 1}'), pack(b"")):
        (tmp_path / f"model{suffix}").write_bytes(content)
        with pytest.raises(ValueError, match=f"model{suffix}' is damaged"):
            distrag.model(tmp_path / f"model{suffix}")


@pytest.mark.parametrize(
    ("kind", "key", "change", "problem"),
    [
        ("plain", "left_children", lambda x: [10**6, *x[1:]], "one that does not exist"),
        ("plain", "left_children", lambda x: [x[0], 0, *x[2:]], "leads to the root"),
        ("plain", "right_children", lambda x: [x[1], *x[1:]], "do not form a tree"),
        ("plain", "parents", lambda x: [*x[:-1], 0], "do not form a tree"),
        ("plain", "parents", lambda x: [*x[:-1], 10**6], "one that does not exist"),
        ("plain", "split_indices", lambda x: [4, *x[1:]], "a feature that does not exist"),
        ("plain", "split_type", lambda x: [1, *x[1:]], "categories do not fit"),
        ("plain", "id", lambda _: 1, "not numbered"),
        ("plain", "tree_info", lambda _: [0, 1], "an output that does not exist"),
        ("plain", "iteration_indptr", lambda _: [0, 9, 2], "rounds do not divide"),
        ("categories", "categories_sizes", lambda x: [10**6, *x[1:]], "categories do not fit"),
        ("categories", "categories", lambda x: [-1, *x[1:]], "categories do not fit"),
        ("vector leaves", "default_left", lambda x: x[1:], "not those of 7 nodes"),
        ("vector leaves", "leaf_weights", lambda x: x[1:], "lacks a value"),
        ("vector leaves", "leaf_weights", None, "XGBoost 3.2 or later"),
        ("dart", "weight_drop", lambda x: x[1:], "weights do not fit its trees"),
        ("linear", "weights", lambda x: x[1:], "weights do not fit its features"),
    ],
)
def test_a_wrong_index_or_length_is_named(tmp_path, kind, key, change, problem):
    owners = []
    whole = json.loads(saved(kind, "json"), object_hook=lambda members: owners.append(members) or members)
    owner = next(members for members in owners if key in members)
    if change:
        owner[key] = change(owner[key])
    else:
        del owner[key]
    (tmp_path / "model.json").write_text(json.dumps(whole))
    with pytest.raises(ValueError, match=f"model.json' is damaged.*{problem}"):
        distrag.model(tmp_path / "model.json")
