"""The form of a file's branches that coffea gives to a schema, through coffea's private names."""

from __future__ import annotations

import json
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import uproot
from cachetools import LRUCache
from coffea.nanoevents import factory
from coffea.nanoevents.mapping import ParquetSourceMapping, UprootSourceMapping

from distrag import metering
from distrag.engine.jobs.portions import OpenPortion
from distrag.partition.formats.branches import BranchSummary, Numbers
from distrag.partition.formats.ttree import TreeTable
from distrag.partition.storage import blaming

# As JSON, by the files' columns and the options. A schema changes the one that it is given.
_base_forms: LRUCache[object, str] = LRUCache(32)


class _ListedBranch(NamedTuple):
    interpretation: uproot.interpretation.Interpretation
    typename: str
    title: str


@lru_cache(maxsize=256)
def _interpreted(numbers: Numbers) -> tuple[uproot.interpretation.Interpretation, str]:
    items = uproot.AsDtype(np.dtype((np.dtype(numbers.primitive).newbyteorder(">"), numbers.shape)))
    interpretation = uproot.AsJagged(items) if numbers.is_list else items
    return interpretation, interpretation.typename


class _ListedTree(NamedTuple):
    """What coffea asks of uproot's TTree, which takes over a second to open if it has 1,500 branches."""

    title: str
    branches: Mapping[str, BranchSummary]

    def iteritems(self) -> Iterator[tuple[str, _ListedBranch]]:
        return ((name, _ListedBranch(*_interpreted(each.numbers), each.title)) for name, each in self.branches.items())

    def typenames(self) -> dict[str, str]:
        return {name: branch.typename for name, branch in self.iteritems()}


def _of_tree(tree: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    return {**UprootSourceMapping._extract_base_form(tree, options), "typenames": tree.typenames()}


def _found(each: OpenPortion, has_podio: bool, options: Mapping[str, Any], open_file: Callable[[], Any]) -> Any:
    table = each.table
    if isinstance(table, TreeTable) and not (options or has_podio) and (branches := table.leaf_branches()):
        return _of_tree(_ListedTree(table.title, branches), {})
    with open_file() as file:
        if not table.name:
            return ParquetSourceMapping._extract_base_form(file.schema_arrow)
        tree = file[each.portion.span.file.tree or table.name]
        podio = {"podio_collection_types": factory.podio_collection_types(tree)} if has_podio else {}
        return _of_tree(tree, options) | podio


def _hashable(option: Any) -> Hashable:
    return option if callable(option) else repr(option)


def base_form(
    each: OpenPortion, schema: type, iteritems_options: Mapping[str, Any], open_file: Callable[[], Any]
) -> dict[str, Any]:
    """A copy for the caller, who makes one call at a time."""
    has_podio = factory._reads_podio_metadata(schema)
    # The options may hold functions, which the key then keeps alive.
    key = each.kind, has_podio, *[(name, _hashable(x)) for name, x in iteritems_options.items()]
    if key not in _base_forms:
        with metering.stage("read"), blaming(each.table.storage.url, "listing its branches"):
            _base_forms[key] = json.dumps(_found(each, has_podio, iteritems_options, open_file))
    form: dict[str, Any] = json.loads(_base_forms[key])
    return form
