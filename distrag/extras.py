"""Advice on installing distrag's extras. It is not on PyPI, so its name would find nothing, or a stranger's package."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType


def how_to_add(extra: str) -> str:
    return f"install distrag again with its {extra} extra, as with pip install '.[{extra}]' in its checkout"


def imported(package: str, extra: str) -> ModuleType:
    """A package that an extra brings."""
    if find_spec(package) is None:
        raise ImportError(f"{package} is not installed; {how_to_add(extra)}")
    return import_module(package)
