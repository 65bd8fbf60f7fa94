"""Turns what the user gave `read` into a list of spans."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any

from distrag.columns.spans import File, Skipped, Span, split_query
from distrag.partition import hive
from distrag.partition.folders import expanded
from distrag.partition.formats.uproot_adapter import split_tree_name

Options = Mapping[str, Any] | None
# By handle, the files whose skipped rows can be read again only with more than a report tells.
_remembered: dict[str, File] = {}


def listed(files: Any, tree: str | None, options: Options = None) -> list[Span]:
    """A span for each file or step, without opening any. `options` are fsspec's."""
    if tree is not None and not isinstance(tree, str):
        raise TypeError(f"tree must be a name, not {type(tree).__name__}")
    if options is not None and not isinstance(options, Mapping):
        raise TypeError(f"storage_options must be a dict, not {type(options).__name__}")
    found = list(_spans(files, tree, _by_value(options) if options else None))
    if not found:
        raise ValueError("distrag.read was given no files")
    return hive.typed(found)


def remember(spans: Iterable[Span]) -> None:
    """Keeps in this process the credentials and keys that `Skipped` leaves out."""
    files = (span.file for span in spans)
    _remembered.update({x.handle: x._replace(version=None) for x in files if x.options or x.keys or x.url != x.name})


def _by_value(options: Any) -> Any:
    """Sessions and other objects among them cannot be copied."""
    return {key: _by_value(value) for key, value in options.items()} if isinstance(options, Mapping) else options


def _spans(files: Any, tree: str | None, options: Options) -> Iterator[Span]:
    if isinstance(files, Skipped):
        file = _remembered.get(files.handle) or File(files.file)
        yield Span(file._replace(tree=files.tree or tree, options=options or file.options), files.start, files.stop)
    elif isinstance(files, (str, os.PathLike)):
        name, inner = _name_and_tree(files) if isinstance(files, str) else (os.fsdecode(files), None)
        yield from (Span(file._replace(tree=inner or tree)) for file in expanded(name, options))
    elif isinstance(files, Mapping):
        for name, given in files.items():
            inner, steps = _tree_and_steps(File(os.fsdecode(name)).name, given)
            for file in expanded(os.fsdecode(name), options):
                yield from (Span(file._replace(tree=inner or tree), *step) for step in steps)
    elif isinstance(files, Iterable) and not isinstance(files, bytes) and not hasattr(files, "read"):
        for each in sorted(files, key=str) if isinstance(files, (set, frozenset)) else files:
            yield from _spans(each, tree, options)
    else:
        kinds = "a path, glob, folder or URL, a list of those, or {file: tree}"
        raise TypeError(f"files must be {kinds}, not {type(files).__name__}")


def _name_and_tree(given: str) -> tuple[str, str | None]:
    if ":" not in given or os.path.exists(given):
        return given, None
    base, query = split_query(given)
    name, tree = split_tree_name(base)
    return name + query, tree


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
