"""Lets a patch change what a function does, and so reach the names under which it was imported before."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any


def _forward(*args: Any, _distrag_call: Callable[..., Any], **kwargs: Any) -> Any:
    return _distrag_call(*args, **kwargs)


def _twin(function: FunctionType) -> FunctionType:
    twin = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


class Bodies:
    """An owner for `patches`. Each attribute is what the module's function of that name does."""

    _module: ModuleType
    originals: dict[str, FunctionType]

    def __init__(self, module: ModuleType) -> None:
        functions = {name: x for name, x in vars(module).items() if isinstance(x, FunctionType) and not x.__closure__}
        originals = {name: _twin(function) for name, function in functions.items()}
        vars(self).update(originals, originals=originals, _module=module)

    def __setattr__(self, name: str, body: Callable[..., Any]) -> None:
        function, original, vars(self)[name] = getattr(self._module, name), self.originals[name], body
        # In this order, because another thread may call it between any two steps.
        if body is original:
            function.__code__, function.__kwdefaults__ = original.__code__, original.__kwdefaults__
            if function.__wrapped__ is original:
                del function.__wrapped__
        else:
            function.__kwdefaults__ = {**(original.__kwdefaults__ or {}), "_distrag_call": body}
            function.__code__ = _forward.__code__
            vars(function).setdefault("__wrapped__", original)  # for its signature

    def __str__(self) -> str:
        return f"{self._module.__name__}, in place"


bodies_of = functools.cache(Bodies)
