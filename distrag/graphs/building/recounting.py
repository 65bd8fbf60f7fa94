"""Calls that count the rows of a collection which may skip more of them later, and that can then be made again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import dask_awkward as dak
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from tlz import identity

from distrag.graphs import dak_adapter, dask_adapter
from distrag.graphs.building import graphs
from distrag.graphs.building.operands import by_value
from distrag.graphs.layers import Declared
from distrag.partition.reader import Reader
from distrag.partition.skips import Ledger


def ledgers_of(collection: Any) -> list[Ledger]:
    """Of the inputs that skip what they cannot read."""
    readers = [getattr(layer, "io_func", None) for layer in collection.dask.layers.values()]
    return [reader.skipper.ledger for reader in readers if isinstance(reader, Reader) and reader.skipper]


def recounted(build: Callable[..., Any], array: dak.Array, *args: Any) -> Any:
    """`build(array, *args)`, for a call that counts the array's rows. It is made again if that count changes."""
    if graphs.is_counted(array) or not ledgers_of(array):
        return build(array, *args)
    recipe = Recipe(build, array, by_value(args))
    return recipe.named(recipe.built(array.dask))


class Recipe:
    """One such call. Its layer has a `name` that stays, whatever the count."""

    def __init__(self, build: Callable[..., Any], array: dak.Array, args: tuple[Any, ...]) -> None:
        self.name = f"recounted-{tokenize(build, array.name, args)}"
        self._build, self._args = build, args
        self._source, self._meta, self._partitions = array.name, dak_adapter.meta_of(array), array.npartitions

    def __reduce__(self) -> tuple[Any, ...]:
        """Only the client builds graphs."""
        return type(None), ()

    def built(self, graph: HighLevelGraph) -> Any:
        """The call's result, on the array as this graph has it."""
        above = dask_adapter.culled(graph, [self._source])
        return self._build(dak.Array(above, self._source, self._meta, graphs.unknown(self._partitions)), *self._args)

    def named(self, result: Any) -> Any:
        divisions = result.divisions if isinstance(result, dak.Array) else graphs.unknown(1)
        divisions = divisions if divisions[0] is None else graphs.Presumed(divisions)
        tasks = [(identity, [(result.name, k)]) for k in range(result.npartitions)]
        declared = Declared.of(graphs.example_of(result))
        named = graphs.across("", tasks, [result], declared, divisions, identity, moves_rows=False, name=self.name)
        layer = named.dask.layers[self.name]
        layer.recipe, layer.tallies = self, [ledger.tally() for ledger in ledgers_of(result)]
        return named
