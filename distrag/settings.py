"""The settings. They live in Dask's configuration under `distrag.`, and a call may override them."""

from __future__ import annotations

import numbers
import re
from collections.abc import Mapping
from functools import lru_cache
from types import NoneType
from typing import Any, NamedTuple

import dask.config
from dask.utils import parse_bytes

_CHOICES = {"device": ("auto", "gpu", "cpu"), "fallback": ("warn", "raise", "ignore")}


class Settings(NamedTuple):
    """The values that hold for one call. docs/api.md says what each means."""

    device: str = "auto"
    fallback: str = "warn"
    fan_in: int = 8
    read_threads: int | None = None
    gpu_memory: int | str | None = None


def size_in_bytes(size: Any, name: str = "gpu_memory") -> int:
    problem = ValueError(f'{name} must be a positive size such as "20GB", not {size!r}')
    if isinstance(size, bool) or not (
        isinstance(size, numbers.Real) or (isinstance(size, str) and re.search(r"\d", size))
    ):
        raise problem
    try:
        count = int(parse_bytes(size if isinstance(size, str) else float(size)))
    except (ValueError, OverflowError) as error:
        raise problem from error
    if count < 1:
        raise problem
    return count


def validated(settings: Mapping[str, Any]) -> dict[str, Any]:
    for name, value in settings.items():
        if name not in Settings._fields:
            raise TypeError(f"distrag has no setting {name!r}; its settings are {', '.join(Settings._fields)}")
        if name in _CHOICES and not (isinstance(value, str) and value in _CHOICES[name]):
            raise ValueError(f"{name} must be one of {', '.join(map(repr, _CHOICES[name]))}, not {value!r}")
        if name == "fan_in" or (name == "read_threads" and value is not None):
            least = 2 if name == "fan_in" else 1
            if not (hasattr(value, "__index__") and value >= least):
                raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
        if name == "gpu_memory" and value is not None:
            size_in_bytes(value)
    return dict(settings)


def current(overrides: Mapping[str, Any] | None = None) -> Settings:
    given = (*dask.config.config.get("distrag", {}).items(), *(overrides or {}).items())
    # Other values may not be hashable, or may equal a valid one and so escape the checks, as 8.0 does.
    is_plain = all(type(value) in (str, int, NoneType) for _, value in given)
    return _settings(given) if is_plain else _settings.__wrapped__(given)


@lru_cache
def _settings(given: tuple[tuple[str, Any], ...]) -> Settings:
    return Settings(**validated({name.replace("-", "_"): value for name, value in given}))
