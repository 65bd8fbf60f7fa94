"""The settings. They live in Dask's configuration under `distrag.`, and a call may override them."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import dask.config

_CHOICES = {"device": ("auto", "gpu", "cpu"), "fallback": ("warn", "raise", "ignore")}


class Settings(NamedTuple):
    device: str = "auto"
    fallback: str = "warn"
    fan_in: int = 8


def validated(settings: Mapping[str, Any]) -> dict[str, Any]:
    for name, value in settings.items():
        if name not in Settings._fields:
            raise TypeError(f"distrag has no setting {name!r}; its settings are {', '.join(Settings._fields)}")
        if name in _CHOICES and not (isinstance(value, str) and value in _CHOICES[name]):
            raise ValueError(f"{name} must be one of {', '.join(map(repr, _CHOICES[name]))}, not {value!r}")
        if name == "fan_in" and not (hasattr(value, "__index__") and value >= 2):
            raise ValueError(f"fan_in must be an integer of at least 2, not {value!r}")
    return dict(settings)


def current(overrides: Mapping[str, Any] | None = None) -> Settings:
    given = (*dask.config.config.get("distrag", {}).items(), *(overrides or {}).items())
    return (_settings if all(type(value) in (str, int) for _, value in given) else _settings.__wrapped__)(given)


@lru_cache
def _settings(given: tuple[tuple[str, Any], ...]) -> Settings:
    return Settings(**validated({name.replace("-", "_"): value for name, value in given}))
