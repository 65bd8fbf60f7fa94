"""The right answers of calls that eager Awkward gets wrong. Each function takes an `EagerCall`.

Types are those of Awkward's typetracer. Values come from plain Python, or from an equivalent call without the fault.
"""

import re
from collections import defaultdict

import awkward as ak
import numpy as np
from awkward import contents, index, types

from distrag.trace.source import typetracer_of
from distrag.trace.tree import map_leaves


def _with_arrays(call, change):
    args, options = map_leaves(lambda x: change(x) if isinstance(x, ak.Array) else x, (call.args, call.options))
    return call.function(*args, **options)


def _on_types(call):
    return _with_arrays(call, typetracer_of)


def _layout(values, item):
    """Python values in a layout of this type. Awkward's own conversions have some of the faults."""
    options = {"parameters": item.parameters or None}
    if isinstance(item, types.OptionType):
        there = np.array([x is not None for x in values], bool)
        content = _layout([x for x in values if x is not None], item.content)
        return contents.IndexedOptionArray(index.Index64(np.where(there, np.cumsum(there) - 1, -1)), content, **options)
    if isinstance(item, (types.ListType, types.RegularType)):
        values = [x.encode() if isinstance(x, str) else x for x in values]
        content = _layout([x for each in values for x in each], item.content)
        if isinstance(item, types.ListType):
            return contents.ListOffsetArray(index.Index64(np.cumsum([0, *map(len, values)])), content, **options)
        assert all(len(x) == item.size for x in values)
        return contents.RegularArray(content, item.size, len(values), **options)
    if isinstance(item, types.RecordType):
        keys = range(len(item.contents)) if item.is_tuple else item.fields
        fields = [_layout([x[key] for x in values], inner) for key, inner in zip(keys, item.contents, strict=True)]
        return contents.RecordArray(fields, None if item.is_tuple else item.fields, len(values), **options)
    if isinstance(item, types.UnknownType):
        assert not values
        return contents.EmptyArray()
    assert None not in values
    return contents.NumpyArray(np.array(values, item.primitive), **options)


def _like(typed, values):
    if isinstance(typed, (tuple, list)):
        return type(typed)(map(_like, typed, values))
    return ak.Array(_layout(ak.to_list(values), typed.type.content))


def retyped(call):
    typed = _on_types(call)
    if call.result.type.content == typed.type.content:
        return call.result
    return ak.enforce_type(call.result, typed.type.content) if "union" in str(typed.type) else _like(typed, call.result)


def refused_by_type(call):
    try:
        _on_types(call)
    except ValueError as error:
        return error
    return call.result


def whole_initial(call):
    _on_types(call)  # where the typetracer fails too, distrag raises Awkward's error
    return call.function(*call.args, **{**call.options, "initial": int(call.options["initial"])})


def _irregular(array, is_chosen):
    def loosened(item):
        if isinstance(item, types.RegularType) and is_chosen(item.size):
            return types.ListType(loosened(item.content), parameters=item.parameters)
        if isinstance(item, types.RecordType):
            return item.copy(contents=list(map(loosened, item.contents)))
        return item.copy(content=loosened(item.content)) if hasattr(item, "content") else item

    return ak.Array(_layout(array.tolist(), loosened(array.type.content)))


def with_empty_lists(call):
    """The values are those for lists of any length that happen to be empty."""
    assert re.search(r"[ \[]0 \* ", call.types)
    return _like(_on_types(call), _with_arrays(call, lambda x: _irregular(x, lambda size: size == 0)))


def with_irregular_lists(call):
    assert len(call.arrays) == 1  # between arrays, regular lists broadcast by other rules
    return _like(_on_types(call), _with_arrays(call, lambda x: _irregular(x, lambda size: True)))


def index_items(call):
    return call.args[1] if isinstance(call.args[1], tuple) else call.args[1:]


def is_empty_index(item):
    return isinstance(item, (list, np.ndarray)) and not len(item)


def _sliced(array, items):
    try:
        return array[tuple(items)]
    except (IndexError, TypeError, ValueError) as error:
        return error


