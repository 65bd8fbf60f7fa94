"""`distrag.model` on XGBoost's models, against XGBoost."""

import gzip
import json
import pickle

import awkward as ak
import dask_awkward as dak
import numpy as np
import pytest

import distrag
from distrag.gpu.codegen import drivers
from tests.helpers.compare import assert_same
from tests.helpers.files import write_several
from tests.helpers.models import around, assert_scores, booster, columns, features, scored_in_one_call, target
from tests.helpers.samples import kernels_of

xgboost = pytest.importorskip("xgboost")

JETS = ak.unflatten(ak.zip(dict(zip("abcd", columns(features(60, seed=2)), strict=True))), [0, 7, 1, 22, 0, 30])


def thresholds(boosters):
    models = [json.loads(each.save_raw("json"))["learner"]["gradient_booster"] for each in boosters]
    return [
        x
        for model in models
        for tree in model.get("gbtree", model)["model"].get("trees", ())
        for x in tree["split_conditions"]
    ]


def test_every_kind_of_booster_gives_xgboosts_answers():
    matrix = features(600)
    positive = xgboost.DMatrix(matrix, np.abs(target(matrix)) + 0.1)
    two_targets = xgboost.DMatrix(matrix, np.c_[target(matrix, 2), target(matrix[:, ::-1], 2)])
    boosters = {
        "plain": booster(rounds=19),
        "binary": booster(2, objective="binary:logistic"),
        "raw": booster(2, objective="binary:logitraw"),
        "hinge": booster(2, objective="binary:hinge"),
        "probabilities": booster(3, objective="multi:softprob", num_parallel_tree=2),
        "class": booster(3, objective="multi:softmax"),
        "vector leaves": booster(3, objective="multi:softprob", multi_strategy="multi_output_tree"),
        "categories": booster(categorical=True),
        "one-hot categories": booster(categorical=True, max_cat_to_onehot=20, max_depth=2),
        "deep": booster(max_depth=14, min_child_weight=0),
        "pruned": booster(tree_method="exact", gamma=5),
        "only leaves": booster(gamma=1e9),
        "dart": booster(booster="dart", rate_drop=0.5),
        "quantiles": booster(objective="reg:quantileerror", quantile_alpha=(0.4, 0.5, 0.6)),
        "gamma": xgboost.train({"objective": "reg:gamma", "nthread": 1}, positive, 3),
        "two labels": xgboost.train({"objective": "binary:logistic", "nthread": 1}, two_targets, 3),
    }
    rows = np.vstack([features(500, seed=1), around(thresholds(boosters.values()))])
    found = scored_in_one_call({name: distrag.model(each) for name, each in boosters.items()}, rows)
    for name, each in boosters.items():
        assert_scores(found[name], each.predict(xgboost.DMatrix(rows)), name)
    np.testing.assert_array_equal(found["plain"], boosters["plain"].inplace_predict(rows))


def test_linear_boosters_and_estimators():
    matrix, rows = features(600), features(300, seed=1).astype(np.float64) * (1 + 1e-9)
    matrix[::3, 1], rows[::4, 1] = -999, -999
    stopped = xgboost.XGBClassifier(n_estimators=40, learning_rate=2, early_stopping_rounds=3, missing=-999, n_jobs=1)
    stopped.fit(matrix, target(matrix, 2), eval_set=[(rows, target(rows, 2))], verbose=False)
    assert stopped.best_iteration + 1 < stopped.get_booster().num_boosted_rounds()
    linear = booster(3, booster="gblinear", objective="multi:softprob")
    found = scored_in_one_call({"stopped": distrag.model(stopped), "linear": distrag.model(linear)}, rows)
    assert_scores(found["stopped"], stopped.predict_proba(rows)[:, 1])
    assert_scores(found["linear"], linear.predict(xgboost.DMatrix(rows)), tolerance=1e-4)


def test_a_feature_with_more_thresholds_than_a_rank_can_tell(monkeypatch):
    monkeypatch.setattr("distrag.trace.libraries.models.forests._MOST_THRESHOLDS", 7)
    trained = booster(rounds=6)
    rows = around(thresholds([trained]))
    assert_scores(scored_in_one_call({"": distrag.model(trained)}, rows)[""], trained.inplace_predict(rows))


