"""Turns what the user gave `read` into a list of spans."""

from __future__ import annotations

import glob
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any

import fsspec
from dask.utils import natural_sort_key

from distrag.columns.spans import File, Skipped, Span
from distrag.partition.catalogue import MAGIC
from distrag.partition.formats.uproot_adapter import split_tree_name
from distrag.partition.storage import MissingFileError, Storage, locate

_DATA_NAME = re.compile(r"\.(root|parquet|parq|pq)(\.\d+)?$", re.IGNORECASE)


def listed(files: Any, tree: str | None) -> list[Span]:
    if tree is not None and not isinstance(tree, str):
        raise TypeError(f"tree must be a name, not {type(tree).__name__}")
    found = list(_spans(files, tree))
    if not found:
        raise ValueError("distrag.read was given no files")
    _warn_of_repeats(found)
    return found


def _spans(files: Any, tree: str | None) -> Iterator[Span]:
    if isinstance(files, Skipped):
        yield Span(File(files.file, files.tree or tree), files.start, files.stop)
    elif isinstance(files, (str, os.PathLike)):
        name, inner = os.fsdecode(files), None
        if isinstance(files, str) and not os.path.exists(name):
            name, inner = split_tree_name(name) if ":" in name else (name, None)
        yield from (Span(File(url, inner or tree)) for url in _expanded(name))
    elif isinstance(files, Mapping):
        for name, given in files.items():
            inner, steps = _tree_and_steps(name, given)
            yield from (Span(File(url, inner or tree), *step) for url in _expanded(os.fsdecode(name)) for step in steps)
    elif isinstance(files, Iterable) and not isinstance(files, bytes) and not hasattr(files, "read"):
        for each in sorted(files, key=str) if isinstance(files, (set, frozenset)) else files:
            yield from _spans(each, tree)
    else:
        kinds = "a path, glob, folder or URL, a list of those, or {file: tree}"
        raise TypeError(f"files must be {kinds}, not {type(files).__name__}")


def _tree_and_steps(name: Any, given: Any) -> tuple[str | None, list[tuple[int, ...]]]:
    """uproot's forms: a tree's name, or that and `steps`, which are borders or pairs of them."""
    if given is None or isinstance(given, str):
        return given, [()]
    if not isinstance(given, Mapping):
        raise TypeError(f"the tree of {name} must be a name, None or a dict with 'object_path', not {given!r}")
    steps = given.get("steps")
    if steps is None:
        return given.get("object_path"), [()]
    pairs = steps if len(steps) and isinstance(steps[0], Iterable) else pairwise(steps)
    return given.get("object_path"), [(int(start), int(stop)) for start, stop in pairs]


def _expanded(name: str) -> list[str]:
    system, path = locate(name, {})
    is_web = name.startswith(("http://", "https://"))
    is_pattern = "*" in path if is_web else glob.has_magic(path) and not (system is None and os.path.exists(path))
    chain = name[name.index("::") :] if system is not None and "::" in name else ""

    def url(found: str) -> str:
        return os.path.abspath(found) if system is None else system.unstrip_protocol(found) + chain

    files = system or fsspec.filesystem("file")
    if is_pattern:
        # As in a shell, a local pattern passes over hidden files.
        matches = sorted(files.glob(path) if system else glob.glob(path, recursive=True), key=natural_sort_key)
        found = [x for match in matches for x in (_inside(files, match, url) if files.isdir(match) else [url(match)])]
        if not found:
            raise MissingFileError(f"no file matches {name}")
        return list(dict.fromkeys(found))
    if (name.endswith("/") if is_web else system is None or not _DATA_NAME.search(path)) and files.isdir(path):
        if found := _inside(files, path, url):
            return found
        raise MissingFileError(f"the folder {name} holds no ROOT or Parquet file")
    return [url(path) if system is None else name]


def _inside(system: Any, folder: str, url: Any) -> list[str]:
    """Writers leave files such as _SUCCESS, _metadata and .part.crc beside the data."""
    top = system.info(folder)["name"].rstrip("/")
    paths = sorted(system.find(folder), key=natural_sort_key)
    visible = [x for x in paths if not any(part.startswith(("_", ".")) for part in x.removeprefix(top).split("/"))]
    return [url(x) for x in visible if _DATA_NAME.search(x) or Storage(url(x), {}).read(0, 4) in MAGIC]


def _warn_of_repeats(found: list[Span]) -> None:
    by_file = defaultdict(list)
    for span in found:
        url = span.file.url
        by_file[url if "://" in url else os.path.realpath(url), span.file.tree].append(span)
    repeated = [
        url
        for (url, _), each in by_file.items()
        if any(a.stop is None or a.stop > b.start for a, b in pairwise(sorted(each, key=lambda span: span.start)))
    ]
    if repeated:
        more = f" and {len(repeated) - 5} more" if len(repeated) > 5 else ""
        names = ", ".join(repeated[:5]) + more
        warnings.warn(f"listed more than once, so its rows count more than once: {names}", stacklevel=4)