def missing_index_of_nothing(call):
    """The lists around the index's axis are empty, so it makes no difference which positions it holds."""
    items = index_items(call)
    first, last = (
        call.args[0][tuple([position] * count if isinstance(x, list) else x for x in items)].tolist()
        for position, count in ((0, 1), (-1, 2))
    )
    assert first == last
    return _like(_on_types(call), first)


def positions_first(call):
    def positions(item):
        is_mask = isinstance(item, (list, ak.Array)) and str(ak.type(ak.Array(item)).content) == "bool"
        return np.flatnonzero(np.asarray(item)) if is_mask else item

    _on_types(call)  # where the typetracer fails too, distrag raises Awkward's error
    items = list(map(positions, index_items(call)))
    assert not any(map(is_empty_index, items))
    return _sliced(call.args[0], items)


def checked_integers(call):
    items = index_items(call)
    first = next(k for k, x in enumerate(items) if is_empty_index(x))
    assert not any(x is Ellipsis for x in items)
    before = _sliced(call.args[0], items[:first])
    return before if isinstance(before, IndexError) else call.result


def _chosen(values, depths):
    if not any(depths):
        test, a, b = values
        return None if test is None else a if test else b
    (length,) = {len(x) for x, depth in zip(values, depths, strict=True) if depth and x is not None}
    rows = [x if depth and x is not None else [x] * length for x, depth in zip(values, depths, strict=True)]
    return [_chosen(row, [max(depth - 1, 0) for depth in depths]) for row in zip(*rows, strict=True)]


def has_one_right_choice(args):
    """Whether these arguments of `where` are numbers in lists of any length, and each missing list has a neighbour."""
    arrays = [x for x in args if isinstance(x, ak.Array)]
    if not all(re.fullmatch(r"\d+ \* (option\[|var \* )*\??(bool|u?int\d+|float\d+)\]*", str(x.type)) for x in arrays):
        return False
    if any(x.ndim > args[0].ndim for x in arrays):
        return False  # the condition chooses between whole lists
    try:
        _choices(args)
    except ValueError:
        return False
    return True


def _choices(args):
    return _chosen([ak.to_list(x) for x in args], [x.ndim if isinstance(x, ak.Array) else 0 for x in args])


def where(call):
    return _like(_on_types(call), _choices(call.args))


def _replaced(value, item, visit, path=()):
    """The Python value of type `item`, with `visit(path, leaf)` for each number or string, even a missing one."""
    item = item.content if isinstance(item, types.OptionType) else item
    is_list = isinstance(item, (types.ListType, types.RegularType)) and not item.parameter("__array__")
    if not is_list and not isinstance(item, types.RecordType):
        return visit(path, value)
    if value is None:
        return None
    if is_list:
        return [_replaced(x, item.content, visit, (*path, k)) for k, x in enumerate(value)]
    if item.is_tuple:
        return tuple(_replaced(x, item.contents[k], visit, (*path, str(k))) for k, x in enumerate(value))
    return {key: _replaced(x, item.content(key), visit, (*path, key)) for key, x in value.items()}


def sort(call):
    (array,), axis, ascending = call.args, call.options["axis"], call.options.get("ascending", True)
    values, whole = array.tolist(), types.ListType(array.type.content)
    columns, answers = defaultdict(list), {}

    def collect(path, leaf):
        place = [k for k, step in enumerate(path) if isinstance(step, int)][axis]
        columns[path[:place], path[place + 1 :]].append((path, path[place], leaf))

    _replaced(values, whole, collect)
    for column in columns.values():
        there = [cell for cell in column if cell[2] is not None]
        order = [cell for cell in there if cell[2] != cell[2]]
        order += sorted((cell for cell in there if cell[2] == cell[2]), key=lambda cell: cell[2], reverse=not ascending)
        order += [cell for cell in column if cell[2] is None]
        for (path, _, _), (_, position, leaf) in zip(column, order, strict=True):
            answers[path] = position if call.name == "argsort" else leaf
    return _like(call.result, _replaced(values, whole, lambda path, _: answers[path]))