def broadcasts(model, jets):
    some = ak.mask(jets.a, jets.b > 0)
    return {
        "lists and rows": model(jets.a, ak.num(jets), 0.5, jets.d),
        "missing": model(some, jets.b, jets.c > 0, 2),
        "one array": model(1, 2, ak.firsts(jets.c), 3)[:, 1],
        "none": model(jets.a[:0], 0, 0, 0),
    }


def test_it_broadcasts_eagerly_fused_and_in_graphs(tmp_path):
    trained = booster(3, objective="multi:softprob")
    trained.save_model(tmp_path / "model.json")
    (tmp_path / "model.json.gz").write_bytes(gzip.compress((tmp_path / "model.json").read_bytes()))
    model = pickle.loads(pickle.dumps(distrag.model(tmp_path / "model.json.gz")))
    wanted = broadcasts(model, JETS)
    assert str(wanted["missing"].type) == "6 * var * option[3 * float32]"
    assert (
        wanted["lists and rows"][2, 0].tolist()
        == trained.inplace_predict(np.array([[JETS.a[2, 0], 1, 0.5, JETS.d[2, 0]]]))[0].tolist()
    )
    assert_same(wanted, distrag.fuse(broadcasts, fallback="raise")(model, JETS))
    assert not distrag.report().pauses
    with distrag.enable(fallback="raise"):
        lazy = broadcasts(model, dak.from_awkward(JETS, 2))
        assert_same(wanted, dict(zip(lazy, distrag.compute(*lazy.values(), scheduler="sync"), strict=True)))


def test_in_a_job_over_files(tmp_path):
    paths, events = write_several(tmp_path, [150, 90])
    model = distrag.model(booster())

    def best(events):
        return ak.max(model(events.Jet_eta, events.Jet_pt / 50, events.met / 40, events.Jet_id), axis=1)

    assert_same(best(events), distrag.run(best, paths, "Events", fallback="raise"))


@pytest.mark.gpu
def test_arrays_on_a_gpu_stay_there():
    model = distrag.model(booster(3, objective="multi:softprob"))
    jets = ak.to_backend(JETS, "cuda")
    found = model(jets.a, jets.b, 0.5, jets.d)
    assert ak.backend(found) == "cuda"
    assert_same(model(JETS.a, JETS.b, 0.5, JETS.d), ak.to_backend(found, "cpu"))


def test_numpy_arrays_give_numpy_arrays():
    trained, rows = booster(3, objective="multi:softprob"), features(12)
    model, wanted = distrag.model(trained), trained.inplace_predict(rows)
    assert_scores(model(*rows.T.reshape(4, 2, 6)), wanted.reshape(2, 6, 3))
    assert_scores(model(*rows[0].tolist()), wanted[0])
    masked = model(np.ma.masked_less(rows[:, 0], 0), *rows.T[1:])
    np.testing.assert_array_equal(masked.mask, np.repeat(rows[:, :1] < 0, 3, axis=1))


def test_weights_are_not_in_the_source_which_compiles_for_a_gpu():
    first, second = (
        kernels_of(lambda jets, model=model: ak.max(model(jets.a, jets.b, jets.c, jets.d), axis=1), JETS)
        for model in map(distrag.model, (booster(rounds=19), booster(rounds=30, eta=0.1)))
    )
    assert [kernel.source for kernel in first] == [kernel.source for kernel in second]
    nvrtc = pytest.importorskip("distrag.gpu.codegen.nvrtc", exc_type=ImportError)
    assert nvrtc.compile_module(drivers.rows_source(first[0]), "sm_90")


def test_wrong_features_and_sources_are_named(tmp_path):
    model, lazy = distrag.model(booster()), dak.from_awkward(JETS, 2)
    with pytest.raises(ValueError, match="takes 4 features, each as one argument, but was given 3"):
        model(lazy.a, lazy.b, lazy.c)
    for wrong in (lazy, JETS, ak.Array(["text"] * 6), 1j):
        with pytest.raises(TypeError, match="must be real numbers"):
            model(JETS.a, 1, 2, wrong)
    with pytest.raises(FileNotFoundError):
        distrag.model(tmp_path / "absent.json")
    with pytest.raises(TypeError, match="not dict"):
        distrag.model({})
