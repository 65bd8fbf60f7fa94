"""Random arrays: first a type, then values of it, then one of the many layouts that hold those values."""

import math
from dataclasses import dataclass, replace

import awkward as ak
import numpy as np
from awkward import contents, index

INTEGERS = "int8 int16 int32 int64 uint8 uint16 uint32 uint64".split()
DTYPES = [*INTEGERS, "bool", "bool", "int64", "int64", *["float32", "float64", "float64"] * 3]
UNFUSED_DTYPES = ["complex128", "datetime64[s]", "timedelta64[ms]"]
WORDS = ["", "e", "mu", "mu", "mu-", "tau", "π", "Z"]
_WIDTHS = [np.int32, np.uint32, np.int64, np.int64]


@dataclass(frozen=True)
class Kind:
    """`detail` is a number's dtype, a regular list's size, a record's field names or a string's sort."""

    name: str
    inner: tuple["Kind", ...] = ()
    detail: object = None


def random_kind(rng, depth, nesting=0):
    """A type with about `depth` lists above its leaves."""
    roll = rng.random()
    if nesting < 2 and roll > 0.9:
        fields = rng.choice([("p", "q"), ("p", "q", "r"), ("p",), None])
        depths = [depth if rng.random() < 0.8 else rng.randint(0, 1) for _ in fields or "01"]
        kind = Kind("record", tuple(random_kind(rng, d, nesting + 1) for d in depths), fields)
    elif nesting < 1 and roll > 0.86:
        return _union(rng, depth)
    elif depth:
        inner = (random_kind(rng, depth - 1, nesting),)
        kind = Kind("regular", inner, rng.choice([2, 3, 2, 1, 0])) if rng.random() > 0.8 else Kind("list", inner)
        if kind.name == "list" and depth == 1 and rng.random() > 0.97:
            kind = Kind("list", (rng.choice([Kind("unknown"), Kind("option", (Kind("unknown"),))]),))
    elif roll > 0.8:
        kind = Kind("text", (), rng.choice(["string", "string", "bytestring"]))
    else:
        kind = Kind("number", (), rng.choice(UNFUSED_DTYPES if rng.random() > 0.985 else DTYPES))
    return Kind("option", (kind,)) if rng.random() > 0.82 else kind


def _union(rng, depth):
    """Awkward allows only alternatives that it cannot merge, and options in all of them or in none."""
    number = Kind("number", (), rng.choice(["int64", "float64", "int32"]))
    choices = [number, Kind("number", (), "bool"), Kind("list", (number,)), Kind("text", (), "string")]
    variants = rng.sample([*choices, Kind("record", (number,), ("p",))], 2)
    for _ in range(depth):
        variants = [Kind("list", (variant,)) for variant in variants]
    return Kind("union", tuple(Kind("option", (v,)) for v in variants) if rng.random() > 0.8 else tuple(variants))


def sibling(rng, kind):
    """A type whose lists can have the same lengths."""
    if kind.name == "option":
        return sibling(rng, kind.inner[0])
    if kind.name in ("list", "regular"):
        similar = replace(kind, inner=(sibling(rng, kind.inner[0]),))
    else:
        similar = Kind("number", (), rng.choice(DTYPES))
    return Kind("option", (similar,)) if rng.random() > 0.85 else similar


def random_value(rng, kind, like=None):
    """Lists take their lengths from `like` where it has some."""
    if kind.name == "number":
        return _number(rng, np.dtype(kind.detail))
    if kind.name == "text":
        return rng.choice(WORDS).encode()
    if kind.name == "option":
        return None if kind.inner[0].name == "unknown" or rng.random() < 0.25 else random_value(rng, *kind.inner, like)
    if kind.name == "record":
        return tuple(random_value(rng, inner) for inner in kind.inner)
    if kind.name == "union":
        tag = rng.randrange(len(kind.inner))
        return tag, random_value(rng, kind.inner[tag])
    if not isinstance(like, list):
        like = [None] * (rng.choice([0, 1, 1, 2, 2, 3, 3, 5]) if kind.name == "list" else kind.detail)
    return [] if kind.inner[0].name == "unknown" else [random_value(rng, *kind.inner, item) for item in like]


def _number(rng, dtype):
    """Reals are quarters, so that their sums are exact in any order."""
    if dtype.kind == "b":
        return rng.random() < 0.6
    if dtype.kind == "f":
        return rng.choice([math.nan, math.nan, math.inf, -math.inf]) if rng.random() < 0.06 else rng.randint(-9, 14) / 4
    if dtype.kind in "iu" and dtype.itemsize < 4 and rng.random() < 0.1:
        return rng.choice([np.iinfo(dtype).min, np.iinfo(dtype).max])
    return rng.randint(0 if dtype.kind == "u" else -3, 5)


def random_layout(rng, kind, values, may_index=True):
    if may_index and kind.name not in ("option", "union", "unknown") and rng.random() < 0.1:
        stored, places = _shuffled(rng, kind, values)
        return contents.IndexedArray(_index(places, rng.choice(_WIDTHS)), random_layout(rng, kind, stored, False))
    return _BUILDERS[kind.name](rng, kind, values)


def _index(values, dtype):
    return index.Index(np.array(values, dtype))


def _unused(rng, kind):
    """Items that no list or index reaches."""
    return [] if kind.name == "unknown" else [random_value(rng, kind) for _ in range(rng.choice([0, 0, 1, 2]))]


