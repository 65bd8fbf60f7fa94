"""Seeded features, and small models that are trained on them."""

import functools

import awkward as ak
import numpy as np

import distrag

FEATURES = 4


def features(rows, seed=0, missing=0.1):
    """The last is a category. The first has few values, so that many lie on a threshold."""
    random = np.random.default_rng(seed)
    matrix = random.normal(size=(rows, FEATURES)).astype(np.float32)
    matrix[:, 0], matrix[:, -1] = np.round(matrix[:, 0], 1), random.integers(0, 9, rows)
    return np.where(random.random(matrix.shape) < missing, np.nan, matrix)


def target(matrix, classes=None):
    a, b, c, category = np.nan_to_num(matrix, nan=0.7).T
    value = a * b + np.sin(3 * c) + np.isin(category, (1, 2, 5, 7))
    return value if classes is None else np.digitize(value, np.quantile(value, np.arange(1, classes) / classes))


def around(thresholds, seed=1):
    """Rows in which every feature is one of these values, the float32 next to one, or something odd."""
    values = np.unique(np.asarray(thresholds, np.float32))
    odd = np.float32([np.nan, 0, -0.0, -0.5, 1.5, 40, 2**24, 3e38, -3e38, *range(9)])
    pool = np.concatenate([values, np.nextafter(values, np.inf), np.nextafter(values, -np.inf), np.tile(odd, 5)])
    return np.random.default_rng(seed).choice(pool, (2000, FEATURES))


@functools.cache
def booster(classes=None, rounds=5, categorical=False, **parameters):
    import xgboost

    matrix, types = features(600), {"feature_types": [*"qqqc"], "enable_categorical": True} if categorical else {}
    if parameters.get("objective", "").startswith("multi"):
        parameters["num_class"] = classes
    return xgboost.train(
        {"nthread": 1, **parameters}, xgboost.DMatrix(matrix, target(matrix, classes), **types), rounds
    )


def columns(matrix):
    return [ak.Array(column.copy()) for column in matrix.T]


def scored_in_one_call(models, matrix):
    """What the kernels give for each model, by name."""
    scores = distrag.fuse(lambda *given: {name: model(*given) for name, model in models.items()}, fallback="raise")
    return {name: ak.to_numpy(found) for name, found in scores(*columns(matrix)).items()}


def assert_scores(found, wanted, name="", tolerance=2e-6):
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), name
    np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance, err_msg=name)
