"""Takes a call's arguments by value: arrays become nodes, and all else a key from which it can be made again."""

from __future__ import annotations

import copy
import operator
import weakref
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import awkward as ak
import numpy as np

from distrag.columns import awkward_adapter as adapter
from distrag.compiler.ir.expr import Unsupported
from distrag.trace.binding import signature
from distrag.trace.deferred.baggage import Baggage, BaggageSlot
from distrag.trace.deferred.buffers import buffers_of, have_same_bits, is_heavy
from distrag.trace.deferred.memo import Memo, shared_memo
from distrag.trace.deferred.nodes import Node, Real, StoredArray, Taken
from distrag.trace.source import as_array
from distrag.trace.standins.base import StandIn
from distrag.trace.table import TABLE_ARGUMENTS
from distrag.trace.types import Meta, leaf_type

_EXACT = frozenset({int, bool, bytes, range, type(Ellipsis)})
_FLOATS, _INTEGERS = (float, np.float64, np.float32), (int, np.int64)
# With these a new cut or cross-section needs no new routine. An exponent shapes the program.
_WITH_A_REAL = frozenset(
    {np.add, np.subtract, np.multiply, np.true_divide, np.floor_divide, np.remainder, np.minimum, np.maximum}
    | {np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal}
)


class _Identity:
    """An object that equals only itself."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def arguments_in(key: tuple[Any, ...]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Of the call that has this key."""
    return tuple(map(_thawed, key[2:])), _thawed(key[1]) or {}


def _thawed(key: Any) -> Any:
    """The argument that has this key, with a `Meta` for each array."""
    if not isinstance(key, tuple):
        return key.value if isinstance(key, _Identity) else key
    kind, *parts = key
    if kind in (tuple, list):
        return kind(map(_thawed, parts))
    if kind is dict:
        return {name: _thawed(item) for name, item in parts}
    if kind is slice:
        return slice(*parts)
    if kind in (np.ndarray, np.generic):
        array = np.frombuffer(parts[2], parts[0]).reshape(parts[1])
        return array if kind is np.ndarray else array[()]
    return kind(parts[0]) if kind in (float, complex) else parts[0]


def is_real(x: Any) -> bool:
    """Whether it is a number that a `float` holds exactly."""
    return type(x) in _FLOATS or (type(x) in _INTEGERS and -(2**53) < x < 2**53)


@lru_cache(maxsize=4096)
def _real_beside(ufunc: np.ufunc, array: Meta, kind: type, place: int) -> tuple[type, Real] | None:
    """The key of a real number in a ufunc, if the other operand holds plain numbers and both are taken as reals."""
    item = leaf_type(array.item)
    if not isinstance(item, ak.types.NumpyType) or array.names or array.obstacle:
        return None
    kinds = [ak.types.primitive_to_dtype(item.primitive)]
    kinds.insert(place, kind if kind in (int, float) else np.dtype(kind))
    dtype = ufunc.resolve_dtypes((*kinds, None))[place]
    return (type, Real(kind, dtype.name)) if dtype.kind == "f" else None


