"""XGBoost's boosters. The library reads the file, and its own JSON of the model is lowered."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from distrag.compiler.ir import scalar as s
from distrag.compiler.ir import vectors
from distrag.compiler.ir.expr import Expr, Unsupported
from distrag.compiler.ir.values import Failure, Scope
from distrag.extras import imported
from distrag.trace.libraries.models import activations
from distrag.trace.libraries.models.forests import Forest, Grove, Splits
from distrag.trace.libraries.models.scoring import Trained

_REAL = "float32"
_INFINITE = "Input data contains `inf` or a value too large, while `missing` is not set to `inf`"
Transform = Callable[[Sequence[Expr]], list[Expr]]


@dataclass(frozen=True)
class SavedBooster:
    """A booster as XGBoost saves it, which unlike the booster cannot change."""

    content: bytes

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.content).hexdigest()


class PredictOptions(NamedTuple):
    """Those of XGBoost's `predict`. A `DMatrix` refuses infinities, and `inplace_predict` takes them."""

    rounds: tuple[int, int] = (0, 0)
    is_margin: bool = False
    missing: float = np.nan
    strict_shape: bool = False
    as_dmatrix: bool = False


class TrainedBooster(Trained):
    dtype = _REAL

    def __init__(self, saved: SavedBooster, options: PredictOptions, name: str = "the XGBoost model") -> None:
        if _is_linear(saved):  # which has no `inplace_predict`
            options = options._replace(as_dmatrix=True)
        self.saved, self.options, self.name = saved, options, name
        self.digest = f"{saved.digest} {options!r} {name}"
        self.features = _loaded(saved).num_features()
        self.shape = self.predict([np.zeros(1)] * self.features).shape[1:]

    def predict(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        booster, options = _loaded(self.saved), self.options
        rows = np.empty((len(columns[0]), len(columns)), _REAL)
        with np.errstate(over="ignore"):
            for k, column in enumerate(columns):
                rows[:, k] = column
        shared = {"iteration_range": options.rounds, "strict_shape": options.strict_shape, "validate_features": False}
        if options.as_dmatrix:
            matrix = imported("xgboost", "ml").DMatrix(rows, missing=options.missing)
            return np.asarray(booster.predict(matrix, output_margin=options.is_margin, **shared))
        kind = "margin" if options.is_margin else "value"
        return np.asarray(booster.inplace_predict(rows, predict_type=kind, missing=options.missing, **shared))

    def outputs(self, scope: Scope, features: Sequence[Expr]) -> list[Expr]:
        options, given = self.options, [s.cast(x, _REAL) for x in features]
        if options.as_dmatrix and not np.isinf(options.missing):
            reals = [x for x, original in zip(given, features, strict=True) if s.is_float(original.dtype)]
            finite = [s.ne(s.apply("absolute", x), s.const(np.inf, _REAL)) for x in reals]
            scope.require(s.both(*finite), Failure(imported("xgboost", "ml").core.XGBoostError, _INFINITE))
        if not np.isnan(options.missing):
            missing = s.param(options.missing, _REAL, "missing")
            given = [s.select(s.eq(x, missing), s.const(np.nan, _REAL), x) for x in given]
        margins, objective, keeps_order = _parsed(self.saved, options.rounds)
        if options.is_margin:
            return margins(given)
        if objective not in _TRANSFORMS:
            raise Unsupported(f"its objective {objective} is not fused")
        is_sorted = objective == "reg:quantileerror" and not keeps_order
        return (_ascending if is_sorted else _TRANSFORMS[objective])(margins(given))


def _each(function: Callable[[Expr], Expr]) -> Transform:
    return lambda margins: list(map(function, margins))


def _logistic(x: Expr) -> Expr:
    return activations.sigmoid(s.greatest(x, s.const(-88.7, _REAL)))  # XGBoost's own limit


def _ascending(margins: Sequence[Expr]) -> list[Expr]:
    result = list(margins)
    for a, b in combinations(range(len(result)), 2):
        result[a], result[b] = s.least(result[a], result[b]), s.greatest(result[a], result[b])
    return result


_TRANSFORMS: dict[str, Transform] = {
    **dict.fromkeys("reg:squarederror reg:linear reg:squaredlogerror reg:pseudohubererror".split(), list),
    **dict.fromkeys("reg:absoluteerror reg:quantileerror binary:logitraw".split(), list),
    **dict.fromkeys("rank:pairwise rank:ndcg rank:map".split(), list),
    **dict.fromkeys(("binary:logistic", "reg:logistic"), _each(_logistic)),
    **dict.fromkeys(
        "count:poisson reg:gamma reg:tweedie survival:cox survival:aft".split(), _each(lambda x: s.apply("exp", x))
    ),
    "binary:hinge": _each(lambda x: s.lt(0, x)),
    "multi:softprob": activations.softmax,
    "multi:softmax": lambda margins: [activations.argmax(margins)],
}


@lru_cache(maxsize=64)
def _loaded(saved: SavedBooster) -> Any:
    return imported("xgboost", "ml").Booster(model_file=bytearray(saved.content))


@lru_cache(maxsize=64)
def _is_linear(saved: SavedBooster) -> bool:
    return bool(json.loads(_loaded(saved).save_config())["learner"]["gradient_booster"]["name"] == "gblinear")


class _ParsedBooster(NamedTuple):
    """`margins` takes the features. An objective that `keeps_order` leaves falling margins as they are."""

    margins: Transform
    objective: str
    keeps_order: bool


@lru_cache(maxsize=64)
def _parsed(saved: SavedBooster, rounds: tuple[int, int]) -> _ParsedBooster:
    booster = _loaded(saved)
    if rounds != (0, 0):
        booster = booster[rounds[0] : rounds[1] or booster.num_boosted_rounds()]
    whole = json.loads(booster.save_raw("json"))
    learner = whole["learner"]
    own, objective = learner["gradient_booster"], learner["objective"]["name"]
    base, keeps_order = _without_trees(whole, booster.num_features())
    if own["name"] == "gblinear":
        weights = np.array(own["model"]["weights"], _REAL).reshape(-1, len(base))
        return _ParsedBooster(partial(_linear, weights[:-1], weights[-1] + base), objective, keeps_order)
    if own["name"] not in ("gbtree", "dart"):
        raise Unsupported(f"its booster {own['name']} is not fused")
    model = own.get("gbtree", own)["model"]
    forest = _forest(model, own.get("weight_drop") or model.get("weight_drop"), base)
    return _ParsedBooster(forest.sums, objective, keeps_order)


def _without_trees(whole: Mapping[str, Any], features: int) -> tuple[np.ndarray, bool]:
    """Asks the library for the margins that trees add to, and about its transform. Its releases differ in both."""
    xgboost = imported("xgboost", "ml")
    # A booster with no tree at all counts as untrained, and has another base.
    leaf = {
        **dict.fromkeys("base_weights loss_changes split_conditions sum_hessian".split(), (0.0,)),
        **dict.fromkeys("default_left split_indices split_type".split(), (0,)),
        **dict.fromkeys("left_children right_children".split(), (-1,)),
        **dict.fromkeys("categories categories_nodes categories_segments categories_sizes".split(), ()),
        "parents": [2**31 - 1],
        "id": 0,
        "tree_param": {"num_deleted": "0", "num_feature": str(features), "num_nodes": "1", "size_leaf_vector": "1"},
    }
    sizes = {"num_parallel_tree": "1", "num_trees": "1"}
    model = {"gbtree_model_param": sizes, "iteration_indptr": [0, 1], "tree_info": [0], "trees": [leaf]}
    emptied = {**whole, "learner": {**whole["learner"], "gradient_booster": {"name": "gbtree", "model": model}}}
    booster, row = xgboost.Booster(model_file=bytearray(json.dumps(emptied).encode())), np.zeros((1, features))
    base = booster.inplace_predict(row, predict_type="margin").ravel()
    falling = -np.arange(len(base), dtype=_REAL)
    return base, np.array_equal(booster.inplace_predict(row, base_margin=falling[None]).ravel(), falling)


def _linear(weights: np.ndarray, bias: np.ndarray, features: Sequence[Expr]) -> list[Expr]:
    present = vectors.of([s.select(s.is_nan(x), 0, x) for x in features])
    return vectors.items(vectors.apply("add", vectors.dense(present, weights), s.data(bias)))


def _forest(model: Mapping[str, Any], weights: Sequence[float] | None, base: np.ndarray) -> Forest:
    trees = model["trees"]
    sizes = np.array([len(tree["left_children"]) for tree in trees], np.int64)
    roots = np.cumsum(sizes) - sizes

    def joined(key: str, dtype: str) -> np.ndarray:
        return np.array([x for tree in trees for x in tree[key]], dtype)

    left, right = joined("left_children", "int64"), joined("right_children", "int64")
    conditions, is_leaf = joined("split_conditions", _REAL), left < 0
    children = np.where(is_leaf, np.arange(len(left)), np.stack([left, right]) + np.repeat(roots, sizes)).T
    # Pruning leaves nodes behind that nothing leads to, with a feature beyond all others.
    features = joined("split_indices", "int64")
    is_pruned = features >= 2**31 - 1
    children[is_pruned] = np.flatnonzero(is_pruned)[:, None]
    splits = Splits(features, conditions, ~joined("default_left", "bool"), children)

    edges, parts = {}, dict[tuple[int, ...], list[tuple[int, np.ndarray, np.ndarray]]]()
    for k, (tree, root, size) in enumerate(zip(trees, roots.tolist(), sizes, strict=True)):
        chosen = zip(tree["categories_nodes"], tree["categories_segments"], tree["categories_sizes"], strict=True)
        for node, start, count in chosen:
            categories = set(tree["categories"][start : start + count])
            if not is_leaf[root + node]:
                edges[root + node] = sorted(categories ^ {category + 1 for category in categories})
        leaves = root + np.flatnonzero(is_leaf[root : root + size])
        outputs: tuple[int, ...]
        if int(tree["tree_param"]["size_leaf_vector"]) <= 1:
            outputs, values = (model["tree_info"][k],), conditions[leaves, None]
        elif "leaf_weights" in tree:
            outputs = tuple(range(len(base)))
            values = np.array(tree["leaf_weights"], _REAL).reshape(-1, len(base))[right[leaves]]
        else:
            raise Unsupported("its trees with several outputs are fused only with XGBoost 3.2 or later")
        parts.setdefault(outputs, []).append((root, leaves, values * np.float32(weights[k] if weights else 1)))
    return Forest(splits.with_ranges(edges), [Grove.of(*pair) for pair in parts.items()], base)
