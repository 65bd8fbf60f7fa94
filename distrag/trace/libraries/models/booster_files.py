"""Checks an XGBoost file before the library sees it.

XGBoost trusts the lengths and indices in a file. Wrong ones make it crash, loop, or answer from unrelated memory.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from distrag.trace.libraries.models import ubjson

_FOR_EACH_NODE = ("left_children", "right_children", "parents", "split_indices", "split_conditions", "default_left")
_FOR_SEVERAL_OUTPUTS = ("leaf_weights", "base_weights", "loss_changes", "sum_hessian", "split_type")
_MOST_CATEGORIES = 2**24  # XGBoost's own limit


def require_sound(content: bytes) -> None:
    """Raises `ValueError` unless the file is whole, and each of its indices points at something."""
    try:
        whole = json.loads(content, strict=False) if re.match(rb'\{\s*"', content) else ubjson.loads(content)
        _check_learner(whole["learner"])
    except KeyError as error:
        raise ValueError(f"it has no entry {error}") from error
    except (TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"an entry is of the wrong kind: {error}") from error


def _check_learner(learner: Mapping[str, Any]) -> None:
    sizes, booster = learner["learner_model_param"], learner["gradient_booster"]
    features = int(sizes["num_feature"])
    outputs = max(int(sizes["num_class"]), int(sizes.get("num_target", 1)))
    model = booster.get("gbtree", booster)["model"]
    if booster["name"] == "gblinear":
        if len(model["weights"]) != (features + 1) * outputs:
            raise ValueError("its weights do not fit its features and outputs")
        return

    trees = model["trees"]
    if sorted(tree["id"] for tree in trees) != list(range(len(trees))):
        raise ValueError("its trees are not numbered from 0 without a gap")
    if not _all_below(model["tree_info"], outputs):
        raise ValueError("a tree adds to an output that does not exist")
    rounds = np.asarray(model.get("iteration_indptr", [0, len(trees)]), np.int64)
    if rounds[:1].tolist() != [0] or (np.diff(rounds) < 0).any() or rounds[-1] != len(trees):
        raise ValueError("its rounds do not divide up its trees")
    if len(booster.get("weight_drop", model.get("weight_drop", trees))) != len(trees):
        raise ValueError("its weights do not fit its trees")
    for tree in trees:
        if problem := _problem_with_nodes(tree, features, outputs) or _problem_with_categories(tree):
            raise ValueError(f"in tree {tree['id']}, {problem}")


def _problem_with_nodes(tree: Mapping[str, Any], features: int, outputs: int) -> str | None:
    nodes, width = int(tree["tree_param"]["num_nodes"]), int(tree["tree_param"]["size_leaf_vector"])
    if not nodes or any(len(tree[key]) != nodes for key in _FOR_EACH_NODE):
        return f"the lists are not those of {nodes} nodes"
    left, right, parents, tested = (np.asarray(tree[key], np.int64) for key in _FOR_EACH_NODE[:4])
    is_leaf = left == -1
    splits, children = np.flatnonzero(~is_leaf), np.stack([left[~is_leaf], right[~is_leaf]])
    if not _all_below(children - 1, nodes - 1) or not _all_below(parents[1:], nodes):
        return "a node leads to the root, or to one that does not exist"
    # XGBoost takes the node after the left child for the right one.
    if (children[1] != children[0] + 1).any() or (parents[children] != splits).any():
        return "the nodes do not form a tree"
    if not _all_below(tested[splits], features):
        return "a node tests a feature that does not exist"
    if width <= 1:
        return None
    if lacking := [key for key in _FOR_SEVERAL_OUTPUTS if key not in tree]:
        return f"there is no entry {lacking[0]!r}; a tree with several outputs must come from XGBoost 3.2 or later"
    if width != outputs or not _all_below(right[is_leaf], len(tree["leaf_weights"]) // width):
        return "a leaf lacks a value for an output"
    return None


def _problem_with_categories(tree: Mapping[str, Any]) -> str | None:
    if "split_type" not in tree:  # as before XGBoost 1.3
        return None
    kinds, categories = np.asarray(tree["split_type"], np.int64), tree["categories"]
    nodes, starts, sizes = (np.asarray(tree[f"categories_{key}"], np.int64) for key in ("nodes", "segments", "sizes"))
    fits = (
        len(kinds) == len(tree["parents"])
        and np.array_equal(np.flatnonzero(kinds), nodes)
        and _all_below(kinds, 2)
        and len(nodes) == len(starts) == len(sizes)
        and _all_below([starts, sizes, starts + sizes], len(categories) + 1)
        and _all_below(categories, _MOST_CATEGORIES)
    )
    return None if fits else "the categories do not fit the nodes"


def _all_below(indices: Any, end: int) -> bool:
    """Whether none is negative, and none has reached `end`."""
    given = np.asarray(indices, np.int64)
    return bool(((given >= 0) & (given < end)).all())
