"""Lets XGBoost's own matrices, boosters and classifiers take stand-ins, through their private names."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from functools import cache, lru_cache, partial, reduce, wraps
from typing import Any
from weakref import WeakKeyDictionary

import awkward as ak
import numpy as np

from distrag.columns.lazy import is_lazy_array
from distrag.patches import AFTER_FUSE, Patch, imported_with
from distrag.trace.libraries.models.boosters import PredictOptions, SavedBooster, TrainedBooster
from distrag.trace.libraries.models.scoring import Scoring
from distrag.trace.standins.awkward_adapter import DeferredArray
from distrag.trace.standins.base import StandIn, current, has_stand_ins, on_real_values, record
from distrag.trace.standins.matrices import as_numpy, columns_of, is_deferred_matrix, without_mask
from distrag.trace.standins.stacking import complete, width_of
from distrag.trace.tracer import Tracer
from distrag.trace.tree import leaves

_HANDED = "it is handed to XGBoost"
# With any other argument, the call is the library's.
OF_DMATRIX = frozenset({"missing", "silent", "feature_names", "feature_types", "nthread", "enable_categorical"})
OF_PREDICT = frozenset({"output_margin", "validate_features", "iteration_range", "strict_shape"})
_CHANGES_OF_A_BOOSTER = ("update", "boost", "load_model", "load_config", "set_param", "__setstate__")

# Saving a booster takes tens of milliseconds. From the first fused call on, patches tell when one changes.
_saved: WeakKeyDictionary[Any, SavedBooster] = WeakKeyDictionary()


def _as_saved(booster: Any) -> SavedBooster:
    if current() is None:
        return SavedBooster(bytes(booster.save_raw()))
    if booster not in _saved:
        _saved[booster] = SavedBooster(bytes(booster.save_raw()))
    return _saved[booster]


def _changing(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def change(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(self, *args, **kwargs)
        finally:
            _saved.pop(self, None)

    return change


_trained = lru_cache(maxsize=256)(TrainedBooster)


def scored(booster: Any, matrix: Any, width: int, given: Mapping[str, Any], as_dmatrix: bool) -> Any:
    """An Awkward array of answers. The library has taken these arguments for an example row."""
    first, last = given.get("iteration_range", (0, 0))
    is_margin = bool(given.get("output_margin")) or given.get("predict_type") == "margin"
    missing = np.nan if given.get("missing") is None or np.isnan(given["missing"]) else float(given["missing"])
    options = PredictOptions((int(first), int(last)), is_margin, missing, bool(given.get("strict_shape")), as_dmatrix)
    trained = _trained(_as_saved(booster), options)
    # Of a copy, since a write to the matrix could reach views of it.
    rows = record(ak.copy, (matrix,), {}) if isinstance(matrix, StandIn) else matrix
    columns = [without_mask(rows[:, k]) for k in range(width)]
    return Scoring(trained)(*columns, *[np.nan] * (trained.features - width))


def is_only_typed(x: Any) -> bool:
    """A collection, a tracer, or the typetracer that `map_partitions` tries a function on."""
    return isinstance(x, Tracer) or is_lazy_array(x) or (isinstance(x, ak.Array) and ak.backend(x) == "typetracer")


def deferred_width(array: Any) -> int | None:
    """The number of columns, if this is a matrix that is still to be computed."""
    if isinstance(array, StandIn):
        is_own = is_deferred_matrix(array) or (isinstance(array, DeferredArray) and array._recording is current())
        return width_of(array._node.meta.item) if is_own and not array._node.meta.obstacle else None
    return width_of(array.layout.form.type) if is_only_typed(array) else None


def options_given(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that ask for something. XGBoost's own callers pass the others as None or False."""
    return {name: x for name, x in options.items() if x is not None and x is not False}


def example_row(width: int) -> np.ndarray:
    return np.zeros((1, width), np.float32)


@cache
def _deferred_dmatrix(dmatrix: type) -> type:
    class DeferredDMatrix(dmatrix):  # type: ignore[misc]
        """It is made for real when anything but `predict` needs it."""

        @property
        def handle(self) -> Any:
            (matrix, _), options = self.__dict__.pop("_waiting"), self.__dict__.pop("_options")
            self.__class__ = dmatrix
            on_real_values(self.__init__, (matrix,), options, _HANDED)  # type: ignore[misc]
            return self.handle

        def __del__(self) -> None:
            """It has nothing to free."""

    return DeferredDMatrix


