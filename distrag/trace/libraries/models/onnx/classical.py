"""The operators of ai.onnx.ml: tree ensembles, linear models, and the steps before and after them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from distrag.compiler.ir import scalar as s
from distrag.compiler.ir import vectors
from distrag.compiler.ir.expr import Expr
from distrag.compiler.ir.vectors import apply
from distrag.extras import imported
from distrag.trace.libraries.models import activations
from distrag.trace.libraries.models.forests import Forest, Grove, Splits
from distrag.trace.libraries.models.onnx.arithmetic import cast, product, ufunc
from distrag.trace.libraries.models.onnx.tensors import Computed, OnnxNode, Tensor, rule

_FLOAT = np.dtype(np.float32)


@rule("Scaler")
def _scaler(node: OnnxNode, x: Tensor) -> Tensor:
    x = x if x.dtype.kind == "f" else cast(node, x, _FLOAT)
    offset, scale = (np.array(node.get(name), _FLOAT).astype(x.dtype) for name in ("offset", "scale"))
    return cast(node, ufunc(node, "multiply", ufunc(node, "subtract", x, offset), scale), _FLOAT)


@rule("Imputer")
def _imputer(node: OnnxNode, x: Tensor) -> Tensor:
    is_real = x.dtype.kind == "f"
    replaced = node.get("replaced_value_float" if is_real else "replaced_value_int64", 0)
    values = np.array(node.get("imputed_value_floats" if is_real else "imputed_value_int64s"), x.dtype)

    def impute(given: Expr, marker: Expr, value: Expr) -> Expr:
        test = ("not_equal", given, given) if np.isnan(replaced) else ("equal", given, marker)
        return apply("select", apply(*test, dtype="bool"), value, given)

    return node.elementwise(
        impute, x, np.array(replaced, x.dtype), values if len(values) == x.shape[-1] else values[:1]
    )


@rule("Normalizer")
def _normalizer(node: OnnxNode, x: Tensor) -> Tensor:
    norm = node.get("norm", "MAX")

    def normalised(numbers: list[Expr]) -> list[Expr]:
        if norm == "L2":
            size = s.apply("sqrt", reduce(s.add, [s.mul(y, y) for y in numbers]))
        elif norm == "L1":
            size = reduce(s.add, [s.apply("absolute", y) for y in numbers])
        else:
            size = reduce(
                lambda top, y: s.select(s.lt(top, y), y, top), numbers, s.const(np.finfo(_FLOAT).min, "float32")
            )
        return [s.select(s.eq(size, 0), y, s.div(y, size)) for y in numbers]

    return node.along(cast(node, x, _FLOAT), [-1], normalised)


def _transformed(node: OnnxNode, scores: Sequence[Expr]) -> Computed:
    kind, scores = node.get("post_transform", "NONE"), [s.cast(x, "float32") for x in scores]
    if kind == "LOGISTIC":
        scores = list(map(activations.sigmoid, scores))
    elif kind == "SOFTMAX":
        scores = activations.softmax(scores)
    elif kind != "NONE":
        raise node.refusal(f"with the transform {kind}")
    return Computed.of(vectors.of(scores), (1, -1))


def _require_no_transform_of_one(node: OnnxNode, width: int) -> None:
    """ONNX Runtime's releases differ in whether they apply it."""
    if width == 1 and node.get("post_transform", "NONE") != "NONE":
        raise node.refusal("with a transform of one output")


@rule("LinearRegressor LinearClassifier")
def _linear(node: OnnxNode, x: Tensor) -> list[Tensor | None]:
    is_classifier = node.operator == "LinearClassifier"
    weights = np.array(node.get("coefficients"), _FLOAT).reshape(-1, x.shape[-1]).T
    if is_classifier and weights.shape[1] == 1:
        raise node.refusal("with one score for two classes")
    _require_no_transform_of_one(node, weights.shape[1])
    intercepts = np.array(node.get("intercepts", 0), _FLOAT)
    scores = ufunc(node, "add", product(node, cast(node, x, _FLOAT), weights), intercepts)
    result = _transformed(node, node.computed(scores).numbers())
    return [None, result] if is_classifier else [result]  # a classifier's first output is the label


