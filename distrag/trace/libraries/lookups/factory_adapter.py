"""Runs the code of coffea's factories of jets and missing energy on stand-ins and tracers, with other global names.

`CorrectedJetsFactory` flattens the jets, and takes their layouts apart. Under `fuse` it takes them for flat while
they stay in their lists: what a pause keeps of a flat array would have to be matched up with them again.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import partial, wraps
from types import FunctionType, SimpleNamespace
from typing import Any

import awkward as ak
from awkward.types import ListType, NumpyType, RecordType, Type

from distrag.compiler.ir.expr import Unsupported
from distrag.trace.libraries.lookups.draws import deferred_draws
from distrag.trace.libraries.lookups.jet_records import JetColumns, factor_at
from distrag.trace.libraries.lookups.regrouping import shaped_like
from distrag.trace.libraries.lookups.tools_adapter import defined_in
from distrag.trace.standins.awkward_adapter import DeferredArray
from distrag.trace.standins.base import applied, current, has_stand_ins
from distrag.trace.tracer import Tracer, symbol_of

JETS = "coffea.jetmet_tools.CorrectedJetsFactory"


def _with_names(function: Any, **names: Any) -> Callable[..., Any]:
    """The same code, in which these global names mean something else."""
    return FunctionType(
        function.__code__, function.__globals__ | names, None, function.__defaults__, function.__closure__
    )


class _Awkward:
    """What coffea's code finds under the name `awkward`."""

    def fields(self, records: Any) -> list[str]:
        return list(records.fields)

    def __getattr__(self, name: str) -> Any:
        return getattr(ak, name)


class _AwkwardWithoutLayouts(_Awkward):
    """For `jer_smear`, which ends by putting its result into a layout of its own."""

    typetracer = SimpleNamespace(length_zero_if_typetracer=lambda array: array)

    def backend(self, *_: Any) -> None:
        return None

    def transform(self, layout_of: Callable[..., Any], *_: Any, **__: Any) -> Any:
        factors = inspect.getclosurevars(layout_of).nonlocals["smearfact"]
        if isinstance(factors, Tracer) and not symbol_of(factors).meta.is_flat:
            raise Unsupported("some of the jets' numbers may be missing")
        return factors


def smearing(jer_smear: Callable[..., Any]) -> Callable[..., Any]:
    """coffea's formula, for tracers and stand-ins."""
    return _with_names(jer_smear, awkward=_AwkwardWithoutLayouts())


class _AwkwardOnColumns(_Awkward):
    """For `build`. Its records are `JetColumns`."""

    def __init__(self, given: JetColumns) -> None:
        self._given = given

    def flatten(self, _: Any) -> JetColumns:
        return self._given

    def with_field(self, records: JetColumns, column: Any, where: str) -> JetColumns:
        return JetColumns(records.columns | {where: column}, records.layout.parameters)

    def zip(
        self, columns: Mapping[str, Any], parameters: Any = None, with_name: str | None = None, **_: Any
    ) -> JetColumns:
        return JetColumns(columns, (parameters or {}) | ({"__record__": with_name} if with_name else {}))


class _FlatCorrector:
    """A part of the stack, which may be the user's own, and so gets flat arrays as it does from coffea."""

    def __init__(self, part: Any, like: DeferredArray) -> None:
        self.signature, self._part, self._like = part.signature, part, like

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(**columns: Any) -> Any:
            found = getattr(self._part, method)(**{name: ak.flatten(x) for name, x in columns.items()})
            if method == "getUncertainty":
                return [(name, self._in_lists(x)) for name, x in found]
            return self._in_lists(found)

        return call

    def _in_lists(self, values: Any) -> Any:
        return applied(shaped_like, values if isinstance(values, ak.Array) else ak.Array(values), self._like)


class _Variations:
    """Each jet's central, upper or lower factor, which coffea takes as `factors[:, k]`."""

    def __init__(self, factors: DeferredArray) -> None:
        self._factors = factors

    def __getitem__(self, where: tuple[slice, int]) -> Any:
        return applied(factor_at, self._factors, where[1])


def _jet_step(function: Callable[..., Any], *args: Any, **_: Any) -> Any:
    """In place of coffea's `maybe_map_partitions`."""
    return function(*[_Variations(x) if isinstance(x, DeferredArray) and x.ndim == 3 else x for x in args])


def _records_in_lists(item: Type) -> bool:
    return isinstance(item, ListType) and isinstance(item.content, RecordType) and bool(item.content.fields)


def traced_rewrap(corrected: Any, jets: Any) -> Any:
    """The last step in a graph, which puts the flat jets back into their lists."""
    if not _records_in_lists(symbol_of(jets).meta.item):
        raise Unsupported("the jets are not lists of records, or may be missing")
    return applied(shaped_like, corrected, jets)


def _has_plain_numbers(jets: Any, used: Iterable[str]) -> bool:
    if not isinstance(jets, DeferredArray) or jets._recording is not current():
        return False
    item = jets._node.meta.item
    return _records_in_lists(item) and all(
        isinstance(item.content.content(name), NumpyType) for name in used if name in item.content.fields
    )


def building_jets(original: Any) -> Callable[..., Any]:
    """Wraps `CorrectedJetsFactory.build`."""
    names = original.__globals__

    @wraps(original)
    def build(self: Any, injets: Any) -> Any:
        # Some analyses put in a smearing of their own, which needs arrays that are really flat.
        is_coffeas = defined_in(names.get("jer_smear")) == defined_in(original) == JETS
        if not is_coffeas or not _has_plain_numbers(injets, self.name_map.values()):
            return original(self, injets)
        records = injets._node.meta.item.content
        given = JetColumns({name: injets[name] for name in records.fields}, records.parameters)
        like, factory = given[self.name_map["JetPt"]], copy.copy(self)
        parts = {name: getattr(self.jec_stack, name) for name in names["_stack_parts"]}
        factory.jec_stack = SimpleNamespace(
            **{name: None if part is None else _FlatCorrector(part, like) for name, part in parts.items()}
        )
        return _with_names(
            original,
            awkward=_AwkwardOnColumns(given),
            awkward_rewrap=lambda columns, **_: columns.recorded(injets, given),
            maybe_map_partitions=_jet_step,
            rand_gauss=partial(deferred_draws, names["rand_gauss"], injets, self.name_map["JetPt"]),
            jer_smear=smearing(names["jer_smear"]),
        )(factory, injets)

    return build


class _NominalEnergy:
    """The corrected missing energy, whose layout coffea asks for its parameters. Its type tells them too."""

    def __init__(self, records: DeferredArray) -> None:
        self._records, self.fields, self.behavior = records, records.fields, records.behavior
        keys = records._node.meta.example.layout.parameters
        self.layout = SimpleNamespace(parameters={key: records.layout.purelist_parameter(key) for key in keys})

    def __getitem__(self, name: str) -> Any:
        return self._records[name]


def _energy_step(function: Callable[..., Any], *args: Any, label: str = "") -> Any:
    result = function(*args)
    is_nominal = label in ("nominal_corrected_met", "type1_nominal_met")
    return _NominalEnergy(result) if is_nominal and isinstance(result, DeferredArray) else result


def building_energy(original: Any) -> Callable[..., Any]:
    """Wraps the methods behind `CorrectedMETFactory.build`."""

    @wraps(original)
    def build(self: Any, *arrays: Any) -> Any:
        if not has_stand_ins(arrays):
            return original(self, *arrays)
        return _with_names(original, awkward=_Awkward(), maybe_map_partitions=_energy_step)(self, *arrays)

    return build
