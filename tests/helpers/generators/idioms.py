"""Steps of several calls that the compiler treats specially, and that a chain of single calls would seldom make."""


def _flattened(d):
    """Items of the lists of `x`, and as a rule as many values that come from the same rows."""
    x, other, rows = d.x, d.other(), f"ak.local_index({d.x}, axis=0)"
    each = d.one(rows, f"ak.num({other})", other)
    return d.one(
        (f"ak.flatten({x})", f"ak.flatten({other})"),
        (f"ak.flatten({x})", f"ak.flatten(ak.broadcast_arrays({each}, ak.local_index({x}, axis=1))[0])"),
        (f"ak.flatten({x}[:, :1])", f"{each}[ak.fill_none(ak.num({x}), 0) > 0]"),
        (f"ak.flatten(ak.pad_none({x}, 1, clip=True))", each),
        (f"ak.flatten({x}[ak.argmax({d.numeric()}, axis=1, keepdims=True)])", each),
        # These have equal lengths, but their rows need not line up.
        (f"ak.flatten({x})", f"ak.flatten(ak.local_index({x}, axis=1)[::-1])"),
        (f"ak.flatten({x}[:, :1])", f"{rows}[ak.fill_none(ak.num({x})[::-1], 0) > 0]"),
    )


def pairing(d):
    items, values = _flattened(d)
    return d.one(
        f"({items} {d.one('+', '*', '<')} {values})",
        f"ak.zip([{items}, {values}], depth_limit=1)",
        f"{items}[{values} > 0]",
        f"ak.mask({values}, ~ak.is_none({items}))",
    )


def regrouping(d):
    x, kept = d.x, f"{d.x}[ak.local_index({d.x}, axis=1) != {d.one(0, 1)}]"
    items, counts = d.one(
        (f"ak.flatten({kept})", f"ak.num({kept})"),
        (f"ak.flatten({x})", f"ak.num({x})[::-1]"),
        (f"ak.zip([ak.flatten({x}), ak.flatten({d.other()})], depth_limit=1)", f"ak.num({x})"),
        (pairing(d), d.one(f"ak.num({x})", f"ak.num({x}[:, :1])")),
    )
    lists = f"ak.unflatten({items}, {counts})"
    return d.one(lists, f"ak.zip([{lists}, {d.other()}], depth_limit={d.one(1, 2)})", f"ak.firsts({lists})")


def wide_selection(d):
    """Enough columns from the same positions to be gathered, with one that is computed."""
    x, axis = d.x, d.one(0, 0, 1)
    places = f"ak.local_index({x}, axis={axis})"
    fields = [*[x] * 7, *[d.other() for _ in range(d.one(0, 3))], *[f"{places} * 2"] * d.chance(0.5)]
    index = d.one(
        f"{places} != 1",
        f"~ak.is_none({x}, axis={axis})",
        f"{places} // 2",
        f"ak.argsort(-({places} % 3), axis={axis})",
        f"ak.mask({places}, {places} != 1)",
        f"ak.mask({places} != 0, {places} != 2)",
        f"{':, ' * axis}{d.one('::-1', '1:', ':2')}",
    )
    return f"ak.zip([{', '.join(fields)}], depth_limit={axis + 1})[{index}]"


IDIOMS = (pairing, regrouping, wide_selection)