def _numbers(node: OnnxNode, name: str) -> np.ndarray:
    return np.asarray(node.get(f"{name}_as_tensor", node.get(name, [])), np.float64)


def _splits(node: OnnxNode, place_of: Callable[[Any, Any], np.ndarray], dtype: np.dtype[Any]) -> Splits:
    trees, modes = node.get("nodes_treeids"), np.array(node.get("nodes_modes"))
    if unknown := set(modes) - {"LEAF", *[f"BRANCH_{test}" for test in "LEQ LT GTE GT EQ NEQ".split()]}:
        raise node.refusal(f"with the test {min(unknown)}")
    values, is_leaf = _numbers(node, "nodes_values").astype(dtype), modes == "LEAF"
    if np.isnan(values[~is_leaf]).any():
        raise node.refusal("with a threshold that is NaN")
    # To exceed a value is to reach the next one. Nothing exceeds infinity.
    with np.errstate(over="ignore"):
        above = np.where(values == np.inf, np.nan, np.nextafter(values, np.inf))
    if_true, if_false = (
        place_of(trees, np.where(is_leaf, node.get("nodes_nodeids"), node.get(f"nodes_{side}nodeids")))
        for side in ("true", "false")
    )
    true_is_right = np.isin(modes, ["BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ"])
    missing_is_true = np.array(node.get("nodes_missing_value_tracks_true") or False, bool) | (modes == "BRANCH_NEQ")
    splits = Splits(
        np.array(node.get("nodes_featureids")),
        np.where(np.isin(modes, ["BRANCH_LEQ", "BRANCH_GT"]), above, values),
        missing_is_true == true_is_right,
        np.where(true_is_right, [if_false, if_true], [if_true, if_false]).T,
    )
    equalities = np.flatnonzero(np.isin(modes, ["BRANCH_EQ", "BRANCH_NEQ"]))
    return splits.with_ranges({int(k): (values[k], above[k]) for k in equalities})


def _forest(node: OnnxNode, prefix: str, base: np.ndarray) -> Forest:
    """A tree's nodes follow each other, and its root is the first."""
    trees, numbers = np.array(node.get("nodes_treeids")), np.array(node.get("nodes_nodeids"))
    keys = trees << 32 | numbers
    order = np.argsort(keys)

    def place_of(tree: Any, number: Any) -> np.ndarray:
        return order[np.searchsorted(keys, np.array(tree) << 32 | np.array(number), sorter=order)]

    is_leaf = np.array(node.get("nodes_modes")) == "LEAF"
    places = place_of(node.get(f"{prefix}_treeids"), node.get(f"{prefix}_nodeids"))
    values, writes = np.zeros((len(keys), len(base)), base.dtype), np.zeros((len(keys), len(base)), bool)
    cells: Any = places, np.array(node.get(f"{prefix}_ids"))
    np.add.at(values, cells, _numbers(node, f"{prefix}_weights"))
    writes[cells] = True
    roots = np.flatnonzero(np.r_[True, trees[1:] != trees[:-1]])
    parts = dict[tuple[int, ...], list[tuple[int, np.ndarray, np.ndarray]]]()
    for root, end in zip(roots, [*roots[1:], len(keys)], strict=True):
        leaves = root + np.flatnonzero(is_leaf[root:end])
        if len(outputs := np.flatnonzero(writes[leaves].any(axis=0))):
            parts.setdefault(tuple(outputs.tolist()), []).append((int(root), leaves, values[leaves][:, outputs]))
    return Forest(_splits(node, place_of, base.dtype), [Grove.of(*pair) for pair in parts.items()], base)