def _making_dmatrix(original: Callable[..., None]) -> Callable[..., None]:
    @wraps(original)
    def make(self: Any, data: Any, *args: Any, **kwargs: Any) -> None:
        if not has_stand_ins((data, *args, *kwargs.values())):
            original(self, data, *args, **kwargs)
            return
        dmatrix, options = sys.modules["xgboost"].DMatrix, options_given(kwargs)
        width = deferred_width(data) if isinstance(data, StandIn) and type(self) is dmatrix else None
        if not width or args or not options.keys() <= OF_DMATRIX or has_stand_ins(leaves(options)):
            on_real_values(original, (self, data, *args), kwargs, _HANDED)
            return
        example = dmatrix(example_row(width), **options)
        rows = record(complete if data._node.meta.has_options else ak.copy, (data,), {})
        vars(self).update({name: x for name, x in vars(example).items() if name != "handle"})
        vars(self).update(_waiting=(rows, example), _options=options)
        self.__class__ = _deferred_dmatrix(dmatrix)

    return make


def _predicting(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def predict(self: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        matrix, example = getattr(data, "__dict__", {}).get("_waiting", (None, None))
        if not (width := deferred_width(matrix)) or args or not options_given(kwargs).keys() <= OF_PREDICT:
            return original(self, data, *args, **kwargs)
        original(self, example, **kwargs)
        return as_numpy(scored(self, matrix, width, {**kwargs, "missing": example.missing}, as_dmatrix=True))

    return predict


def _predicting_in_place(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def predict(self: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        # The library refuses an Awkward array by its type, and its estimators then make a DMatrix.
        if isinstance(data, ak.Array) or not has_stand_ins((data, *kwargs.values())):
            return original(self, data, *args, **kwargs)
        if not (width := deferred_width(data)) or args or kwargs.get("base_margin") is not None:
            return on_real_values(original, (self, data, *args), kwargs, _HANDED)
        original(self, example_row(width), **kwargs)
        return as_numpy(scored(self, data, width, kwargs, as_dmatrix=False))

    return predict


def _classes(self: Any, scores: Callable[..., Any], output_margin: bool = False) -> Any:
    found = scores(output_margin=output_margin)
    if output_margin:
        return found
    if found.ndim == 2:
        return np.argmax(found, axis=1) if self.n_classes_ != 2 else (found > 0.5).astype(np.float64)
    return found.astype(np.int32) if self.objective == "multi:softmax" else (found > 0.5).astype(np.int64)


def _probabilities(self: Any, scores: Callable[..., Any]) -> Any:
    if self.objective != "multi:softmax":
        found = scores()
        return found if found.ndim == 2 else np.column_stack([1.0 - found, found])
    margins = scores(output_margin=True)
    columns = columns_of(margins) if is_deferred_matrix(margins) else list(margins.T)
    top = reduce(np.maximum, columns)
    powers = [np.exp(column - top) for column in columns]
    total = reduce(np.add, powers)
    return np.column_stack([power / total for power in powers])


def _classifying(finish: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """A classifier's own last steps take lengths, and write into real arrays."""

    @wraps(original)
    def classify(self: Any, X: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(X, StandIn) or not deferred_width(X) or args:
            return original(self, X, *args, **kwargs)
        own = {name: kwargs.pop(name) for name in ("output_margin",) if name in kwargs and finish is _classes}
        return finish(self, partial(sys.modules["xgboost"].XGBModel.predict, self, X, **kwargs), **own)

    return classify


@AFTER_FUSE.wraps("XGBoost's matrices, boosters and classifiers take stand-ins.")
def _patches() -> Iterator[Patch]:
    if xgboost := imported_with("xgboost", "XGBClassifier"):
        yield xgboost.DMatrix, "__init__", _making_dmatrix
        yield xgboost.Booster, "predict", _predicting
        yield xgboost.Booster, "inplace_predict", _predicting_in_place
        yield xgboost.XGBClassifier, "predict", partial(_classifying, _classes)
        yield xgboost.XGBClassifier, "predict_proba", partial(_classifying, _probabilities)
        for name in _CHANGES_OF_A_BOOSTER:
            yield xgboost.Booster, name, _changing
