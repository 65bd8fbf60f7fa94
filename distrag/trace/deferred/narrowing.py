"""A graph's key without the fields that it never looks at.

Datasets differ in their triggers, and so in the type of their events. With this key they still share their routines.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import awkward as ak
from awkward.types import RecordType

from distrag.columns import awkward_adapter as adapter
from distrag.columns.buffers import Path
from distrag.trace.deferred.nodes import Graph, Node
from distrag.trace.inference import Inference
from distrag.trace.types import Meta

# What is used of a value: None for all of it, or else what is used of each of its fields.
_Use: TypeAlias = "dict[str, _Use] | None"


def _united(one: _Use, other: _Use) -> _Use:
    if one is None or other is None:
        return None
    return {name: _united(one.get(name, {}), other.get(name, {})) for name in one | other}


def _holds_records(meta: Meta | None) -> bool:
    return meta is not None and not meta.is_scalar and isinstance(meta.item, RecordType) and not meta.item.is_tuple


def _use_of_first(node: Node, use: _Use) -> _Use:
    """What the node's call uses of its first operand, if `use` is what others use of its result."""
    call = node.call
    if call is None or not call.args or call.args[0] is not node.operands[0].meta or not _holds_records(call.args[0]):
        return None
    if call.function is ak.num:
        return {} if call.args[1:] == (0,) or call.kwargs == {"axis": 0} else None
    if call.function is operator.getitem:
        where = call.args[1]
        if isinstance(where, str):
            return {where: use}
        return use if isinstance(where, slice) or (isinstance(where, Meta) and where.is_flat) else None
    assigns_one = call.assigns_field and not call.kwargs and len(call.args) == 3 and isinstance(call.args[2], str)
    if use is None or not assigns_one or not isinstance(call.args[1], Meta):
        return None
    return {name: each for name, each in use.items() if name != call.args[2]}


def _narrowed(form: Any, use: _Use) -> Any:
    if use is None or not (form.is_record or form.is_indexed):
        return form
    if form.is_indexed:
        return form.copy(content=_narrowed(form.content, use))
    names = sorted(filter(form.has_field, use))
    return form.copy(contents=[_narrowed(form.content(name), use[name]) for name in names], fields=names)


def _is_used(path: Path, use: _Use) -> bool:
    for step in path:
        if use is not None and isinstance(step, str):
            if step not in use:
                return False
            use = use[step]
    return True


def _sharing(aliases: Sequence[tuple[Path, Path]], use: _Use) -> frozenset[frozenset[Path]]:
    """The groups of used lists that have one buffer of offsets."""
    groups: dict[Path, set[Path]] = {}
    for path, first in aliases:
        groups.setdefault(first, set()).update(each for each in (path, first) if _is_used(each, use))
    return frozenset(frozenset(group) for group in groups.values() if len(group) > 1)


def _uses(graph: Graph, written: Sequence[int]) -> list[_Use]:
    uses: list[_Use] = [{} if _holds_records(node.meta) else None for node in graph.distinct]
    for place in written:
        uses[place] = None
    for place, node in reversed(list(enumerate(graph.distinct))):
        for k, operand in enumerate([] if node in graph.leaves else [graph.places[x] for x in node.operands]):
            uses[operand] = _united(uses[operand], None if k else _use_of_first(node, uses[place]))
    return uses


def narrowed_key(graph: Graph, written: Sequence[int], inference: Inference) -> Iterator[tuple[Any, ...]]:
    """The parts of the graph's key, for a routine that gives the values at the `written` places."""

    def narrowed(meta: Meta, use: _Use) -> tuple[str, Meta]:
        """No array is made of the form: a behaviour such as coffea's candidates refuses records that lack a field."""
        whole = meta.example
        trimmings = ak.Array(ak.contents.EmptyArray(), behavior=whole.behavior, attrs=adapter.attrs_of(whole))
        return _narrowed(whole.layout.form, use).to_json(), inference.meta_of(trimmings)

    uses = _uses(graph, written)
    for part, node, use in zip(graph.key, graph.distinct, uses, strict=True):
        if node in graph.leaves and use is not None:
            recorded, stored, aliases, *rest = part
            yield narrowed(recorded, use), narrowed(stored, use), _sharing(aliases, use), *rest
        elif (
            node not in graph.leaves
            and node.call
            and node.operands
            and uses[graph.places[node.operands[0]]] is not None
        ):
            # The operands' types follow from the parts at their places.
            constants = repr([None if isinstance(x, Meta) else x for x in node.call.args])
            yield node.call.function, constants, node.meta if use is None else None, *part[1:]
        else:
            yield part