def _shuffled(rng, kind, values):
    pool = [*values, *_unused(rng, kind)]
    order = rng.sample(range(len(pool)), len(pool))
    return [pool[k] for k in order], [order.index(k) for k in range(len(values))]


def _numbers(rng, kind, values):
    array = np.array(values, kind.detail)
    return contents.NumpyArray(rng.choice([array, array, np.repeat(array, 2)[::2], array[::-1].copy()[::-1]]))


def _lists(rng, kind, values):
    is_text = kind.name == "text"
    item = Kind("number", (), "uint8") if is_text else kind.inner[0]
    options = {"parameters": {"__array__": kind.detail} if is_text else None}
    by_offsets, width = rng.random() < 0.7, rng.choice(_WIDTHS)
    stored, starts = _unused(rng, item), [0] * len(values)
    for k in range(len(values)) if by_offsets else rng.sample(range(len(values)), len(values)):
        starts[k] = len(stored)
        stored += [*values[k], *([] if by_offsets else _unused(rng, item))]
    end = len(stored)
    stored += _unused(rng, item)
    if is_text:
        letter = {"__array__": "char" if kind.detail == "string" else "byte"}
        content = contents.NumpyArray(np.array(stored, np.uint8), parameters=letter)
    else:
        content = random_layout(rng, item, stored)
    if by_offsets:
        return contents.ListOffsetArray(_index([*starts, end], width), content, **options)
    stops = [start + len(value) for start, value in zip(starts, values, strict=True)]
    return contents.ListArray(_index(starts, width), _index(stops, width), content, **options)


def _regular(rng, kind, values):
    content = random_layout(rng, *kind.inner, [item for value in values for item in value])
    if content.is_numpy and rng.random() < 0.6:
        block = content.data.reshape(len(values), kind.detail, *content.inner_shape)
        return contents.NumpyArray(rng.choice([block, np.asfortranarray(block)]))
    return contents.RegularArray(content, kind.detail, len(values))


def _option(rng, kind, values):
    (item,), there, style = kind.inner, [value is not None for value in values], rng.random()
    if item.name == "unknown" or style < 0.4:
        stored, places = _shuffled(rng, item, [value for value in values if value is not None])
        places = [places.pop(0) if flag else rng.choice([-1, -1, -5]) for flag in there]
        width = rng.choice([np.int32, np.int64])
        return contents.IndexedOptionArray(_index(places, width), random_layout(rng, item, stored, False))
    stored = [random_value(rng, item) if value is None else value for value in values]
    if all(there) and style < 0.8:
        return contents.UnmaskedArray(random_layout(rng, item, stored, False))
    content = random_layout(rng, item, stored + _unused(rng, item), False)
    valid_when, lsb_order = rng.random() < 0.5, rng.random() < 0.5
    flags = np.array(there, bool) == valid_when
    if style < 0.75:
        return contents.ByteMaskedArray(_index(flags, np.int8), content, valid_when)
    bits = np.packbits(flags, bitorder="little" if lsb_order else "big")
    return contents.BitMaskedArray(index.IndexU8(bits), content, valid_when, len(values), lsb_order)


def _record(rng, kind, values):
    fields = [
        random_layout(rng, item, [value[k] for value in values] + _unused(rng, item))
        for k, item in enumerate(kind.inner)
    ]
    return contents.RecordArray(fields, kind.detail and list(kind.detail), len(values))


def _alternatives(rng, kind, values):
    parts = [_shuffled(rng, item, [x for tag, x in values if tag == k]) for k, item in enumerate(kind.inner)]
    places = _index([parts[tag][1].pop(0) for tag, _ in values], rng.choice(_WIDTHS))
    variants = [random_layout(rng, item, stored, False) for item, (stored, _) in zip(kind.inner, parts, strict=True)]
    return contents.UnionArray(_index([tag for tag, _ in values], np.int8), places, variants)


_BUILDERS = {
    "number": _numbers,
    "text": _lists,
    "list": _lists,
    "regular": _regular,
    "option": _option,
    "record": _record,
    "union": _alternatives,
    "unknown": lambda rng, kind, values: contents.EmptyArray(),
}


def random_inputs(rng):
    """Arrays of one length. The lists of `y` are as long as those of `x`, and `n` is flat."""
    rows = rng.choice([4, 3, 5, 6, 9, 2, 4, 3, 5, 7, 1, 0])
    x, z, n = (random_kind(rng, depth) for depth in (rng.choice([1, 1, 2, 2, 3]), rng.choice([1, 1, 2]), 0))
    kinds = {"x": x, "y": sibling(rng, x), "z": z, "n": n}
    values = {name: [random_value(rng, kinds[name]) for _ in range(rows)] for name in "xzn"}
    values["y"] = [random_value(rng, kinds["y"], row) for row in values["x"]]
    layouts = {name: random_layout(rng, kind, values[name]) for name, kind in kinds.items()}
    if layouts["z"].is_list and not layouts["z"].parameters and rng.random() > 0.75:
        # Fields that share their offsets, as the columns of one collection in a file do.
        twin = layouts["z"].copy(content=contents.NumpyArray(np.arange(len(layouts["z"].content)) % 3))
        layouts["z"] = contents.RecordArray([layouts["z"], twin], ["p", "q"], rows)
    return {name: ak.Array(layout) for name, layout in layouts.items()}
