"""Every use of uproot's private names for RNTuples."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from uproot import _dask


def rntuple_form(ntuple: Any) -> Any:
    """uproot finds each field's children by going through all fields, which takes seconds for NanoAOD."""
    fields, below = ntuple.all_fields, ntuple._related_ids
    for number in reversed(range(len(fields))):
        inner = [fields[k] for k in below.get(number, ())]
        fields[number]._fields = [x for field in inner for x in (field.fields if field.is_anonymous else [field])]
    return ntuple.to_akform()[0]


def rntuple_page_lists(ntuple: Any) -> Iterator[bytes]:
    for group in ntuple.footer.cluster_group_records:
        link = group.page_list_link
        yield bytes(ntuple.read_locator(link.locator, link.env_uncomp_size)[0].raw_data)


def rntuple_fields(ntuple: Any, keys: Sequence[str], start: int, stop: int) -> Any:
    chosen = _dask._filter_field_by_key(ntuple, list(keys))
    return ntuple.arrays(filter_field=chosen, entry_start=start, entry_stop=stop, array_cache=None).layout
