"""Code that calls XGBoost itself, or coffea's wrapper of it, under `fuse` and in graphs."""

import copy

import awkward as ak
import dask_awkward as dak
import numpy as np
import pytest

import distrag
from tests.helpers.compare import assert_same
from tests.helpers.models import assert_scores, booster, columns, features, target

xgboost = pytest.importorskip("xgboost")

EVENTS = ak.zip(dict(zip("abcd", columns(features(200, seed=3)), strict=True)))
EVENTS["n"] = np.arange(200) % 5


def agrees(function, pauses=0):
    wanted, found = function(copy.deepcopy(EVENTS)), distrag.fuse(function, fallback="raise")(copy.deepcopy(EVENTS))
    assert len(distrag.report().pauses) == pauses, distrag.report().pauses
    assert list(found) == list(wanted)
    for name in wanted:
        assert type(found[name]) is type(wanted[name]), name
        assert_scores(np.asarray(found[name]), np.asarray(wanted[name]), name)


def classifier(labels, **parameters):
    return xgboost.XGBClassifier(n_estimators=3, max_depth=3, n_jobs=1, **parameters).fit(features(600), labels)


def test_each_way_to_build_the_matrix():
    trained = booster(max_depth=3)

    def analysis(events):
        chosen = events[events.n > 0]
        arrays = [chosen.a, chosen.b * np.float64(1.1), chosen.n, chosen.c > 0]
        flat = [ak.to_numpy(x) for x in arrays]
        filled, partly = np.zeros((len(events), 4)), np.full((len(events), 4), 0.5, np.float32)
        for k, name in enumerate("abcn"):
            filled[:, k] = events[name].to_numpy()
        partly[:, 0] = np.linspace(-1, 1, len(events))
        partly[:, -1] = events.d
        partly[:, 1] = ak.to_numpy(ak.mask(events.a, events.n > 1))
        cleaned = np.column_stack(flat).copy()
        cleaned[np.isnan(cleaned)] = -1
        cleaned[:, 2] = 3
        of_numpy = {
            "column_stack": np.column_stack(flat),
            "stack": np.stack(flat, axis=-1).astype(np.float32),
            "vstack": np.vstack(flat).T,
            "hstack": np.hstack([x.reshape(-1, 1) for x in flat]),
            "concatenate": np.concatenate([x[:, None] for x in flat], axis=1),
            "to_numpy": ak.to_numpy(ak.concatenate([x[:, None] for x in arrays[:3] + arrays[:1]], axis=1)),
            "zeros": filled,
            "full": partly,
            "cleaned": cleaned,
            "scaled": np.nan_to_num((filled - np.arange(4)) / 2, nan=-3),
            "selected": filled[events.n == 1, :][:, [3, 1, 0, 2]],
        }
        of_awkward = {
            "awkward column_stack": np.column_stack([*arrays[:3], ak.mask(chosen.a, chosen.n > 2)]),
            "awkward stack": np.stack(arrays, axis=1),
            "awkward concatenate": ak.concatenate([x[:, np.newaxis] for x in arrays[:3]], axis=1),
        }
        scores = {name: trained.predict(xgboost.DMatrix(matrix)) for name, matrix in of_awkward.items()}
        return scores | {name: trained.inplace_predict(matrix) for name, matrix in of_numpy.items()}

    agrees(analysis)


def test_each_way_to_predict():
    matrix, named = features(600), booster(3, objective="multi:softprob", max_depth=3).copy()
    named.feature_names = [*"abcd"]
    estimators = {
        "two classes": classifier(target(matrix, 2), missing=0.5),
        "three classes": classifier(target(matrix, 3)),
        "softmax": classifier(target(matrix, 3), objective="multi:softmax"),
        "two labels": classifier(np.c_[target(matrix, 2), matrix[:, 0] > 0]),
    }
    regressor = xgboost.XGBRegressor(n_estimators=3, max_depth=3, n_jobs=1).fit(matrix, target(matrix))

    def analysis(events):
        chosen = events[events.n > 0]
        rows = np.column_stack([chosen[name] for name in "abcd"])
        given = xgboost.DMatrix(rows, feature_names=[*"abcd"], missing=0)
        return {
            **{f"{name}: classes": each.predict(ak.to_numpy(rows)) for name, each in estimators.items()},
            **{f"{name}: probabilities": each.predict_proba(ak.to_numpy(rows)) for name, each in estimators.items()},
            "signal": ak.from_numpy(estimators["two classes"].predict_proba(rows)[:, 1]),
            "regressor": regressor.predict(rows),
            "margins": named.predict(given, output_margin=True, iteration_range=(1, 3)),
            "strict": regressor.get_booster().inplace_predict(ak.to_numpy(rows), strict_shape=True),
            "lists": ak.sum(ak.unflatten(named.predict(given), 2)[:, :, 0], axis=1),
        }

    agrees(analysis)


