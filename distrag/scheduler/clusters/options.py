"""Checks of the options that users give, with errors that say what to write instead."""

from __future__ import annotations

import difflib
import inspect
import operator
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from dask.utils import parse_bytes

from distrag.extras import how_to_add


def missing_extra(kind: str, error: ImportError) -> ImportError:
    return ImportError(f"distrag.cluster({kind!r}) lacks a package ({error}); {how_to_add(kind)}")


def parameters(*functions: Callable[..., Any]) -> set[str]:
    found = (parameter for function in functions for parameter in inspect.signature(function).parameters.values())
    return {each.name for each in found if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}


def refuse_unknown(kind: str, given: Iterable[str], known: Collection[str], library: str) -> None:
    for name in given:
        if name not in known:
            similar = difflib.get_close_matches(name, known, n=1)
            advice = f"did you mean {similar[0]!r}?" if similar else f"see the help of distrag.cluster and of {library}"
            raise TypeError(f"distrag.cluster({kind!r}) has no option {name!r}; {advice}")


def count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
    return operator.index(value)


def size(name: str, value: Any) -> int:
    problem = f"{name} must be a size of at least 1MB, such as '16GB', not {value!r}"
    try:
        parsed: int = parse_bytes(value)
    except (AttributeError, OverflowError, ValueError) as error:
        raise ValueError(problem) from error
    if parsed < 10**6:
        raise ValueError(problem)
    return parsed


def text(name: str, value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float | os.PathLike) or "\0" in str(value):
        raise ValueError(f"{name} must be text, not {value!r}")
    return str(value)


def words(name: str, value: Any) -> list[str]:
    """The arguments of a command. Each stays one argument, whatever it holds."""
    if not isinstance(value, list | tuple):
        raise ValueError(f"{name} must be a list with one item for each argument, not {value!r}")
    found = [text(f"each item of {name}", word) for word in value]
    for word in found:
        if re.match(r"--[\w-]+\s", word):
            raise ValueError(f"{name} must be a list with one item for each argument: write {word.split(None, 1)}")
    return found


def mapping(name: str, value: Any) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} must be a dict, not {value!r}")
    return {text(f"each key of {name}", key): text(f"{name}[{key!r}]", item) for key, item in value.items()}
