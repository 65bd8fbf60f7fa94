"""Calls a function once, on stand-ins for its arrays, and gives all that outlives the call its value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import awkward as ak
import numpy as np

from distrag.runtime.containers import buffers_in_reach, items_of, replace_inside
from distrag.trace.deferred.recording import Recording
from distrag.trace.standins.awkward_adapter import DeferredArray
from distrag.trace.standins.base import suspended


def call_deferred(
    recording: Recording,
    function: Callable[..., Any],
    arguments: Any,
    arrays: Sequence[ak.Array],
    on_return: Callable[[Any], None] | None = None,
    writes_back: bool = True,
) -> Any:
    """`arguments` are the positional and the named ones, and `arrays` those in them.

    `on_return` sees the result while it is still deferred. Unless the call `writes_back`, the caller's arrays do not
    get the fields that were assigned to them, which so need not be computed."""
    is_complete, result = False, None
    try:
        buffers = buffers_in_reach(function) if recording.backend == "cpu" else []
        if arrays is arguments[0]:  # as in most calls, there is nothing else
            args, kwargs, arguments = tuple(map(recording.argument, arrays)), {}, None
        else:
            stand_ins = {id(array): recording.argument(array) for array in arrays}
            buffers += [item for item in items_of(arguments) if type(item) is np.ndarray]
            args, kwargs = arguments = replace_inside(arguments, stand_ins, in_objects=False)
            del stand_ins
        if buffers:
            recording.watch_if_shared(buffers)
        try:
            result = recording.run(function, args, kwargs)
        except Exception as later:
            # What the function has done so far stays done. An earlier error in the data would have come first.
            assigned = [x._operand() for _, x, _ in recording.operands.arguments.values()]
            try:
                recording.finish(assigned, checked=[x._node for x in recording.stand_ins()])
            except Exception as earlier:
                if earlier.__context__ is later:
                    earlier.__context__ = None  # eager Awkward would not have come as far as the later one
                raise
            is_complete = True
            raise
        if not writes_back:
            args, kwargs, arguments = (), {}, None
            recording.drop_arguments()
        if on_return is not None:
            with suspended():
                on_return(result)
        recording.finish([x._operand() for x in recording.stand_ins()])
        is_complete = True
    finally:
        with suspended():
            result = _hand_back(recording, function, result, arguments, is_complete)
    return result


def _hand_back(recording: Recording, function: Any, result: Any, arguments: Any, is_complete: bool) -> Any:
    replacements: dict[int, Any] = {}
    for array, stand_in, given in recording.operands.arguments.values():
        replacements[id(stand_in)] = array
        stand_in._write_back(array, given)
    finished = [x for x in recording.stand_ins() if x._node.has_value]
    # An array's stand-in turns into the array. One for a NumPy value cannot, so it is looked for.
    others = [x for x in finished if not isinstance(x, DeferredArray)]
    recording.close(is_complete)
    for stand_in in finished:
        stand_in._end()
    replacements.update({id(x): x._real() for x in others})
    if others or arguments:
        replace_inside((arguments, getattr(function, "__self__", None) if others else None), replacements, bool(others))
    return replace_inside(result, replacements, in_objects=bool(others))