def test_aliases_changes_and_other_calls_have_their_eager_meaning():
    def analysis(events):
        trained, results = booster(max_depth=3).copy(), {}
        matrix = np.column_stack([ak.to_numpy(events[name]) for name in "abcd"])
        before, results["before"] = xgboost.DMatrix(matrix), trained.inplace_predict(matrix)
        view = matrix[:, 1]
        view *= 2
        matrix[:, 0] = view
        results["view"], results["after"] = view, trained.inplace_predict(matrix)
        results["leaves"] = trained.predict(before, pred_leaf=True)
        trained.update(xgboost.DMatrix(features(50), np.ones(50)), 5)
        shared = np.zeros((len(events), 4))
        row = shared[0]
        shared[:, 2] = events.n + 1
        results["row"] = row
        turned = np.vstack([ak.to_numpy(events.a), ak.to_numpy(events.b)])
        results["transposed"] = ak.sum(ak.Array(turned) > 0, axis=1)
        return results | {"retrained": trained.predict(xgboost.DMatrix(np.column_stack([events.a] * 4)))}

    wanted, found = analysis(EVENTS), distrag.fuse(analysis, fallback="raise")(EVENTS)
    for name in wanted:
        assert_scores(np.asarray(found[name]), np.asarray(wanted[name]), name)
    distrag.fuse(lambda events: memoryview(ak.to_numpy(events.a + 1)).nbytes)(EVENTS)


def test_other_libraries_take_the_columns_of_a_matrix():
    pandas, arrow = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")

    def analysis(events):
        column = ak.to_numpy(events.n * 2)
        matrix = np.column_stack([column, -column])
        return {
            "arrow": arrow.array(column).to_numpy(),
            "series": pandas.Series(column, copy=False).rank().to_numpy(),
            "index": pandas.cut(column, 3).codes,
            "table": pandas.DataFrame(matrix, copy=False).groupby(0).sum().to_numpy(),
        }

    agrees(analysis, pauses=2)


def short_column(events):
    matrix = np.zeros((len(events), 4))
    matrix[:, 0] = events.a[events.n > 0]
    return booster().inplace_predict(matrix)


@pytest.mark.parametrize(
    ("analysis", "error"),
    [
        (lambda e: booster().inplace_predict(np.column_stack([e.a.to_numpy()] * 3)), ValueError),
        (lambda e: booster().predict(xgboost.DMatrix(np.column_stack([e.a] * 5))), xgboost.core.XGBoostError),
        (lambda e: booster().predict(xgboost.DMatrix(np.column_stack([e.n * 1e39] * 4))), xgboost.core.XGBoostError),
        (lambda e: booster().predict(xgboost.DMatrix(np.column_stack([e.a, e.b[e.n > 0]]))), ValueError),
        (lambda e: booster().predict(xgboost.DMatrix(ak.mask(e.a, e.n > 0)[:, None])), ValueError),
        (short_column, ValueError),
    ],
)
def test_errors_are_xgboosts_and_numpys(analysis, error):
    for function in (analysis, distrag.fuse(analysis, fallback="raise")):
        with pytest.raises(error):
            function(EVENTS)


def test_coffeas_wrapper(tmp_path):
    wrapper = pytest.importorskip("coffea.ml_tools.xgboost_wrapper").xgboost_wrapper
    booster(3, objective="multi:softprob", max_depth=3).save_model(tmp_path / "model.ubj")

    class Tagger(wrapper):
        def prepare_awkward(self, events):
            given = [events.a, events.b, ak.mask(events.c, events.n > 1), events.d]
            return [], {
                "data": ak.concatenate([x[:, None] for x in given], axis=1),
                "predict_args": {"iteration_range": (0, 4)},
            }

        def postprocess_awkward(self, scores, events):
            return scores[:, 0] + events.n

    class WithItsOwnCall(wrapper):
        def prepare_awkward(self, events):
            return [ak.concatenate([events[name][:, None] for name in "abcd"], axis=1)], {}

        def numpy_call(self, data):
            return {"score": self.xgbooster.inplace_predict(data * 2)}

    tagger, other = Tagger(tmp_path / "model.ubj"), WithItsOwnCall(tmp_path / "model.ubj")
    agrees(lambda events: {"plain": tagger(events[events.n > 0]), **other(events)})
    with distrag.enable(fallback="raise"):
        lazy = dak.from_awkward(EVENTS, 2)
        for graph in (tagger(lazy), lazy.map_partitions(distrag.fuse(tagger, pure=True))):
            assert_same(tagger(EVENTS), graph.compute(scheduler="sync"))
