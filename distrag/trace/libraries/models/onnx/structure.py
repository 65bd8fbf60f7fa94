"""ONNX's operators that move numbers or work with shapes."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from distrag.compiler.ir import scalar as s
from distrag.compiler.ir import vectors
from distrag.compiler.ir.expr import Expr
from distrag.trace.libraries.models.onnx.tensors import Computed, OnnxNode, Tensor, rearranged, rule


@rule("Identity ZipMap")
def _identity(node: OnnxNode, x: Tensor) -> Tensor:
    return x


@rule("Dropout")
def _dropout(node: OnnxNode, x: Tensor, ratio: Tensor | None = None, is_training: Tensor | None = None) -> Tensor:
    if is_training is not None and node.constant(is_training):
        raise node.refusal("while training")
    return x


@rule("Constant")
def _constant(node: OnnxNode) -> Tensor:
    ((name, value),) = node.attributes.items()
    if name == "sparse_value":
        raise node.refusal("for sparse tensors")
    return np.asarray(value, np.float32 if name.startswith("value_float") else None)


@rule("ConstantOfShape")
def _constant_of_shape(node: OnnxNode, shape: Tensor) -> Tensor:
    return np.broadcast_to(node.get("value", np.zeros(1, np.float32)).ravel()[0], node.constant(shape))


@rule("Shape")
def _shape(node: OnnxNode, x: Tensor) -> Tensor:
    return np.array(node.shape_of(x)[node.get("start", 0) : node.get("end")], np.int64)


def _reshaped(node: OnnxNode, x: Tensor, shape: list[int]) -> Tensor:
    if -1 in shape:
        shape[shape.index(-1)] = math.prod(node.shape_of(x)) // -math.prod(shape)
    if isinstance(x, Computed) and node.batch != 1:
        if shape[:1] != [node.batch]:
            raise node.refusal("across rows")
        shape[0] = 1
    return rearranged(x, lambda items: items.reshape(shape))


@rule("Reshape")
def _reshape(node: OnnxNode, x: Tensor, shape: Tensor) -> Tensor:
    sizes = enumerate(node.constant(shape).tolist())
    return _reshaped(node, x, [size if size or node.get("allowzero") else node.shape_of(x)[k] for k, size in sizes])


@rule("Flatten")
def _flatten(node: OnnxNode, x: Tensor) -> Tensor:
    return _reshaped(node, x, [math.prod(node.shape_of(x)[: node.get("axis", 1)]), -1])


@rule("Squeeze")
def _squeeze(node: OnnxNode, x: Tensor, axes: Tensor | None = None) -> Tensor:
    single = [k for k, size in enumerate(node.shape_of(x)) if size == 1]
    chosen = node.get("axes", single) if axes is None else node.constant(axes)
    return rearranged(x, partial(np.squeeze, axis=tuple(node.axis(x, axis) for axis in chosen)))


@rule("Unsqueeze")
def _unsqueeze(node: OnnxNode, x: Tensor, axes: Tensor | None = None) -> Tensor:
    chosen = node.get("axes") if axes is None else node.constant(axes).ravel()
    return rearranged(x, partial(np.expand_dims, axis=[node.axis(x, axis, x.ndim + len(chosen)) for axis in chosen]))


@rule("Transpose")
def _transpose(node: OnnxNode, x: Tensor) -> Tensor:
    order = node.get("perm", range(x.ndim)[::-1])
    for axis in order[1:]:  # the rows must stay first
        node.axis(x, axis)
    return rearranged(x, lambda items: items.transpose(order))


@rule("Expand")
def _expand(node: OnnxNode, x: Tensor, shape: Tensor) -> Tensor:
    wanted = np.broadcast_shapes(node.shape_of(x), tuple(node.constant(shape)))
    if isinstance(x, Computed) and node.batch != 1:
        node.for_one_row(x, len(wanted))
        wanted = (1, *wanted[1:])
    return rearranged(x, lambda items: np.broadcast_to(items, wanted))


@rule("Gather")
def _gather(node: OnnxNode, x: Tensor, indices: Tensor) -> Tensor:
    return rearranged(x, lambda items: np.take(items, node.constant(indices), node.axis(x, node.get("axis", 0))))


@rule("ArrayFeatureExtractor")
def _extract(node: OnnxNode, x: Tensor, indices: Tensor) -> Tensor:
    axis = node.axis(x, -1)
    return rearranged(x, lambda items: np.atleast_2d(np.take(items, node.constant(indices).ravel(), axis)))


@rule("Slice")
def _slice(node: OnnxNode, x: Tensor, *bounds: Tensor | None) -> Tensor:
    names = ("starts", "ends", "axes", "steps")
    given = dict(node.attributes)
    given.update({name: node.constant(b).tolist() for name, b in zip(names, bounds, strict=False) if b is not None})
    count, index = len(given["starts"]), [slice(None)] * x.ndim
    axes, steps = given.get("axes", range(count)), given.get("steps", [1] * count)
    for start, end, axis, step in zip(given["starts"], given["ends"], axes, steps, strict=True):
        if not (start == 0 and step == 1 and end >= 2**31 - 1):
            index[node.axis(x, axis)] = slice(start, end, step)
    return rearranged(x, lambda items: items[tuple(index)])


@rule("Split")
def _split(node: OnnxNode, x: Tensor, sizes: Tensor | None = None) -> list[Tensor]:
    axis, count = node.axis(x, node.get("axis", 0)), len(node.outputs)
    given = node.get("split", [-(-x.shape[axis] // count)] * count) if sizes is None else node.constant(sizes)
    parts = np.split(np.arange(x.shape[axis]), np.cumsum(given)[:-1])
    return [rearranged(x, partial(np.take, indices=part, axis=axis)) for part in parts]


@rule("Concat")
def _concat(node: OnnxNode, *parts: Tensor) -> Tensor:
    first = next((x for x in parts if isinstance(x, Computed)), None)
    if first is None:
        return np.concatenate(list(map(node.constant, parts)), node.get("axis"))
    numbers, places = list[Expr](), []
    for part in parts:
        x = node.for_one_row(part, first.ndim)
        own = x.numbers() if isinstance(x, Computed) else [s.param(value, x.dtype.name) for value in x.ravel()]
        places.append(len(numbers) + np.arange(len(own)).reshape(x.shape))
        numbers += own
    return Computed(vectors.of(numbers), np.concatenate(places, node.axis(first, node.get("axis"))))
