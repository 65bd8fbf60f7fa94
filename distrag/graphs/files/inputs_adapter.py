"""Recognises the inputs of `uproot.dask`, `NanoEventsFactory` and `dak.from_parquet`, and gives each our reader."""

from __future__ import annotations

import uuid
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from typing import Any, NamedTuple

import dask_awkward as dak
import uproot
from dask_awkward.lib.io import parquet
from uproot import _dask, _util

from distrag.columns.spans import BY_CLUSTER, File, Partition, Span
from distrag.graphs.files.reporting_adapter import ReportingReader
from distrag.partition import coffea_adapter, dataset
from distrag.partition.catalogue import table_of
from distrag.partition.formats.root_file import TREES
from distrag.partition.reader import Forecast, Reader
from distrag.partition.storage import ChangedFileError, ReadError, located
from distrag.patches import ENABLED, Patch
from distrag.scheduler.inspecting import inspectors

_ROOT_READERS = (_dask._UprootRead, _dask._UprootOpenAndRead)
_PARQUET_READERS = (parquet.FromParquetFileWiseFn, parquet.FromParquetFragmentWiseFn)
# The versions of more files than this are found by the workers, if there are any.
_FILES_FOR_THE_CLIENT = 256
# Where bad files are expected, so many are tried for one that tells what the others are like.
_FILES_TRIED = 4
_PLAIN_HANDLERS = (None, uproot.MemmapSource, uproot.MultithreadedFileSource, uproot.source.fsspec.FSSpecSource)


class FileInput(NamedTuple):
    reader: Reader
    partitions: Sequence[Partition]


class Declined(Exception):
    """The input keeps its own library's reader; the text says why."""


# By the layer's id, for as long as it lives.
_known: dict[int, FileInput | str | None] = {}
# The layers that have a name of their own, and their inputs once the files' versions are known.
_pinned: dict[int, FileInput | None] = {}


def source_of(layer: Any) -> FileInput | str | None:
    """For files that are left to another library, the reason; for any other input, None.

    A collection keeps the versions that it first gets here. But if it was opened while distrag was disabled, it has
    the name of every other opening of its files, so Dask cannot tell it from a new one. Then it gets the present ones.
    """
    if isinstance(layer.io_func, Reader):
        return FileInput(layer.io_func, layer.inputs)
    if not isinstance(found := _found(layer), FileInput):
        return found
    if layer.io_func.return_report:
        return None
    found = _pinned.get(id(layer)) or _with_versions(found, layer.io_func)
    if id(layer) in _pinned:
        _pinned[id(layer)] = found
    return found


def with_report(layer: Any) -> tuple[ReportingReader, list[tuple[Partition, Any]]] | None:
    """The function and the inputs that replace those of a layer whose partitions each come with a row of a report."""
    if type(layer.io_func) not in _ROOT_READERS or not layer.io_func.return_report:
        return None
    if not isinstance(found := _found(layer), FileInput):
        return None
    return ReportingReader(found.reader, layer.io_func), list(zip(found.partitions, layer.inputs, strict=True))


def _found(layer: Any) -> FileInput | str | None:
    if id(layer) not in _known:
        _keep(_known, layer, _recognised(layer.io_func, layer.inputs))
    return _known[id(layer)]


def _keep(table: dict[int, Any], layer: Any, value: Any) -> None:
    table[id(layer)] = value
    weakref.finalize(layer, table.pop, id(layer), None)


def _naming_anew(from_map: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(from_map)
    def named(function: Any, *inputs: Any, **options: Any) -> Any:
        if type(function) not in (*_ROOT_READERS, *_PARQUET_READERS):
            return from_map(function, *inputs, **options)
        made = from_map(function, *inputs, **{**options, "token": uuid.uuid4().hex})
        if isinstance(made, dak.Array):
            _keep(_pinned, layer := made.dask.layers[made.name], None)
            if isinstance(function, parquet.FromParquetFragmentWiseFn):
                source_of(layer)  # its divisions are those of the files as they are now
        return made

    return named


@ENABLED.wraps("Each opening of ROOT or Parquet files has a name of its own, and so its own versions of them.")
def _openings() -> Iterator[Patch]:
    yield dak, "from_map", _naming_anew
    yield parquet, "from_map", _naming_anew


def _with_versions(source: FileInput, function: Any) -> FileInput:
    files = {span.file[:2]: span.file for partition in source.partitions for span in partition}
    where = inspectors() if len(files) > _FILES_FOR_THE_CLIENT else None
    sights = dict(zip(files, dataset.sighted(list(files.values()), where), strict=True))
    for tree in getattr(function, "ttrees", ()):
        if (sight := sights.get((tree.file.file_path, tree.object_path))) and not _is_header_of(sight.head, tree.file):
            name = File(tree.file.file_path).name
            raise ChangedFileError(f"{name} has changed since uproot opened it; open it again to read it as it is now")
    files = {key: files[key]._replace(version=sight and sight.version) for key, sight in sights.items()}
    partitions = [tuple(span._replace(file=files[span.file[:2]]) for span in each) for each in source.partitions]
    return FileInput(source.reader.of_versions(dataset.digest(list(sights.values()))), partitions)


def _is_header_of(head: bytes, file: Any) -> bool:
    """A file keeps its UUID when it is appended to, but not its end."""
    return file.uuid.bytes in head and head.startswith(int(file.fEND).to_bytes(8 if file.is_64bit else 4), 12)


def _recognised(function: Any, inputs: Sequence[Any]) -> FileInput | str | None:
    is_root = type(function) in _ROOT_READERS
    if not is_root and type(function) not in _PARQUET_READERS:
        return None
    try:
        return (_from_uproot if is_root else _from_parquet)(function, inputs)
    except Declined as reason:
        return f"{'uproot' if is_root else 'dask-awkward'} reads some files itself, because {reason}"


def _forecast(*files: File) -> Forecast:
    """From the first of these that can be inspected."""
    errors = []
    for file in files:
        try:
            table = table_of(file)
            return Forecast(table.description, table.entries)
        except ReadError as error:
            errors.append(error)
    raise Declined(f"the first could not be inspected from here ({errors[0]})") from errors[0]


def _root_file(path: Any, tree: str | None, options: dict[str, Any], classes: Any) -> File:
    if not isinstance(path, str):
        raise Declined("they were given as open objects")
    if classes or options.get("handler") not in _PLAIN_HANDLERS:
        raise Declined("they have custom classes or a handler of their own")
    return File(path, tree, _util.fsspec_storage_options(options) or None)


def _from_uproot(function: Any, inputs: Sequence[Any]) -> FileInput:
    info, partitions = function.form_mapping_info, list[Partition]()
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
    distinct = list({partition[0].file.url: partition[0].file for partition in partitions}.values())
    forecast = _forecast(*distinct[: _FILES_TRIED if function.return_report else 1])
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
    groups = Counter(given[1] for given in inputs if isinstance(given, tuple))
    for given in inputs:
        group, path = given if isinstance(given, tuple) else (None, given)
        file = File(system.unstrip_protocol(path), None, dict(system.storage_options) or None)
        partitions.append((Span(file) if group is None else Span(file, group, groups[path], BY_CLUSTER),))
    first = partitions[0][0].file
    if "file" not in system.protocol and type(located(first.url, first.options)[0]) is not type(system):
        raise Declined("their file system cannot be made again from its address")
    return FileInput(
        Reader(function.form, _forecast(first), behavior=function.behavior, attrs=function.attrs), partitions
    )
