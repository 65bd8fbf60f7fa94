"""ONNX's operators of dense networks: arithmetic, activations, normalisations and products with constant matrices."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np

from distrag.compiler.ir import scalar as s
from distrag.compiler.ir import vectors
from distrag.compiler.ir.expr import Expr
from distrag.compiler.ir.vectors import apply, less
from distrag.trace.libraries.models import activations
from distrag.trace.libraries.models.onnx.tensors import RULES, Computed, OnnxNode, Tensor, rearranged, rule

_UFUNCS = {
    **{"Add": "add", "Sum": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide", "Pow": "power"},
    **{"Min": "minimum", "Max": "maximum", "And": "logical_and", "Or": "logical_or", "Not": "logical_not"},
    **{"Neg": "negative", "Abs": "absolute", "Less": "less", "LessOrEqual": "less_equal", "Equal": "equal"},
    **{name: name.lower() for name in "Sqrt Exp Log Tanh Sin Cos Floor Ceil".split()},
}
_MIRRORED = {"Greater": "less", "GreaterOrEqual": "less_equal"}
_OF_REALS = frozenset({"divide", "power", "sqrt", "exp", "log", "tanh", "sin", "cos", "floor", "ceil"})


def ufunc(node: OnnxNode, name: str, *operands: Tensor) -> Tensor:
    if name in _OF_REALS and operands[0].dtype.kind != "f":
        raise node.refusal("for integers")
    if not any(isinstance(x, Computed) for x in operands):
        with np.errstate(all="ignore"):
            return np.asarray(getattr(np, name)(*operands))
    dtype = "bool" if name in ("less", "less_equal", "equal") else None
    return node.elementwise(partial(apply, name, dtype=dtype), *operands)


def cast(node: OnnxNode, x: Tensor, dtype: np.dtype[np.generic]) -> Tensor:
    if dtype.name not in s.DTYPES:
        raise node.refusal(f"for {dtype} values")
    return node.elementwise(partial(apply, "cast", dtype=dtype.name), x) if isinstance(x, Computed) else x.astype(dtype)


RULES["Cast"] = lambda node, x: cast(node, x, node.get("to"))
RULES["CastLike"] = lambda node, x, like: cast(node, x, like.dtype)


@rule(" ".join([*_UFUNCS, *_MIRRORED]))
def _ufunc(node: OnnxNode, *operands: Tensor) -> Tensor:
    if node.operator in _MIRRORED:
        return ufunc(node, _MIRRORED[node.operator], *operands[::-1])
    name = _UFUNCS[node.operator]
    if getattr(np, name).nin == 1:
        return ufunc(node, name, *operands)
    return reduce(lambda a, b: ufunc(node, name, a, cast(node, b, a.dtype)), operands)


@rule("Where")
def _where(node: OnnxNode, *operands: Tensor) -> Tensor:
    if not any(isinstance(x, Computed) for x in operands):
        return np.asarray(np.where(*map(node.constant, operands)))
    return node.elementwise(partial(apply, "select"), *operands)


@rule("Clip")
def _clip(node: OnnxNode, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    for name, bound in (("maximum", node.get("min", low)), ("minimum", node.get("max", high))):
        if bound is not None:
            x = ufunc(node, name, x, np.array(bound, x.dtype) if isinstance(bound, float) else bound)
    return x


def _selu(node: OnnxNode, x: Expr) -> Expr:
    return apply("multiply", node.get("gamma", 1.0507010221), activations.elu(x, node.get("alpha", 1.6732631921)))


def _celu(node: OnnxNode, x: Expr) -> Expr:
    alpha = node.get("alpha", 1.0)
    return apply("multiply", alpha, activations.elu(apply("divide", x, alpha), 1))


_ACTIVATIONS: dict[str, Callable[..., Expr]] = {
    "Relu": lambda node, x: activations.relu(x),
    "LeakyRelu": lambda node, x: activations.leaky_relu(x, node.get("alpha", 0.01)),
    "PRelu": lambda node, x, slope: activations.leaky_relu(x, slope),
    "ThresholdedRelu": lambda node, x: apply("select", less(node.get("alpha", 1.0), x), x, 0),
    "Elu": lambda node, x: activations.elu(x, node.get("alpha", 1.0)),
    "Selu": _selu,
    "Celu": _celu,
    "Gelu": lambda node, x: activations.gelu(x, node.get("approximate") == "tanh"),
    "Sigmoid": lambda node, x: activations.sigmoid(x),
    "HardSigmoid": lambda node, x: activations.hard_sigmoid(x, node.get("alpha", 0.2), node.get("beta", 0.5)),
    "HardSwish": lambda node, x: apply("multiply", x, activations.hard_sigmoid(x, 1 / 6, 0.5)),
    "Swish": lambda node, x: apply("multiply", x, activations.sigmoid(apply("multiply", node.get("alpha", 1.0), x))),
    "Softplus": lambda node, x: activations.softplus(x),
    "Softsign": lambda node, x: apply("divide", x, apply("add", apply("absolute", x), 1)),
    "Mish": lambda node, x: apply("multiply", x, apply("tanh", activations.softplus(x))),
    "Erf": lambda node, x: apply("erf", x),
    "IsNaN": lambda node, x: apply("not_equal", x, x, dtype="bool"),
}


@rule(" ".join(_ACTIVATIONS))
def _activation(node: OnnxNode, *operands: Tensor) -> Tensor:
    return node.elementwise(partial(_ACTIVATIONS[node.operator], node), *operands)


RULES["Reciprocal"] = lambda node, x: ufunc(node, "divide", np.ones((), x.dtype), x)


def _log_softmax(numbers: list[Expr]) -> list[Expr]:
    top = reduce(s.greatest, numbers)
    total = s.apply("log", reduce(s.add, [s.apply("exp", s.sub(x, top)) for x in numbers]))
    return [s.sub(s.sub(x, top), total) for x in numbers]


@rule("Softmax LogSoftmax")
def _softmax(node: OnnxNode, x: Tensor) -> Tensor:
    axes = [node.get("axis", -1)] if node.version >= 13 else range(node.axis(x, node.get("axis", 1)), x.ndim)
    return node.along(x, axes, activations.softmax if node.operator == "Softmax" else _log_softmax)


def _total(node: OnnxNode, x: Tensor, axes: Sequence[int], is_mean: bool) -> Tensor:
    """Along the last axis it is a product with ones, whose source does not grow with the layer."""
    if [node.axis(x, axis) for axis in axes] == [x.ndim - 1]:
        total = product(node, x, np.ones((x.shape[-1], 1)))
    else:
        total = node.along(x, axes, lambda numbers: [reduce(s.add, numbers)])
    return ufunc(node, "divide", total, np.array(math.prod(x.shape[k] for k in axes), x.dtype)) if is_mean else total


def _squares(numbers: list[Expr]) -> Expr:
    return reduce(s.add, [s.mul(x, x) for x in numbers])


_REDUCERS: dict[str, Callable[[list[Expr]], Expr]] = {
    "ReduceProd": partial(reduce, s.mul),
    "ReduceSumSquare": _squares,
    "ReduceL2": lambda numbers: s.apply("sqrt", _squares(numbers)),
    "ReduceMax": partial(reduce, s.greatest),
    "ReduceMin": partial(reduce, s.least),
    "ArgMax": activations.argmax,
}


@rule(" ".join(["ReduceSum ReduceMean", *_REDUCERS]))
def _reduce(node: OnnxNode, x: Tensor, axes: Tensor | None = None) -> Tensor:
    chosen = node.get("axes", []) if axes is None else node.constant(axes).ravel().tolist()
    if node.operator == "ArgMax":
        chosen = [node.get("axis", 0)]
    if x.dtype.kind != "f" or node.get("select_last_index") or (node.get("noop_with_empty_axes") and not chosen):
        raise node.refusal("for integers, or with these options")
    chosen = tuple(chosen or range(x.ndim))
    if node.operator in _REDUCERS:
        result: Tensor = node.along(x, chosen, lambda numbers: [_REDUCERS[node.operator](numbers)])
    else:
        result = _total(node, x, chosen, is_mean=node.operator == "ReduceMean")
    return result if node.get("keepdims", 1) else rearranged(result, partial(np.squeeze, axis=chosen))


@rule("BatchNormalization")
def _batch_normalization(node: OnnxNode, x: Tensor, *constants: Tensor) -> Tensor:
    if node.get("training_mode") or len(node.outputs) > 1 or not node.get("spatial", 1):
        raise node.refusal("while training")
    scale, bias, mean, variance = (node.constant(c).astype(x.dtype).reshape(-1, *[1] * (x.ndim - 2)) for c in constants)
    factor = scale / np.sqrt(variance + node.get("epsilon", 1e-5))
    return ufunc(node, "add", ufunc(node, "multiply", x, factor), bias - mean * factor)


@rule("LayerNormalization")
def _layer_normalization(node: OnnxNode, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor:
    axes = range(node.axis(x, node.get("axis", -1)), x.ndim)
    centred = ufunc(node, "subtract", x, _total(node, x, axes, is_mean=True))
    spread = _total(node, ufunc(node, "multiply", centred, centred), axes, is_mean=True)
    variance = ufunc(node, "add", spread, np.array(node.get("epsilon", 1e-5), x.dtype))
    scaled = ufunc(node, "multiply", ufunc(node, "divide", centred, ufunc(node, "sqrt", variance)), scale)
    return scaled if bias is None else ufunc(node, "add", scaled, bias)


@rule("MatMul")
def product(node: OnnxNode, x: Tensor, weights: Tensor) -> Tensor:
    x, weights = node.computed(x), node.constant(weights)
    node.require_rows_apart(x)
    if weights.ndim > 2 or x.dtype.kind != "f":
        raise node.refusal("for integers, or with a stack of matrices")
    rows = x.places.reshape(-1, x.shape[-1])
    found = [vectors.dense(Computed(x.vector, row).flat(), weights.reshape(len(weights), -1)) for row in rows]
    vector = found[0] if len(found) == 1 else vectors.of([item for each in found for item in vectors.items(each)])
    return Computed.of(vector, x.shape[:-1] + weights.shape[1:])


@rule("Gemm")
def _gemm(node: OnnxNode, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    if node.get("transA"):
        raise node.refusal("across rows")
    weights = node.constant(weights) * node.get("alpha", 1.0)
    result = product(node, x, weights.T if node.get("transB") else weights)
    if bias is None or not (beta := node.get("beta", 1.0)):
        return result
    return ufunc(node, "add", result, bias if beta == 1 else ufunc(node, "multiply", bias, np.array(beta, bias.dtype)))