def _sums(node: OnnxNode, x: Tensor, prefix: str, width: int, trees: int = 1) -> list[Expr]:
    """For each output, the sum of the leaves divided by `trees`, and the base value."""
    dtype = np.dtype(np.float64) if x.dtype == np.float64 else _FLOAT
    node.require_rows_apart(x)
    if "forest" not in node.kept:
        node.kept["forest"] = _forest(node, prefix, np.zeros(width, dtype))
    sums, base = node.kept["forest"].sums(node.computed(x).numbers()), _numbers(node, "base_values")
    if trees != 1:
        sums = [s.div(total, s.param(trees, dtype.name, "trees")) for total in sums]
    if not len(base):
        return list(sums)
    if len(base) != width:
        raise node.refusal(f"with {len(base)} base values for {width} scores")
    return [s.add(total, s.param(value, dtype.name, "base")) for total, value in zip(sums, base, strict=True)]


@rule("TreeEnsembleRegressor")
def _tree_regressor(node: OnnxNode, x: Tensor) -> Tensor:
    how, width = node.get("aggregate_function", "SUM"), node.get("n_targets")
    if how not in ("SUM", "AVERAGE"):
        raise node.refusal(f"with the aggregate {how}")
    _require_no_transform_of_one(node, width)
    trees = len(set(node.get("nodes_treeids"))) if how == "AVERAGE" else 1
    return _transformed(node, _sums(node, x, "target", width, trees))


@rule("TreeEnsembleClassifier")
def _tree_classifier(node: OnnxNode, x: Tensor) -> list[Tensor | None]:
    classes, scored = len(node.get("classlabels_int64s") or node.get("classlabels_strings")), set(node.get("class_ids"))
    if classes == 2 and scored == {0}:
        (score,) = _sums(node, x, "class", 1)
        if "form" not in node.kept:
            node.kept["form"] = _form_of_two_classes(node)
        pair = _TWO_CLASSES[node.kept["form"]]
        return [None, Computed.of(vectors.of(pair(s.cast(score, "float32"))), (1, 2))]
    if classes < 2 or (classes == 2 and len(_numbers(node, "base_values"))):
        raise node.refusal("with one class, or with base values for two scores of two classes")
    return [None, _transformed(node, _sums(node, x, "class", classes))]


_TWO_CLASSES: dict[str, Callable[[Expr], list[Expr]]] = {
    "probability": lambda score: [s.sub(1, score), score],
    "margin": lambda score: [s.apply("negative", score), score],
    "logit": lambda score: [activations.sigmoid(s.apply("negative", score)), activations.sigmoid(score)],
}


def _form_of_two_classes(node: OnnxNode) -> str:
    """How one score becomes two. ONNX leaves that open, so ONNX Runtime is asked, with a tree of the same kind."""
    helper, score, least = imported("onnx", "ml").helper, 0.25, float(_numbers(node, "class_weights").min())
    stump = helper.make_node(
        node.operator,
        ["x"],
        ["label", "scores"],
        domain="ai.onnx.ml",
        post_transform=node.get("post_transform", "NONE"),
        classlabels_int64s=[0, 1],
        **dict.fromkeys(["nodes_treeids", "nodes_featureids"], (0, 0, 0)),
        **dict.fromkeys(["class_treeids", "class_ids"], (0, 0)),
        **({"base_values": [0.0]} if len(_numbers(node, "base_values")) else {}),
        nodes_nodeids=[0, 1, 2],
        nodes_modes=["BRANCH_LEQ", "LEAF", "LEAF"],
        nodes_values=[0.0] * 3,
        nodes_truenodeids=[1, 0, 0],
        nodes_falsenodeids=[2, 0, 0],
        class_nodeids=[1, 2],
        class_weights=[score, least],
    )
    x, scores = (
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(_FLOAT), None) for name in ("x", "scores")
    )
    graph = helper.make_graph([stump], "stump", [x], [scores])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("ai.onnx.ml", 1)])
    session = imported("onnxruntime", "ml").InferenceSession(model.SerializeToString())
    (found,) = session.run(None, {"x": np.zeros((1, 1), _FLOAT)})
    logistic = 1 / (1 + np.exp(-score))
    forms = {"probability": (1 - score, score), "margin": (-score, score), "logit": (1 - logistic, logistic)}
    for form, pair in forms.items():
        if np.allclose(found, pair):
            return form
    raise node.refusal(f"with the transform {node.get('post_transform')} of two classes")
