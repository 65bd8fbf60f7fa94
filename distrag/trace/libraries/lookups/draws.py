"""The random numbers with which `CorrectedJetsFactory` smears. coffea's generator draws them, on the host.

It draws one for each number in the buffer of the jets' momenta. A cut or a sort of records leaves that buffer as it
was, and only indexes it, so a jet's number depends on the place that it had before.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import awkward as ak
import numpy as np

from distrag.compiler.ir.expr import NeedsEagerLayout
from distrag.compiler.ir.values import Num, Value
from distrag.trace.deferred.nodes import Node, ancestors
from distrag.trace.libraries.lookups.regrouping import shaped_like
from distrag.trace.standins.awkward_adapter import DeferredArray, array_for
from distrag.trace.standins.base import applied, suspended
from distrag.trace.table import Operation, lowers_helper
from distrag.trace.tracer import Symbol, symbol_of
from distrag.trace.traversal import number
from distrag.trace.tree import leaves

Generator = Callable[[ak.Array], ak.Array]


def _may_index_a_buffer(node: Node) -> bool:
    """Kernels write other values as eager Awkward lays them out."""
    layout = None if node.meta.is_scalar else node.meta.example.layout
    while layout is not None and layout.is_list:
        layout = layout.content
    return node.meta.has_records or (layout is not None and layout.is_indexed)


def _steps_to(root: Node, field: str) -> tuple[dict[Node, bool], list[Node]]:
    """The calls that lay out this field of the root, last first and each with whether it matters, and their inputs."""
    steps, taken = dict[Node, bool](), list[Node]()
    reached, selected, knows_fields = {root}, {field}, True
    for node in reversed(ancestors([root], lambda x: not _may_index_a_buffer(x))):
        call = node.call
        if node not in reached:
            continue
        if call is None or not _may_index_a_buffer(node):
            taken.append(node)
            continue
        assigns_by_name = call.assigns_field and bool(call.args and call.fields)
        is_unread = knows_fields and assigns_by_name and not call.fields & selected
        if call.function is operator.getitem and node.meta.has_records:
            selected |= call.fields
        elif not call.assigns_field:
            knows_fields = False
        steps[node] = not is_unread
        if call.function is operator.getitem:
            taken += node.operands[1:]  # of an index, only the values matter
        reached.update(node.operands[:1] if is_unread or call.function is operator.getitem else node.operands)
    return steps, taken


def _laid_out_eagerly(jets: DeferredArray, field: str) -> ak.Array:
    """The field of the flattened jets. Kernels compute the masks, and eager Awkward applies them."""
    recording = jets._recording
    steps, taken = _steps_to(jets._node, field)
    # Copies, because later kernels would read a stored value in place of the few columns that it is made from.
    own = [x if x.has_value or x.meta.is_scalar else ak.copy(array_for(recording, x))._node for x in taken]
    recording.compute(own, "CorrectedJetsFactory seeds its generator")
    values = {node: copy.value for node, copy in zip(taken, own, strict=True)}
    with suspended():
        for node, is_needed in reversed(steps.items()):
            assert node.call is not None
            if is_needed:
                args, kwargs = node.call.arguments([values[x] for x in node.operands], node.reals)
                values[node] = leaves(node.call.function(*args, **kwargs))[node.part]
            else:
                values[node] = values[node.operands[0]]
    return ak.flatten(values[jets._node])[field]


def deferred_draws(generator: Generator, jets: DeferredArray, field: str, seeds: DeferredArray) -> Any:
    """For `seeds` that are this field of the jets."""
    if seeds._recording.backend != "cpu":  # plain coffea takes no such arrays
        numbers = seeds._recording.alone(generator, (ak.copy(ak.flatten(seeds)),), {}, None)
        return applied(shaped_like, numbers, seeds)
    return applied(shaped_like, ak.to_packed(generator(_laid_out_eagerly(jets, field))), seeds)


def _places_in_column(seeds: ak.Array) -> ak.Array:
    """Where each number lies in the column that it was read from."""
    assert ak.backend(seeds) == "typetracer", "only a kernel knows the places"
    return ak.local_index(seeds)


@lowers_helper(_places_in_column)
def _lower_places(op: Operation, seeds: Any) -> Value:
    items = op.array(seeds)
    return replace(items, item=Num(number(items.item).args[1]))


def _drawn_at(generator: Generator, seeds: ak.Array, places: ak.Array) -> ak.Array:
    if ak.backend(seeds) == "typetracer" or not len(seeds):
        ak.typetracer.touch_data(places)
        return generator(seeds)
    index = ak.to_numpy(places) - ak.min(places)
    buffer = np.zeros(index.max() + 1, seeds.layout.form.type.primitive)
    buffer[index] = ak.to_numpy(seeds)
    layout = ak.contents.IndexedArray(ak.index.Index64(index), ak.contents.NumpyArray(buffer))
    return ak.to_packed(generator(ak.Array(layout)))


def _stays_in_its_column(seeds: Symbol) -> bool:
    """Whether eager Awkward would only have indexed the buffer that these numbers were read from."""
    item = getattr(seeds.value, "item", None)
    if not isinstance(item, Num) or item.expr.op != "load" or item.expr.args[0].op != "column":
        return False
    selected = set[str]()
    while seeds.made_by is not None:
        function, seeds, names = seeds.made_by
        if function is operator.getitem:
            selected.update(names)
        elif function is ak.with_field and names[-1:] and names[-1] not in selected:
            continue
        elif function not in (ak.flatten, ak.with_name, ak.with_parameter):
            return False
    return seeds.origin is not None and not seeds.origin[0].flexible


def traced_draws(generator: Generator, seeds: Any) -> Any:
    """For flat momenta. The generator runs between two kernels."""
    symbol, args = symbol_of(seeds), [seeds]
    if symbol.meta.example.layout.is_indexed:
        if not _stays_in_its_column(symbol):
            raise NeedsEagerLayout("the jets were cut after their momenta were computed or copied")
        generator, args = partial(_drawn_at, generator), [seeds, applied(_places_in_column, seeds)]
    numbers = symbol.trace.eagerly(generator, tuple(args), {}, "it draws from NumPy's generator")
    symbol_of(numbers).history.call.is_reported = False
    return applied(shaped_like, numbers, seeds)
