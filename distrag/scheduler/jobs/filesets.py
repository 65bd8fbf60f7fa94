"""Turns what the user gave `run` into portions."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from distrag.engine.jobs.metadata import FILE_KEYS
from distrag.engine.jobs.portions import DatasetLabel, Portion, SkippedPortion
from distrag.partition import listing

_RESERVED = FILE_KEYS | {"dataset", "treename"}


def is_skipped(files: Any) -> bool:
    """Whether these are rows that an earlier job left out."""
    return isinstance(files, (list, tuple)) and bool(files) and all(isinstance(x, SkippedPortion) for x in files)


def skipped_again(skipped: Sequence[SkippedPortion], options: listing.Options = None) -> list[Portion]:
    labels = {each.dataset: DatasetLabel(each.dataset, each.metadata) for each in skipped}
    spans = listing.listed(skipped, None, options)
    return [Portion(labels[each.dataset], span) for each, span in zip(skipped, spans, strict=True)]


def _is_dataset(value: Any) -> bool:
    return isinstance(value, (list, tuple)) or (isinstance(value, Mapping) and "files" in value)


def portions_of(files: Any, tree: str | None, options: listing.Options) -> tuple[list[Portion], list[str] | None]:
    """Also the names of the datasets, if the files are a fileset."""
    if isinstance(files, (str, os.PathLike)) and os.fsdecode(files).endswith(".json"):
        with open(files, encoding="utf-8") as file:
            files = json.load(file)
    if is_skipped(files) and files[0].dataset is not None:
        return skipped_again(files, options), list(dict.fromkeys(each.dataset for each in files))
    if not isinstance(files, Mapping) or not any(map(_is_dataset, files.values())):
        label = DatasetLabel()
        return [Portion(label, span) for span in listing.listed(files, tree, options)], None
    portions = []
    for name, given in files.items():
        about = given if isinstance(given, Mapping) and "files" in given else {"files": given}
        label = DatasetLabel(name, about.get("metadata") or {})
        if reserved := _RESERVED.intersection(label.metadata):
            raise ValueError(f"the metadata of {name!r} has the key {min(reserved)!r}, which each chunk sets itself")
        if about["files"]:
            portions += [
                Portion(label, x) for x in listing.listed(about["files"], about.get("treename", tree), options)
            ]
    return portions, list(files)
