"""The feed-forward networks of lwtnn, which correctionlib holds in its `lwtnn` nodes. It has checked them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any

import numpy as np

from distrag.compiler.ir import scalar as s
from distrag.compiler.ir import vectors
from distrag.compiler.ir.expr import Expr, Unsupported
from distrag.compiler.ir.vectors import apply, less
from distrag.trace.libraries.models import activations

_REAL = "float64"


def _sigmoid(x: Expr) -> Expr:
    """lwtnn cuts off both tails."""
    return apply("select", less(x, -30), 0, apply("select", less(30, x), 1, activations.sigmoid(x)))


_ACTIVATIONS: dict[str, Callable[[Expr, float], Expr]] = {
    "linear": lambda x, _: x,
    "sigmoid": lambda x, _: _sigmoid(x),
    "hard_sigmoid": lambda x, _: activations.hard_sigmoid(x, 0.2, 0.5),
    "rectified": lambda x, _: activations.relu(x),
    "tanh": lambda x, _: apply("tanh", x),
    "abs": lambda x, _: apply("absolute", x),
    "softmax": lambda x, _: vectors.of(activations.softmax(vectors.items(x))),
    "elu": activations.elu,
    "leakyrelu": activations.leaky_relu,
    "swish": lambda x, alpha: apply("multiply", x, _sigmoid(apply("multiply", alpha, x))),
}


def _activated(x: Expr, layer: Mapping[str, Any]) -> Expr:
    given = layer["activation"]
    if isinstance(given, str):
        given = {"function": given, "alpha": 1 if given == "elu" else np.nan}
    name = given["function"].removesuffix("_legacy")
    if name not in _ACTIVATIONS:
        raise Unsupported(f"lwtnn's activation {name} is not fused")
    return _ACTIVATIONS[name](x, float(given["alpha"]))


def _affine(x: Expr, layer: Mapping[str, Any]) -> Expr:
    if layer["weights"]:
        x = vectors.dense(x, np.array(layer["weights"], _REAL).reshape(-1, x.attr.length).T)
    return apply("add", x, s.data(np.array(layer["bias"], _REAL))) if layer["bias"] else x


def _layer(x: Expr, layer: Mapping[str, Any]) -> Expr:
    kind = layer["architecture"]
    if kind == "dense":
        return _activated(_affine(x, layer), layer)
    if kind == "maxout":
        return reduce(partial(apply, "maximum"), [_affine(x, part) for part in layer["sublayers"]])
    if kind == "highway":
        gate = _sigmoid(_affine(x, layer["components"]["carry"]))
        changed = _activated(_affine(x, layer["components"]["t"]), layer)
        return apply("add", apply("multiply", gate, changed), apply("multiply", apply("subtract", 1, gate), x))
    if kind == "normalization" and len(layer["weights"]) == x.attr.length:
        bias, weights = (s.data(np.array(layer[key], _REAL)) for key in ("bias", "weights"))
        return apply("multiply", apply("add", x, bias), weights)
    raise Unsupported(f"this {kind} layer of lwtnn's is not fused")


def outputs(network: Mapping[str, Any], number_of: Callable[[str], Expr]) -> dict[str, Expr]:
    """By their names. `number_of` gives an input by its name."""
    given = vectors.of([s.cast(number_of(each["name"]), _REAL) for each in network["inputs"]])
    offsets, scales = (
        s.data(np.array([each[key] for each in network["inputs"]], _REAL)) for key in ("offset", "scale")
    )
    found = reduce(_layer, network["layers"], apply("multiply", apply("add", given, offsets), scales))
    return dict(zip(network["outputs"][::-1], vectors.items(found)[::-1], strict=True))  # of equal names, the first