class Operands:
    """The arrays that one call has been given or has met."""

    def __init__(self, owner: object) -> None:
        self._owner = weakref.ref(owner)
        self.memo: Memo = shared_memo()
        self.baggage = Baggage()
        # By the id of the caller's array: that array, its stand-in, and that one's first node.
        self.arguments: dict[int, tuple[ak.Array, Any, Node]] = {}
        self._copies: dict[int, tuple[Any, Node]] = {}
        self._sizes: dict[int, int] = {}

    def let_go(self) -> None:
        self.arguments, self._copies = {}, {}

    def tables_hold(self, tables: tuple[Any, ...]) -> bool:
        """Whether the memo's types still follow from these behaviours. If not, it is replaced."""
        for table in tables:
            if self._sizes.get(id(table)) != len(table):
                if not self.memo.is_unchanged(table):
                    self.memo, self._sizes = shared_memo(is_outdated=True), {}
                    return False
                self._sizes[id(table)] = len(table)
        return True

    def leaf(self, value: Any) -> Node:
        """A node for an array or a NumPy number that nothing else will change."""
        storage = self.storage_of(value)
        node = Node(
            None, Taken([], []), storage.meta if isinstance(value, ak.Array) else self.memo.inference.meta_of(value)
        )
        node.store(value)
        node.storage = storage
        return node

    def storage_of(self, value: Any) -> StoredArray:
        array = in_memory(value)
        layout, behavior = self.baggage.marked(array.layout), array.behavior
        attrs = adapter.attrs_of(array)
        attrs = self.baggage.packed(attrs) if attrs else attrs
        described = signature(layout)
        key = described.layout, id(behavior), self._key(attrs, []) if attrs else None
        meta = self.memo.layouts.get(key)
        tables = (ak.behavior,) if behavior is None else (ak.behavior, behavior)
        if meta is None or (meta.names and not self.tables_hold(tables)):
            self.tables_hold(tables)
            example = ak.Array(adapter.blank(layout.form), behavior=behavior, attrs=attrs or None)
            meta = self.memo.layouts[key] = self.memo.inference.meta_of(example)
        return StoredArray(meta, described.aliases, int(layout.length))

    def key_of(self, function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], taken: Taken) -> tuple[Any, ...]:
        """The function, the key of its named arguments, and that of each other one. The rest goes to `taken`."""
        key, nodes, owner, place = [function, None], taken.nodes, self._owner(), None
        for x in args:
            # The commonest cases are written out, since every operation of every call comes here.
            kind: Any = type(x)
            if kind is str:
                key.append(x)
            elif issubclass(kind, StandIn) and x._recording is owner and x._own_attrs is None:
                nodes.append(x._node)
                key.append(x._node.meta)
            elif function in _WITH_A_REAL and not kwargs and is_real(x):
                place = len(key) - 2
                key.append(None)
            else:
                # Tables and inner indices shape the program.
                is_index = function is operator.getitem and kind is tuple
                key.append(self._key(x, nodes, is_index or len(key) - 2 in TABLE_ARGUMENTS.get(function, ())))
        if place is not None:
            other, number = key[3 - place], args[place]
            kind = type(number)
            key[2 + place] = _real_beside(function, other, kind, place) if type(other) is Meta else None
            if key[2 + place] is None:
                key[2 + place] = self._key(number, nodes)
            else:
                taken.reals.append(float(number).hex())
        if kwargs:
            key[1] = (dict, *[(name, self._named(function, name, x, nodes)) for name, x in kwargs.items()])
        return tuple(key)

    def _named(self, function: Any, name: str, x: Any, nodes: list[Node]) -> Any:
        if name == "behavior" and x is not None:
            return _Identity(x)
        if name == "attrs" and isinstance(x, Mapping):
            x = self.baggage.packed(x)
        return self._key(x, nodes, is_table=name in TABLE_ARGUMENTS.get(function, ()))

    def _key(self, x: Any, nodes: list[Node], is_table: bool = False) -> Any:
        kind = type(x)
        if kind is str or x is None:
            return x
        if kind in _EXACT:
            return kind, x
        if issubclass(kind, StandIn):
            if x._recording is not self._owner():
                return self._key(x._real(), nodes, is_table)
            nodes.append(node := x._operand())
            return node.meta
        if kind is float or kind is complex:
            return kind, repr(x)  # which tells -0.0 from 0.0, and equals itself for NaN
        if isinstance(x, (tuple, list)):
            return (tuple if isinstance(x, tuple) else list, *[self._key(item, nodes, is_table) for item in x])
        if isinstance(x, Mapping):
            return (dict, *[(name, self._key(item, nodes)) for name, item in x.items()])
        if kind is slice:
            return (slice, *[_bound(each) for each in (x.start, x.stop, x.step)])
        found = self._other(x, is_table)
        if isinstance(found, Node):
            nodes.append(found)
            return found.meta
        return found

    def _other(self, x: Any, is_table: bool) -> Any:
        if isinstance(x, str):
            return "".join(x)
        if isinstance(x, np.generic) or (type(x) is np.ndarray and (is_table or not x.ndim)):
            if x.dtype.hasobject or not x.dtype.itemsize:
                raise Unsupported(f"{x.dtype} values are not fused")
            return np.generic if isinstance(x, np.generic) else np.ndarray, x.dtype, x.shape, x.tobytes()
        if isinstance(x, (type, np.dtype, BaggageSlot, Real)):
            return type, x
        if isinstance(x, ak.Array) and id(x) in self.arguments:
            return self.arguments[id(x)][1]._operand()
        if isinstance(x, ak.Array) and x.layout.backend.name in ("cpu", "cuda"):
            return self._copy(x)
        if (isinstance(x, np.ndarray) or hasattr(x, "__cuda_array_interface__")) and x.ndim and x.dtype.kind != "O":
            return self._copy(x)
        raise Unsupported(f"it has an argument of type {type(x).__name__}")

    def _copy(self, x: Any) -> Node:
        """One copy serves for as long as the array stays the same."""
        array = as_array(x)
        if is_heavy(array):
            return self.leaf(adapter.twin(array))
        # A NumPy array is nothing but its numbers. An Awkward array must also have the same layout.
        whole = x.layout if array is x else x
        known = self._copies.get(id(whole))
        # A new array may get a dead one's id, and the graph must not depend on that chance.
        if known is not None and known[0]() is whole and _are_equal(known[1].value, array):
            return known[1]
        behavior = self.memo.known_table(array.behavior)
        node = self.leaf(ak.Array(copy.deepcopy(array.layout), behavior=behavior, attrs=adapter.attrs_of(array)))
        if not isinstance(x, np.ma.MaskedArray):
            self._copies[id(whole)] = weakref.ref(whole), node
        return node


def _are_equal(one: ak.Array, other: ak.Array) -> bool:
    pairs = zip(buffers_of(one.layout), buffers_of(other.layout), strict=True)
    ids = [{name: id(x) for name, x in adapter.attrs_of(array).items()} for array in (one, other)]
    is_alike = (one.behavior is other.behavior or one.behavior == other.behavior) and ids[0] == ids[1]
    return is_alike and one.type == other.type and all(have_same_bits(a, b) for (_, a), (_, b) in pairs)


def _bound(x: Any) -> int | None:
    if x is not None and not hasattr(x, "__index__"):
        raise Unsupported(f"a slice's bound of type {type(x).__name__}")
    return None if x is None else operator.index(x)


def in_memory(value: Any) -> ak.Array:
    """A number is read from an array of one item."""
    if isinstance(value, ak.Array):
        return value
    if not isinstance(value, np.generic):
        raise Unsupported(f"an eager operation gave {type(value).__name__}")
    return ak.Array(ak.contents.NumpyArray(np.array([value])))
