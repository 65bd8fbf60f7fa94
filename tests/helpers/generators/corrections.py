"""The right answers of calls that eager Awkward gets wrong. A difference is excused only if distrag gives these."""

import re
from collections import defaultdict

import awkward as ak

from distrag.trace.source import typetracer_of

# Name of the function: (what goes wrong, a function of eager Awkward's result, the function and its arguments)
CORRECTED = {}


def corrects(description, names):
    def register(correction):
        CORRECTED.update(dict.fromkeys(names.split(), (description, correction)))
        return correction

    return register


class CorrectionError(Exception):
    """Of its own type, so that it never passes for an error that distrag raised."""


def corrected(function, /, *args, **options):
    if function.__name__ not in CORRECTED or (function.__name__ == "where" and not has_one_right_choice(args)):
        return function(*args, **options)
    if function.__name__ == "where":
        # On real data it may raise, because of the lists beneath the mask.
        result = ak.where(*[typetracer_of(x) if isinstance(x, ak.Array) else x for x in args])
    else:
        result = function(*args, **options)
    try:
        return CORRECTED[function.__name__][1](result, function, *args, **options)
    except Exception as error:
        raise CorrectionError(function.__name__) from error


@corrects("padding makes no option in some layouts, if every list is long enough", "pad_none")
def _pad_none(result, function, array, *args, **options):
    if options.get("clip"):
        return result
    return ak.enforce_type(result, function(typetracer_of(array), *args, **options).type.content)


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


@corrects("where reads the values and lists beneath missing ones", "where")
def _where(result, function, *args):
    return ak.enforce_type(ak.Array(_choices(args)), result.type.content)


def _replaced(value, item, visit, path=()):
    """The Python value of type `item`, with `visit(path, leaf)` for each number or string, even a missing one."""
    item = item.content if isinstance(item, ak.types.OptionType) else item
    is_list = isinstance(item, (ak.types.ListType, ak.types.RegularType)) and not item.parameter("__array__")
    if not is_list and not isinstance(item, ak.types.RecordType):
        return visit(path, value)
    if value is None:
        return None
    if is_list:
        return [_replaced(x, item.content, visit, (*path, k)) for k, x in enumerate(value)]
    if item.is_tuple:
        return tuple(_replaced(x, item.contents[k], visit, (*path, str(k))) for k, x in enumerate(value))
    return {key: _replaced(x, item.content(key), visit, (*path, key)) for key, x in value.items()}


@corrects("sorting moves missing lists, or does not count the lists that lack an item", "sort argsort")
def _sort(result, function, array, axis, ascending=True, **_):
    values, whole = array.tolist(), ak.types.ListType(array.type.content)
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
            answers[path] = position if function is ak.argsort else leaf
    return ak.enforce_type(ak.Array(_replaced(values, whole, lambda path, _: answers[path])), result.type.content)
