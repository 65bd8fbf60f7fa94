"""A chunk as the function gets it, and its result once that needs the chunk no more."""

from __future__ import annotations

import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import awkward as ak

from distrag.columns import awkward_adapter as adapter
from distrag.columns import virtual_adapter as virtual
from distrag.engine.jobs.loading import ChunkColumns
from distrag.engine.jobs.metadata import FILE_KEYS, NeedsOneFile, WatchedMetadata
from distrag.warning import warn

_NOT_DATA = (type, types.ModuleType, types.FunctionType)


class Chunk:
    """One call's rows. `about` has the metadata of each of its portions.

    Chunks are read together and ahead. `unclaimed_bytes` gives what the task has read since its last result.
    """

    def __init__(
        self, columns: ChunkColumns, about: Sequence[Mapping[str, Any]], unclaimed_bytes: Callable[[], int]
    ) -> None:
        self.columns, self.portions, self._about = columns, columns.portions, about
        self.unclaimed_bytes, self.needs_one_file = unclaimed_bytes, False
        self.at_end: list[Callable[[], object]] = [columns.close]

    def close(self) -> None:
        while self.at_end:
            self.at_end.pop()()

    def require_one_file(self) -> None:
        self.needs_one_file = True
        if len(self.portions) > 1:
            self.columns.failure = NeedsOneFile()
            raise self.columns.failure

    def metadata(self) -> WatchedMetadata:
        has_one_tree = len({about["treename"] for about in self._about}) == 1
        watched = FILE_KEYS if has_one_tree else FILE_KEYS | {"treename"}
        return WatchedMetadata(self._about[0], watched, self.require_one_file)


class _PlainStore:
    def __init__(self, columns: ChunkColumns) -> None:
        self._columns = columns
        self.form, self._by_key = columns.kind.schema.keyed

    def buffers(self, keys: Sequence[str]) -> list[Any]:
        columns = [self._by_key[key][0] for key in keys]
        arrays = self._columns.buffers(columns).arrays
        return [arrays[column] for column in columns]

    def identity(self, key: str) -> Hashable:
        return self._columns.identity(self._by_key[key][0])


def plain_events(chunk: Chunk) -> ak.Array:
    """The rows as `read` gives them."""
    store, description = _PlainStore(chunk.columns), chunk.columns.kind.description
    if description.left_out:
        reasons = "".join(f"\n  {name}: {reason}" for name, reason in list(description.left_out.items())[:5])
        warn(f"{len(description.left_out)} column(s) of some files are left out:{reasons}")
    layout = virtual.virtual_layout(store.form, chunk.columns.length, store)
    return ak.Array(layout, attrs={**(description.attrs or {}), "@metadata": chunk.metadata()})


def detached(result: Any, seen: set[int] | None = None) -> Any:
    """The result, with each of its Awkward arrays loaded, and holding only its own rows."""
    seen = set() if seen is None else seen
    if isinstance(result, ak.Array):
        return _detached_array(result)
    if isinstance(result, ak.Record):
        rows, at = result.layout.array, result.layout.at
        return _detached_array(ak.Array(rows[at : at + 1], behavior=result.behavior))[0]
    if type(result) is tuple:
        return tuple(detached(item, seen) for item in result)
    if isinstance(result, _NOT_DATA) or id(result) in seen:
        return result
    if isinstance(result, (dict, list)):
        seen.add(id(result))
        for key, item in list(result.items() if isinstance(result, dict) else enumerate(result)):
            if type(item) not in (int, float, str) and (own := detached(item, seen)) is not item:
                result[key] = own
    elif isinstance(result, tuple):
        for item in result:
            detached(item, seen)
    if isinstance(attributes := getattr(result, "__dict__", None), dict):
        seen.add(id(result))
        detached(attributes, seen)
    return result


def _detached_array(array: ak.Array) -> ak.Array:
    virtual.materialize(array.layout)
    layout = ak.to_packed(ak.materialize(array, highlevel=False), highlevel=False)
    layout = ak.transform(_without_file_keys, layout, highlevel=False, return_value="original")
    attrs = {key: value for key, value in adapter.attrs_of(array).items() if not key.startswith("@")}
    return ak.Array(layout, behavior=array.behavior, attrs=attrs)


def _without_file_keys(layout: Any, continuation: Any, **_: Any) -> Any:
    """Events that are joined with those of other chunks keep their dataset's metadata alone."""
    metadata = (adapter.parameters_of(layout) or {}).get("metadata")
    if not isinstance(metadata, WatchedMetadata):
        return None
    kept = {key: value for key, value in metadata.unwatched().items() if key not in FILE_KEYS}
    return continuation().with_parameter("metadata", kept)
