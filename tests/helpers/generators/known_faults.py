"""Each fault of eager Awkward on valid input that random programs have met, and the calls in which it may show.

Where there is a correction, distrag must give its answer. Where there is none, such a call is not drawn.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

import awkward as ak
import numpy as np

from tests.helpers.generators import corrections
from tests.helpers.generators.corrections import has_one_right_choice, index_items


class Fault(NamedTuple):
    """No `names` stands for all functions. Both functions take an `EagerCall`; a correction may give an error."""

    description: str
    names: list[str]
    shows_in: Callable
    correction: Callable | None


# The first that matches a call counts.
KNOWN = []


def fault(description, names, shows_in, correction=None):
    KNOWN.append(Fault(description, names.split(), shows_in, correction))


def has(pattern):
    """Whether the type of some array among the arguments matches."""
    return lambda call: re.search(pattern, call.types)


REDUCERS = """sum prod count count_nonzero any all min max argmin argmax ptp mean var std moment covar corr linear_fit
softmax nansum nanprod nanmin nanmax nanargmin nanargmax nanmean nanvar nanstd"""


def _boolean_beside_another_array(call):
    arrays = [ak.Array(x) for x in index_items(call) if isinstance(x, (list, np.ndarray, ak.Array))]
    return len(arrays) > 1 and any(re.fullmatch(r"\d+ \* bool", str(x.type)) for x in arrays)


def _masks_above_the_leaves(call):
    """Whether a list is really missing, or a condition that stands for whole lists."""
    condition = call.args[0]
    deepest = max(x.layout.minmax_depth[1] for x in call.arrays)
    return any(
        ak.any(ak.ravel(ak.is_none(x, axis=axis)))
        for x in call.arrays
        for axis in range(
            min(x.layout.minmax_depth[0], deepest - 1) if x is condition else x.layout.minmax_depth[0] - 1
        )
    )


def _loses_rows(call):
    if call.is_broken or "len(content)" in call.error:
        return has(r"[ \[]0 \* ")(call)
    return isinstance(call.result, ak.Array) and re.match(r"0 \* (.*[ \[])?0 \* ", str(call.result.type))


def _has_uneven_depth(call):
    return len(set(call.arrays[0].layout.minmax_depth)) > 1


fault("reducers take strings for lists of bytes, and read past their ends", REDUCERS, has("string|bytes"))
fault("NumPy reads what lies under a mask", "digitize searchsorted isin interp polyval select", has(r"\?|option"))
fault("which parameters it keeps depends on the layout", "linear_fit", has("parameters"))
fault("run_lengths shortens a union's alternatives without moving its index", "run_lengths", has("union"))
fault("run_lengths drops missing items without moving the offsets", "run_lengths", has(r"\* .*\* (\?|option)"))
fault("run_lengths of records that may be missing fails for some layouts", "run_lengths", has(r"\?[({]"))
fault("whether a union without items can be sorted depends on the layout", "sort argsort", has(r"\b0 \* union"))
fault(
    "where the depth is uneven, a negative axis takes numbers for lists, or combines items of different rows",
    "pad_none local_index combinations argcombinations",
    lambda call: call.options.get("axis", -1) < 0 and not call.error and _has_uneven_depth(call),
)
fault(
    "it loses track of the lists in records",
    "drop_none",
    lambda call: re.search("offsets|pop from empty", call.error) and has("[({]")(call),
)
fault(
    "where reads the lists beneath missing ones, and what it should give is not clear",
    "where",
    lambda call: _masks_above_the_leaves(call) and not has_one_right_choice(call.args),
)
fault(
    "where reads the values and lists beneath missing ones",
    "where",
    lambda call: has(r"\?|option")(call) and has_one_right_choice(call.args),
    corrections.where,
)
fault(
    "an empty regular dimension takes the size of another, or the array's length, with it",
    "",
    _loses_rows,
    corrections.with_empty_lists,
)
fault(
    "reducing everything with keepdims gives no row if a regular dimension is empty",
    REDUCERS,
    lambda call: (
        call.options.get("axis", 0) is None
        and has(r"\* 0 \* ")(call)
        and isinstance(call.result, ak.Array)
        and not len(call.result)
    ),
    corrections.with_empty_lists,
)
fault(
    "an index with missing values fails if there is no list to take from",
    "getitem",
    lambda call: (
        (call.is_broken or call.error.startswith("ValueError: index out of range"))
        and any(isinstance(x, list) and None in x for x in index_items(call))
    ),
    corrections.missing_index_of_nothing,
)
fault(
    "Boolean indices are broadcast before they become positions",
    "getitem",
    _boolean_beside_another_array,
    corrections.positions_first,
)
fault(
    "an integer beside an empty index is not checked",
    "getitem",
    lambda call: not call.error and call.has_number and any(map(corrections.is_empty_index, index_items(call))),
    corrections.checked_integers,
)
fault(
    "the maximum of no Booleans is true",
    "max nanmax",
    lambda call: (
        re.fullmatch(r"[^{(]*bool\]*", call.types)
        and not (call.error or call.options.get("initial") or ak.any(call.args[0]))
        and ak.any([call.result])
    ),
    lambda call: ak.zeros_like(call.result) if isinstance(call.result, ak.Array) else np.False_,
)
fault(
    "a number does not broadcast into a regular list",
    "zip broadcast_arrays isclose",
    lambda call: "cannot broadcast" in call.error and call.has_number and has(r"\* .*\d \* ")(call),
    corrections.with_irregular_lists,
)
fault(
    "the type of a flattened union depends on which alternatives occur",
    "flatten ravel",
    lambda call: (
        not call.error and has("union")(call) and (call.name == "ravel" or call.options.get("axis", 1) is None)
    ),
    corrections.retyped,
)
fault(
    "it refuses a union only if there are items in it",
    f"sort argsort {REDUCERS}",
    lambda call: has("union")(call) and not call.error,
    corrections.refused_by_type,
)
fault(
    "a real `initial` for integers breaks the call of its kernel",
    "min max nanmin nanmax",
    lambda call: call.error.startswith("ArgumentError"),
    corrections.whole_initial,
)
fault(
    "padding makes no option in some layouts, if every list is long enough",
    "pad_none",
    lambda call: not call.error and not call.options.get("clip"),
    corrections.retyped,
)
fault(
    "sorting moves missing lists, or does not count the lists that lack an item",
    "sort argsort",
    lambda call: not call.error,
    corrections.sort,
)
