"""Recognises dask-awkward's collections without importing it: a program that has one has done so."""

import sys


def is_lazy_array(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("dask_awkward"), "Array", ()))


def is_lazy(value: object) -> bool:
    """An array or a number."""
    return is_lazy_array(value) or isinstance(value, getattr(sys.modules.get("dask_awkward"), "Scalar", ()))
