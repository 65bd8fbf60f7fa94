"""Recognises the inputs of `uproot.dask`, `NanoEventsFactory` and `dak.from_parquet`, and gives each our reader."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import uproot
from dask_awkward.lib.io import parquet
from uproot import _dask, _util

from distrag.columns.spans import BY_CLUSTER, File, Partition, Span
from distrag.partition import coffea_adapter
from distrag.partition.catalogue import table_of
from distrag.partition.formats.uproot_adapter import TREES
from distrag.partition.reader import Forecast, Reader
from distrag.partition.storage import ReadError, locate

_PLAIN_HANDLERS = (None, uproot.MemmapSource, uproot.MultithreadedFileSource, uproot.source.fsspec.FSSpecSource)


class FileInput(NamedTuple):
    reader: Reader
    partitions: Sequence[Partition]


class Declined(Exception):
    """The input keeps its own library's reader; the text says why."""


# By the layer's id, for as long as it lives.
_known: dict[int, FileInput | str | None] = {}


def source_of(layer: Any) -> FileInput | str | None:
    """For files that are left to another library, the reason; for any other input, None."""
    if isinstance(layer.io_func, Reader):
        return FileInput(layer.io_func, layer.inputs)
    if id(layer) not in _known:
        _known[id(layer)] = _recognised(layer.io_func, layer.inputs)
        weakref.finalize(layer, _known.pop, id(layer), None)
    return _known[id(layer)]


def _recognised(function: Any, inputs: Sequence[Any]) -> FileInput | str | None:
    is_root = type(function) in (_dask._UprootRead, _dask._UprootOpenAndRead)
    if not is_root and type(function) not in (parquet.FromParquetFileWiseFn, parquet.FromParquetFragmentWiseFn):
        return None
    try:
        return (_from_uproot if is_root else _from_parquet)(function, inputs)
    except Declined as reason:
        return f"{'uproot' if is_root else 'dask-awkward'} reads some files itself, because {reason}"


def _forecast(file: File) -> Forecast:
    try:
        table = table_of(file)
        return Forecast(table.description, table.entries)
    except ReadError as error:
        raise Declined(f"the first could not be inspected from here ({error})") from error


def _root_file(path: Any, tree: str | None, options: dict[str, Any], classes: Any) -> File:
    if not isinstance(path, str):
        raise Declined("they were given as open objects")
    if classes or options.get("handler") not in _PLAIN_HANDLERS:
        raise Declined("they have custom classes or a handler of their own")
    return File(path, tree, _util.fsspec_storage_options(options) or None)


def _from_uproot(function: Any, inputs: Sequence[Any]) -> FileInput:
    info, partitions = function.form_mapping_info, list[Partition]()
    if function.return_report:
        raise Declined("its own report was asked for")
    if type(info) is not _dask.TrivialFormMappingInfo and not coffea_adapter.is_mapping(info):
        raise Declined("they have a form mapping of their own")
    if set(function.common_keys) != set(function.base_form.fields):
        raise Declined("their columns were already chosen")
    if isinstance(function, _dask._UprootRead):
        if not all(getattr(tree, "classname", None) in TREES for tree in function.ttrees):
            raise Declined("they are branches and not whole trees")
        files = [
            _root_file(t.file.file_path, t.object_path, t.file.options, t.file.custom_classes) for t in function.ttrees
        ]
        partitions = [(Span(files[k], int(start), int(stop)),) for k, start, stop in inputs]
    elif function.allow_missing:
        raise Declined("allow_missing is set")
    else:
        for path, tree, first, second, is_range in inputs:
            file = _root_file(path, tree, function.real_options, function.custom_classes)
            partitions.append((Span(file, int(first), int(second)) if is_range else Span(file, first, None, second),))
    forecast = _forecast(partitions[0][0].file)
    if coffea_adapter.is_mapping(info):
        return FileInput(
            coffea_adapter.NanoEventsReader(function.expected_form, forecast, function.base_form, info), partitions
        )
    return FileInput(Reader(function.expected_form, forecast), partitions)


def _from_parquet(function: Any, inputs: Sequence[Any]) -> FileInput:
    if function.return_report:
        raise Declined("its own report was asked for")
    if function.original_form is not None:
        raise Declined("their columns were already chosen")
    system, partitions = function.fs, list[Partition]()
    for given in inputs:
        group, path = given if isinstance(given, tuple) else (None, given)
        file = File(system.unstrip_protocol(path), None, dict(system.storage_options) or None)
        partitions.append((Span(file) if group is None else Span(file, group, None, BY_CLUSTER),))
    first = partitions[0][0].file
    if "file" not in system.protocol and type(locate(first.url, first.options or {})[0]) is not type(system):
        raise Declined("their file system cannot be made again from its address")
    return FileInput(
        Reader(function.form, _forecast(first), behavior=function.behavior, attrs=function.attrs), partitions
    )
