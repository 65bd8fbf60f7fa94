"""Chooses which values a pause stores beside the one that was asked for, so that later pauses need not redo them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import awkward as ak
import numpy as np

from distrag.compiler.ir.expr import COSTLY
from distrag.trace.deferred.nodes import Node, ancestors, is_view
from distrag.trace.inference import is_elementwise
from distrag.trace.types import Meta

# In plain operations on each item: what a costly one counts for, and what is worth a buffer of numbers or of flags.
_COSTLY_OPERATION, _WORTH_NUMBERS, _WORTH_A_MASK = 20, 20, 8
_MULTIPLYING = frozenset({ak.combinations, ak.argcombinations, ak.cartesian, ak.argcartesian})


def _cost(function: Any) -> int:
    if isinstance(function, np.ufunc):
        return _COSTLY_OPERATION if function.__name__ in COSTLY else 1
    # Corrections, udfs and vector's formulas are elementwise.
    is_costly = is_elementwise(function) or function in _MULTIPLYING or function in (ak.sort, ak.argsort)
    return _COSTLY_OPERATION if is_costly else 1


def _operands_read(node: Node, selected: Collection[str]) -> Sequence[Node]:
    """Those that matter if only fields of these names are selected later. Behaviours read numbers unseen."""
    call = node.call
    if call is None or node.is_stored:
        return []
    if hasattr(call.function, "operands_for"):
        return [node.operands[k] for k in call.function.operands_for(selected)]
    if call.function is ak.zip and call.args and isinstance(call.args[0], dict):
        names = [name for name, x in call.args[0].items() if isinstance(x, Meta)]
        if len(names) == len(node.operands):
            fields = zip(names, node.operands, strict=True)
            return [x for name, x in fields if name in selected or not x.meta.has_records]
    return node.operands


def _read(computed: Sequence[Node]) -> set[Node]:
    """What a pass really computes: of the hundred variations of corrected jets, it selects few."""
    read, selected = set(computed).difference(*[node.operands for node in computed]), set[str]()
    for node in reversed(computed):
        if node in read:
            if node.call is not None and node.call.selects_fields:
                selected |= node.call.fields
            read.update(_operands_read(node, selected))
    return read


def worth_keeping(computed: Sequence[Node], wanted: Iterable[Node], held: Iterable[Node]) -> list[Node]:
    """Of the nodes that a pass computes anyway, the last costly ones that those `held` by the function depend on."""
    costs: dict[Node, int] = {}
    # The depth at which combinations have made a value larger than its inputs, while it is that deep.
    multiplied: dict[Node, int] = {}
    worthy = set()
    for node in computed:
        call, meta = node.call, node.meta
        if call is None or node.is_stored or meta is None:
            continue
        own = 0 if call.selects_fields else _cost(call.function)
        costs[node] = own + max([costs.get(x, 0) for x in node.operands], default=0)
        depth = 0 if meta.is_scalar else meta.example.layout.minmax_depth[0]
        inherited = [multiplied[x] for x in node.operands if x in multiplied]
        if call.function in _MULTIPLYING or (inherited and call.function in (ak.flatten, ak.ravel)):
            multiplied[node] = depth
        elif inherited and depth >= min(inherited):
            multiplied[node] = min(inherited)
        elif not (meta.has_records or meta.is_scalar or meta.obstacle or is_view(node)):
            is_mask = meta.is_flat and meta.item.primitive == "bool"
            if costs[node] >= (_WORTH_A_MASK if is_mask else _WORTH_NUMBERS):
                worthy.add(node)
    if not worthy:
        return []
    stored = set(wanted)
    worthy &= _read(computed)
    needed = ancestors(held, lambda node: node.is_stored or node in worthy or node in stored)
    return [node for node in needed if node in worthy and node not in stored]
