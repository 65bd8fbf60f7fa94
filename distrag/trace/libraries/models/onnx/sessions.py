"""An ONNX model as a function of features: which of its inputs and outputs count, and how its graph is walked."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from distrag.compiler.ir import scalar as s
from distrag.compiler.ir import vectors
from distrag.compiler.ir.expr import Expr, Unsupported
from distrag.compiler.ir.values import Scope
from distrag.extras import imported
from distrag.trace.libraries.models.onnx import arithmetic, classical, structure  # noqa: F401 (they fill RULES)
from distrag.trace.libraries.models.onnx.tensors import RULES, Computed, OnnxNode, Tensor
from distrag.trace.libraries.models.scoring import Trained

# Stands for the number of rows where a graph computes with shapes. No layer is likely to be as wide.
_ANY_BATCH = 10_007
_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")


class OnnxInput(NamedTuple):
    """`shape` is that of one row."""

    name: str
    dtype: str
    shape: tuple[int, ...]


class TrainedOnnx(Trained):
    """Features fill the graph's inputs in order. Its outputs of reals, or else all others, are laid end to end."""

    def __init__(self, content: bytes, name: str, folder: str = "") -> None:
        onnx, _ = imported("onnx", "ml"), imported("onnxruntime", "ml")
        self.name = name
        try:
            model = onnx.load_model_from_string(content)
            onnx.load_external_data_for_model(model, folder)
            _without_maps(model.graph)
            self.content: bytes = model.SerializeToString()
            self.digest = f"{hashlib.sha256(self.content).hexdigest()} {name}"
            session = _session(self.content)
        except Exception as error:  # protobuf, ONNX and ONNX Runtime each have their own kinds
            raise ValueError(f"{name} is damaged, or is neither an XGBoost nor an ONNX model: {error}") from error
        declared = {x.name: x.type.tensor_type.elem_type for x in model.graph.input}
        self.inputs, batches = [], set()
        for x in session.get_inputs():
            dtype = onnx.helper.tensor_dtype_to_np_dtype(declared[x.name] or onnx.TensorProto.STRING)
            if dtype.kind not in "biuf" or not x.shape or not all(isinstance(size, int) for size in x.shape[1:]):
                raise ValueError(
                    f"{name} must take rows of a fixed count of numbers, but {x.name!r} is {x.type} {x.shape}"
                )
            self.inputs.append(OnnxInput(x.name, dtype.name, tuple(x.shape[1:])))
            batches.add(x.shape[0] if isinstance(x.shape[0], int) and x.shape[0] > 0 else None)
        if len(batches) != 1:
            raise ValueError(f"{name} must have inputs that all take the same number of rows")
        self.batch: int | None = batches.pop()
        self.features = sum(math.prod(x.shape) for x in self.inputs)
        self._describe_outputs(session)

    def _describe_outputs(self, session: Any) -> None:
        rows = self.batch or 3
        try:
            answers = session.run(None, self._feed([np.zeros(rows)] * self.features))
        except Exception as error:
            raise ValueError(f"{self.name} cannot be run: {error}") from error
        arrays = {x.name: y for x, y in zip(session.get_outputs(), answers, strict=True) if isinstance(y, np.ndarray)}
        reals = {name: y for name, y in arrays.items() if y.dtype.kind == "f"}
        chosen = reals or {name: y for name, y in arrays.items() if y.dtype.kind in "biu"}
        if not chosen or any(rows != 1 and y.shape[:1] != (rows,) for y in chosen.values()):
            raise ValueError(f"{self.name} must give numbers for each row")
        self.results, self.dtype = list(chosen), np.result_type(*chosen.values()).name
        width = sum(y.size for y in chosen.values()) // rows
        self.shape = () if width == 1 else (width,)

    def _feed(self, columns: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        feed, rest = {}, iter(columns)
        with np.errstate(all="ignore"):
            for x in self.inputs:
                own = [next(rest).astype(x.dtype, copy=False) for _ in range(math.prod(x.shape))]
                feed[x.name] = np.column_stack(own).reshape(-1, *x.shape)
        return feed

    def predict(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        rows, session = len(columns[0]), _session(self.content)
        batch = self.batch or rows
        feed = self._feed([np.pad(column, (0, -rows % batch)) for column in columns])
        parts = []
        for start in range(0, rows, batch):
            answers = session.run(self.results, {name: x[start : start + batch] for name, x in feed.items()})
            parts.append(np.hstack([answer.reshape(batch, -1) for answer in answers]))
        return np.vstack(parts)[:rows]

    def outputs(self, scope: Scope, features: Sequence[Expr]) -> list[Expr]:
        constants, nodes = _parsed(self.content, tuple(self.results), self.batch or _ANY_BATCH)
        known: dict[str, Tensor | None] = {"": None, **constants}
        rest = iter(features)
        for x in self.inputs:
            if x.dtype not in s.DTYPES:
                raise Unsupported(f"{x.dtype} values are not fused")
            own = [s.cast(next(rest), x.dtype) for _ in range(math.prod(x.shape))]
            known[x.name] = Computed.of(vectors.of(own), (1, *x.shape))
        needed = {*self.results, *[name for node in nodes for name in node.inputs]}
        for node in nodes:
            if node.operator not in RULES:
                raise node.refusal()
            made = RULES[node.operator](node, *[known[name] for name in node.inputs])
            pairs = zip(node.outputs, made if isinstance(made, list) else [made], strict=False)
            known.update({name: x for name, x in pairs if name and x is not None})
            if lacking := needed.intersection(node.outputs) - known.keys():
                raise node.refusal(f"for its output {min(lacking)!r}")
        results = [known[name] for name in self.results]
        if not all(isinstance(x, Computed) for x in results):
            raise Unsupported("one of its outputs is constant")
        return [number for x in results if isinstance(x, Computed) for number in x.numbers()]


def _without_maps(graph: Any) -> None:
    """A classifier's dict of probabilities for each row becomes the tensor that it is made from."""
    for node in graph.node:
        for output in graph.output:
            if node.op_type == "ZipMap" and output.name in node.output:
                node.op_type, node.domain = "Identity", ""
                node.ClearField("attribute")
                output.ClearField("type")


@lru_cache(maxsize=64)
def _session(content: bytes) -> Any:
    runtime = imported("onnxruntime", "ml")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1  # a task has one core, and a pool of threads does not survive a fork
    options.log_severity_level = 4  # errors are raised, and need not be printed too
    return runtime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


@lru_cache(maxsize=64)
def _parsed(content: bytes, results: tuple[str, ...], batch: int) -> tuple[Mapping[str, np.ndarray], list[OnnxNode]]:
    """The constants, and in their order the nodes that the results need."""
    onnx = imported("onnx", "ml")
    model = onnx.load_model_from_string(content)
    if model.functions:
        model = import_module("onnx.inliner").inline_local_functions(model)
    versions = {x.domain: x.version for x in model.opset_import}

    def plain(value: Any) -> Any:
        if isinstance(value, onnx.TensorProto):
            return onnx.numpy_helper.to_array(value)
        if isinstance(value, list) and value and isinstance(value[0], bytes):
            return list(map(plain, value))
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    makers = {name: node for node in model.graph.node for name in node.output if name}
    constants = {x.name: plain(x) for x in model.graph.initializer}
    if model.graph.sparse_initializer:
        raise Unsupported("its sparse tensors are not fused")
    nodes, stack = [], list(results)
    while stack:
        if (node := makers.get(stack[-1])) is None:
            stack.pop()
        elif waiting := [name for name in node.input if name in makers]:
            stack += waiting
        else:
            attributes = {x.name: plain(onnx.helper.get_attribute_value(x)) for x in node.attribute}
            if node.op_type == "Cast":
                attributes["to"] = onnx.helper.tensor_dtype_to_np_dtype(attributes["to"])
            operator = node.op_type if node.domain in _DOMAINS else f"{node.domain}.{node.op_type}"
            version = versions.get(node.domain, max(versions.values()))
            nodes.append(OnnxNode(operator, version, list(node.input), list(node.output), attributes, batch))
            for name in node.output:
                makers.pop(name, None)
    return constants, nodes
