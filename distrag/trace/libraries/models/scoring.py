"""A trained model as a function of arrays: eager ones through its library, and all others inside the kernel."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import awkward as ak
import numpy as np

from distrag.columns.lazy import is_lazy, is_lazy_array
from distrag.compiler.ir import lists, vectors
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr
from distrag.compiler.ir.values import Num, Scope, Value
from distrag.trace.standins.base import applied, has_stand_ins
from distrag.trace.table import Operation, is_number, lowers_itself
from distrag.trace.tracer import trace_among
from distrag.trace.traversal import elementwise, number
from distrag.trace.types import is_text


class Trained(ABC):
    """One way to evaluate one model. Two with the same `digest` give the same answers.

    A row of `features` numbers gives an array of this `dtype` and `shape`, which has one dimension or none.
    """

    name: str
    digest: str
    features: int
    dtype: str
    shape: tuple[int, ...]

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Trained) and other.digest == self.digest

    @abstractmethod
    def predict(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        """The library's own answers, for one row or more."""

    @abstractmethod
    def outputs(self, scope: Scope, features: Sequence[Expr]) -> list[Expr]:
        """The answer for one row. It raises `Unsupported` with the name of what no kernel can do."""

    def require_numbers(self, features: Sequence[Any]) -> None:
        for x in features:
            dtype = x.dtype if hasattr(x, "dtype") else np.asarray(x).dtype
            if dtype.kind not in "biuf":
                raise TypeError(f"the features of {self.name} must be real numbers, not {dtype}")

    def on_columns(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        rows = len(columns[0])
        return self.predict(columns).reshape(rows, *self.shape) if rows else np.zeros((0, *self.shape), self.dtype)

    def value(self, scope: Scope, features: Sequence[Expr]) -> Value:
        outputs = [s.cast(x, self.dtype) for x in self.outputs(scope, features)]
        assert len(outputs) == math.prod(self.shape)
        if not self.shape:
            return Num(outputs[0])
        vector = vectors.of(outputs)
        return lists.tabulated(scope, s.const(len(outputs)), lambda _, k: Num(vectors.at(vector, k)), len(outputs))


@lowers_itself
@dataclass(frozen=True)
class Scoring:
    """A model as a function of Awkward arrays and numbers, one for each feature. Graphs and traces hold this."""

    trained: Trained
    is_elementwise: ClassVar[bool] = True
    nout: ClassVar[int] = 1

    @property
    def __name__(self) -> str:
        return self.trained.name

    def __dask_tokenize__(self) -> str:
        return self.trained.digest

    def __call__(self, *args: Any) -> Any:
        if trace_among(args) or has_stand_ins(args):
            return applied(self, *args)
        if lazy := [x for x in args if is_lazy_array(x)]:
            # dask-awkward would turn an error in finding the type into a warning.
            self(*[ak.Array(x.layout) if is_lazy_array(x) else 0.0 if is_lazy(x) else x for x in args])
            return lazy[0].__array_ufunc__(self, "__call__", *args)
        return self._eagerly(args)

    def _eagerly(self, args: Sequence[Any]) -> ak.Array:
        """For arrays on the host, and for typetracers."""
        trained, places = self.trained, [k for k, x in enumerate(args) if not is_number(x)]

        def score(layouts: Any, **_: Any) -> ak.contents.Content | None:
            given = layouts if len(places) > 1 else [layouts]
            if any(x.is_record or is_text(x) for x in given):
                raise TypeError(f"the features of {trained.name} must be real numbers, not records or strings")
            if not all(x.is_unknown or x.is_numpy for x in given):
                return None
            leaves = [x.to_NumpyArray(np.dtype(np.float64)) if x.is_unknown else x for x in given]
            trained.require_numbers([*leaves, *filter(is_number, args)])
            if ak.backend(*leaves) == "typetracer":
                for leaf in leaves:
                    ak.typetracer.touch_data(leaf)
                return _layout(trained.on_columns([np.zeros(0)])).to_typetracer(forget_length=True)
            columns = dict(enumerate(args)) | dict(zip(places, map(ak.to_numpy, leaves), strict=True))
            return _layout(trained.on_columns(np.broadcast_arrays(*columns.values())))

        return ak.transform(score, *[args[k] for k in places], numpy_to_regular=True, broadcast_parameters_rule="none")

    def lower(self, op: Operation, *args: Any) -> Value:
        return elementwise(
            op.scope,
            list(map(op.value, args)),
            lambda scope, items: self.trained.value(scope, list(map(number, items))),
        )


def _layout(answers: np.ndarray) -> ak.contents.Content:
    return ak.from_numpy(answers, regulararray=True, highlevel=False)
