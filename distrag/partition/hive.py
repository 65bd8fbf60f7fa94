"""Columns that folders' names give, as in `year=2018/era=B/part.parquet`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

import awkward as ak
import numpy as np

from distrag.columns.buffers import Column
from distrag.columns.spans import File, Span
from distrag.partition.table import Request

_MISSING = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"-?[0-9]{1,18}")


class _Untyped(str):
    """A value as a folder's name has it."""


def keys_in(folders: Iterable[str]) -> tuple[tuple[str, str | None], ...]:
    pairs = [(key, value) for key, sign, value in (folder.partition("=") for folder in folders) if key and sign]
    return tuple({unquote(key): None if x == _MISSING else _Untyped(unquote(x)) for key, x in pairs}.items())


def typed(spans: list[Span]) -> list[Span]:
    """A key whose values all look like integers becomes one."""

    def is_text(value: object) -> bool:
        return not _INTEGER.fullmatch(value) if isinstance(value, _Untyped) else isinstance(value, str)

    texts = {key for span in spans for key, value in span.file.keys if is_text(value)}

    def converted(file: File) -> File:
        keys = [(key, x if x is None else str(x) if key in texts else int(x)) for key, x in file.keys]
        return file._replace(keys=tuple(keys))

    return [span._replace(file=converted(span.file)) if span.file.keys else span for span in spans]


def forms_of(files: Sequence[File]) -> dict[str, Any]:
    """A key is missing in the rows of files that do not have it."""
    keys, forms = [dict(file.keys) for file in files], {}
    for name in dict.fromkeys(name for own in keys for name in own):
        values = list({own.get(name) for own in keys})
        forms[name] = ak.from_iter([0, None] if values == [None] else values, highlevel=False).form
    return forms


def columns(request: Request, files: Sequence[File], lengths: Sequence[int]) -> Mapping[Column, Any]:
    """The request has only keys. Each file has that many rows."""
    owners, contents = np.repeat(np.arange(len(files)), lengths), []
    for name in request.fields:
        values = ak.Array([dict(file.keys).get(name) for file in files])
        values = ak.enforce_type(values, request.schema.form.content(name).type)
        contents.append(ak.to_packed(values[owners], highlevel=False))
    layout = ak.contents.RecordArray(contents, list(request.fields), len(owners))
    return request.schema.buffers(layout, request.columns).arrays
