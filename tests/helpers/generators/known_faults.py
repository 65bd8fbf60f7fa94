"""Each fault of eager Awkward on valid input that random programs have met, and the calls in which it shows."""

import re

import awkward as ak
import numpy as np

from tests.helpers.generators.corrections import has_one_right_choice

# (what goes wrong, names of the functions or none for all, test of a `faults.Call`)
KNOWN = []


def fault(description, names, test):
    KNOWN.append((description, names.split(), test))


def has(pattern):
    """Whether the type of some array among the arguments matches."""
    return lambda call: re.search(pattern, call.types)


REDUCERS = """sum prod count count_nonzero any all min max argmin argmax ptp mean var std moment covar corr linear_fit
softmax nansum nanprod nanmin nanmax nanargmin nanargmax nanmean nanvar nanstd"""


def _index_items(call):
    return call.args[1] if isinstance(call.args[1], tuple) else call.args[1:]


def _boolean_beside_another_array(call):
    arrays = [ak.Array(x) for x in _index_items(call) if isinstance(x, (list, np.ndarray, ak.Array))]
    return len(arrays) > 1 and any("bool" in str(x.type) for x in arrays)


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


fault(
    "an empty regular dimension takes the size of another, or the array's length, with it",
    "",
    lambda call: isinstance(call.result, ak.Array) and re.match(r"0 \* (.*[ \[])?0 \* ", str(call.result.type)),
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
)
fault(
    "a negative axis combines items of different rows, if a union's alternatives differ in depth",
    "combinations argcombinations",
    lambda call: (
        call.options.get("axis", 1) < 0 and has("union")(call) and len(set(call.arrays[0].layout.minmax_depth)) > 1
    ),
)
fault(
    "an integer beside an empty index is not checked",
    "getitem",
    lambda call: (
        not call.error
        and call.has_number
        and any(isinstance(x, (list, np.ndarray)) and not len(x) for x in _index_items(call))
    ),
)
fault(
    "the maximum of no Booleans is true",
    "max nanmax",
    lambda call: has("bool")(call) and not call.error and not ak.any(call.args[0]) and ak.any([call.result]),
)
fault("which parameters it keeps depends on the layout", "linear_fit", has("parameters"))
fault("run_lengths shortens a union's alternatives without moving its index", "run_lengths", has("union"))
fault("reducers take strings for lists of bytes, and read past their ends", REDUCERS, has("string|bytes"))
fault(
    "a number does not broadcast into a regular list",
    "zip broadcast_arrays isclose",
    lambda call: "cannot broadcast" in call.error and call.has_number and has(r"\* .*\d \* ")(call),
)
fault(
    "the type of a flattened union depends on which alternatives occur",
    "flatten ravel",
    lambda call: has("union")(call) and (call.name == "ravel" or call.options.get("axis", 1) is None),
)
fault(
    "a negative axis pads or numbers a record's field as if it were a list",
    "pad_none local_index combinations argcombinations",
    lambda call: call.options.get("axis", -1) < 0 and "the axis is deeper" in call.fallback,
)
fault(
    "it loses track of the lists in records",
    "drop_none",
    lambda call: re.search("offsets|pop from empty", call.error) and has("[({]")(call),
)
fault(
    "it refuses a union only if there are items in it",
    f"sort argsort {REDUCERS}",
    lambda call: has("union")(call) and not call.error,
)
fault(
    "a real `initial` for integers breaks the call of its kernel",
    "min max nanmin nanmax",
    lambda call: call.error.startswith("ArgumentError"),
)
fault("Boolean indices are broadcast before they become positions", "getitem", _boolean_beside_another_array)
fault(
    "where reads the values and lists beneath missing ones",
    "where",
    lambda call: _masks_above_the_leaves(call) and not has_one_right_choice(call.args),
)
fault("digitize reads the values beneath missing ones", "digitize", has(r"\?|option"))
fault("run_lengths drops missing items without moving the offsets", "run_lengths", has(r"\* .*\* (\?|option)"))
