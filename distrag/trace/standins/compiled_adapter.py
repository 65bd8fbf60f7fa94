"""Gives real values to compiled code that would look at a stand-in's own type: Numba's, PyTorch's and others."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

from distrag.patches import AFTER_FUSE, Patch, imported_with
from distrag.trace.standins.base import StandIn, has_stand_ins, on_real_values


def _dispatching(_: None) -> Callable[..., Any]:
    dispatch = sys.modules["numba._dispatcher"].Dispatcher.__call__

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or has_stand_ins(args) or tuple in map(type, args):
            return on_real_values(dispatch, (self, *args), kwargs, "it is handed to Numba")
        return dispatch(self, *args)

    return call


def _encoding(original: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, o: o._real("json") if isinstance(o, StandIn) else original(self, o)


def _given_real_values(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        given = (*args, *kwargs.values())
        if not has_stand_ins(given) and not any(has_stand_ins(x.values()) for x in given if type(x) is dict):
            return original(*args, **kwargs)
        return on_real_values(original, args, kwargs, "it is handed to compiled code")

    return call


@AFTER_FUSE.wraps("Numba's functions, `json`, pandas, PyTorch and ONNX Runtime are given the values of stand-ins.")
def _patches() -> Iterator[Patch]:
    if pandas := imported_with("pandas", "DataFrame"):
        yield pandas.DataFrame, "__init__", _given_real_values
        yield pandas.Series, "__init__", _given_real_values
        yield pandas.Index, "__new__", _given_real_values
    if torch := imported_with("torch", "from_numpy"):
        yield torch, "from_numpy", _given_real_values
    if sessions := sys.modules.get("onnxruntime.capi.onnxruntime_inference_collection"):
        yield sessions.Session, "run", _given_real_values
    yield json.JSONEncoder, "default", _encoding
    if registry := sys.modules.get("numba.core.registry"):
        yield registry.CPUDispatcher, "__call__", _dispatching
