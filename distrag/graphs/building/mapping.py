"""`map_partitions`, and what goes through it: behaviours' methods and the lookup tables of other libraries."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import awkward as ak
import dask_awkward as dak
import numpy as np
from dask.utils import funcname

from distrag.graphs import dak_adapter
from distrag.graphs.building import calls, graphs, placement
from distrag.graphs.building.bodies import bodies_of
from distrag.graphs.building.operands import by_value, token_of
from distrag.graphs.building.recounting import ledgers_of
from distrag.graphs.layers import map_operands
from distrag.patches import ENABLED, Patch


@dataclass(frozen=True)
class BehaviourMethod:
    name: str

    @property
    def __name__(self) -> str:
        return f".{self.name}"

    def __call__(self, array: ak.Array, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(array, self.name)(*args, **kwargs)


def _blank_rows(x: Any, rows: int) -> Any:
    if isinstance(x, np.ndarray):
        return np.zeros((rows, *x.shape[1:]), x.dtype)
    example = graphs.example_of(x)
    return ak.Array(example.layout.form.length_one_array(), behavior=example.behavior, attrs=example.attrs)[[0] * rows]


def _go_by_rows(arrays: Sequence[Any], method: BehaviourMethod, arguments: tuple[Any, Mapping[str, Any]]) -> bool:
    """Whether these arrays in memory have a row for each of the array's, or else are tables that every row may use.

    Only the method knows. The first kind fails beside a few blank rows, unless it has as few itself.
    """
    rows = min({2, 3, 4, 5} - {len(x) for x in arrays}, default=6)

    def works(blanked: Sequence[Any]) -> bool:
        def example(x: Any) -> Any:
            is_blanked = isinstance(x, dak.Array) or any(x is each for each in blanked)
            return _blank_rows(x, rows) if is_blanked else graphs.example_of(x)

        args, kwargs = map_operands(example, arguments)
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            method(*args, **kwargs)
            return True
        return False

    return not works([]) and works(arrays)


def _operands(method: BehaviourMethod, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments that go row by row, with the method's own array first."""
    given = [*args, *kwargs.values()]
    in_memory = [x for x in given if isinstance(x, (ak.Array, np.ndarray)) and x.ndim and len(x) > 1]
    lazy = [x for x in given if isinstance(x, dak.Array)]
    return lazy + in_memory if in_memory and _go_by_rows(in_memory, method, (args, kwargs)) else lazy


def _mapping(own: Callable[..., Any]) -> Callable[..., Any]:
    def map_partitions(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if found := dak_adapter.method_of(function):
            method, keywords = BehaviourMethod(found[0]), found[1]
            if len(operands := _operands(method, args, keywords)) > 1 or graphs.lazy_among(keywords):
                return calls.by_rows(method, args, keywords, operands, keeps_rows=False)
            function = dak_adapter.with_keywords(function, by_value(keywords))
        elif dak_adapter.is_lookup(function):
            args, _ = calls.placed(funcname(function), args, [x for x in args if calls.is_array(x)])
        elif dak_adapter.awkward_call(function, kwargs) and not _is_for_text(function):
            function = functools.partial(function)  # so that it is not taken for dask-awkward's own, and checked
        meta = {"meta": kwargs.pop("meta")} if "meta" in kwargs else {}
        return own(by_value(function), *by_value(args), **by_value(kwargs), **meta)

    return map_partitions


def _is_for_text(function: Callable[..., Any]) -> bool:
    """`dak.str` keeps its own functions while distrag is enabled."""
    return getattr(ak.str, getattr(function, "__name__", ""), None) is function


def _from_awkward(own: Callable[..., Any]) -> Callable[..., Any]:
    def from_awkward(
        source: ak.Array, npartitions: int, behavior: Any = None, label: str | None = None, attrs: Any = None
    ) -> Any:
        if behavior or attrs:  # only the source is part of the name
            source = ak.Array(source, behavior=behavior or None, attrs=attrs or None)
        return own(by_value(source), npartitions, label=label)

    return from_awkward


def _repartition(own: Callable[..., Any]) -> Callable[..., Any]:
    """dask-awkward's own gives one name to every number of partitions or rows, but not to all divisions."""

    @functools.wraps(own)
    def repartition(
        self: dak.Array,
        npartitions: int | None = None,
        divisions: tuple[int, ...] | None = None,
        rows_per_partition: int | None = None,
        one_to_n: int | None = None,
        n_to_one: int | None = None,
    ) -> Any:
        given = [npartitions, divisions, rows_per_partition, one_to_n, n_to_one]
        if sum(map(bool, given)) != 1 or npartitions == 1 or one_to_n or n_to_one:
            result = own(self, *given)
            if isinstance(self.divisions, graphs.Presumed):
                result.clear_divisions()
            return result
        length = placement.measure(self)[0][-1]
        step = rows_per_partition or max(math.ceil(length / (npartitions or 1)), 1)
        result = own(self, divisions=tuple(divisions or (*range(0, length, step), length))) if length else self
        if not graphs.is_counted(self):
            dak_adapter.set_divisions(result, graphs.Presumed(result.divisions))
        return result

    return repartition


def _counting(own: Callable[[dak.Array], None]) -> Callable[[dak.Array], None]:
    @functools.wraps(own)
    def eager_compute_divisions(self: dak.Array) -> None:
        if ledgers_of(self):
            placement.measure(self)
        else:
            own(self)

    return eager_compute_divisions


@ENABLED.wraps("Collections take their arguments by value, and their names follow the values.")
def _patches() -> Iterator[Patch]:
    yield ak.Array, "__dask_tokenize__", lambda _: token_of
    yield bodies_of(dak), "map_partitions", _mapping
    yield bodies_of(dak), "from_awkward", _from_awkward
    yield (
        bodies_of(dak),
        "from_lists",
        lambda own: lambda source, *args, **kwargs: own(by_value(source), *args, **kwargs),
    )
    yield dak.Array, "repartition", _repartition


@ENABLED.wraps("The divisions of a collection that skips rows are counted again where they matter.")
def _divisions() -> Iterator[Patch]:
    yield dak.Array, "eager_compute_divisions", _counting
