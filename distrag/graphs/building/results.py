"""Joins the computed partitions of an array into what eager Awkward would have given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import awkward as ak
from awkward.typetracer import unknown_length

from distrag.trace.types import parts


def _with_options_of(layout: Any, form: Any) -> Any:
    """Kernels mark missing values with a mask. Where the collection's form promises an index, it gets one."""
    if layout.is_option and form.is_option:
        layout = layout.to_IndexedOptionArray64() if form.is_indexed else layout
    elif not (layout.is_list and form.is_list):
        same = (layout.is_record and form.is_record and layout.fields == form.fields) or (
            layout.is_union and form.is_union and len(layout.contents) == len(form.contents)
        )
        return layout.copy(contents=list(map(_with_options_of, layout.contents, form.contents))) if same else layout
    return layout.copy(content=_with_options_of(layout.content, form.content))


def finalize(partitions: Sequence[Any], join: Callable[[Sequence[Any]], Any], form: ak.forms.Form) -> Any:
    if not all(isinstance(part, ak.Array) for part in partitions):
        return join(partitions)
    kinds = list(parts(form.type))
    if any(getattr(kind, "size", 0) is unknown_length for kind in kinds):
        # After `to_regular` each partition has found its own size, and one without lists has found none.
        partitions = [part for part in partitions if len(part)] or partitions[:1]
        sizes = {tuple(x.size for x in parts(part.type.content) if hasattr(x, "size")) for part in partitions}
        if len({size for size in sizes if all(size)}) > 1:
            raise ValueError("cannot convert to RegularArray because subarray lengths differ between partitions")
    whole = join(partitions)
    if not any(isinstance(kind, ak.types.OptionType) for kind in kinds):
        return whole
    return ak.Array(_with_options_of(whole.layout, form), behavior=whole.behavior, attrs=whole.attrs)
