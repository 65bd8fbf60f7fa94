"""Evaluates the model of coffea's `xgboost_wrapper` inside the kernel, through the wrapper's private names."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

import awkward as ak
import numpy as np

from distrag.patches import AFTER_FUSE, ENABLED, TRACING, Patch, imported_with
from distrag.trace.libraries.models.xgboost_adapter import (
    OF_DMATRIX,
    OF_PREDICT,
    deferred_width,
    example_row,
    is_only_typed,
    options_given,
    scored,
)
from distrag.trace.standins.awkward_adapter import DeferredArray
from distrag.trace.standins.matrices import as_numpy
from distrag.trace.tree import leaves, map_arguments, map_leaves

_WRAPPER = "coffea.ml_tools.xgboost_wrapper"


def _as_wrapper_would(wrapper: Any, data: Any, dmat_args: Any = None, predict_args: Any = None) -> Any:
    """What coffea's own `numpy_call` gives, as an Awkward array, if that can wait."""
    own, width = sys.modules[_WRAPPER].xgboost_wrapper, deferred_width(data)
    for_matrix, for_predict = dmat_args or {}, predict_args or {}
    is_plain = options_given(for_matrix).keys() <= OF_DMATRIX and options_given(for_predict).keys() <= OF_PREDICT
    if not width or not is_plain or type(wrapper).validate_numpy_input is not own.validate_numpy_input:
        return NotImplemented
    wrapper._call_numpy(example_row(width), dmat_args, predict_args)
    options = {**for_predict, "missing": for_matrix.get("missing")}
    return scored(wrapper.xgbooster, data, width, options, as_dmatrix=True)


def _on_stand_ins(wrapper: Any, args: Any, kwargs: Any) -> Any:
    """For a subclass with a `numpy_call` of its own."""

    def converted(x: Any) -> Any:
        is_plain = isinstance(x, DeferredArray) and deferred_width(x) and not x._node.meta.has_options
        return as_numpy(x) if is_plain else ak.to_numpy(x) if isinstance(x, ak.Array) else x

    args, kwargs = map_arguments(converted, tuple(args), kwargs)
    found = wrapper._call_numpy(*args, **kwargs)
    return map_leaves(lambda x: ak.from_numpy(x) if isinstance(x, np.ndarray) else x, found)


def _wrapping(_: None) -> Callable[..., Any]:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        own = sys.modules[_WRAPPER].xgboost_wrapper
        given = leaves((args, kwargs))
        has_stand_in = any(isinstance(x, DeferredArray) for x in given)
        if not has_stand_in and not any(map(is_only_typed, given)):
            return super(own, self).__call__(*args, **kwargs)
        prepared, found = self.prepare_awkward(*args, **kwargs), NotImplemented
        if type(self).numpy_call is own.numpy_call:
            found = _as_wrapper_would(self, *prepared[0], **prepared[1])
        if found is NotImplemented and has_stand_in:
            found = _on_stand_ins(self, *prepared)
        if found is NotImplemented:
            return super(own, self).__call__(*args, **kwargs)
        return self.postprocess_awkward(found, *args, **kwargs)

    return call


def _wrapper_patches() -> Iterator[Patch]:
    if module := imported_with(_WRAPPER, "xgboost_wrapper"):
        yield module.xgboost_wrapper, "__call__", _wrapping


for period in (AFTER_FUSE, ENABLED, TRACING):
    period.wraps("coffea's `xgboost_wrapper` evaluates its model inside the kernel.")(_wrapper_patches)
