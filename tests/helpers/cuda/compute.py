"""The stand-in's cuda.compute. An algorithm is its own serialised form: its name, and its order or its source."""

import ctypes
from functools import partial
from types import SimpleNamespace

import numpy as np

from tests.helpers.cuda.modules import Launched, built, launched, macros_of

# As in the library, a segment starts from one of its items, and these come in no promised order.
_REDUCE = """
EXPORTED void reduce(void* state, i64 count, u64 starts, u64 stops, Totals* empty, Totals* totals) {
  for (i64 k = 0; k < count; ++k, ++starts, ++stops) {
    u64 start, stop;
    edge(state, &starts, &start), edge(state, &stops, &stop);
    Totals total, one;
    for (u64 at = stop; at-- > start;) {
      item(state, &at, at == stop - 1 ? &total : &one);
      if (at < stop - 1) combine(&total, &one, &total);
    }
    if (start < stop) combine(&total, empty, totals + k); else totals[k] = *empty;
  }
}
"""


def _view(array):
    return np.asarray(SimpleNamespace(__array_interface__=array.__cuda_array_interface__))


def _segmented_reduce(source, d_in, d_out, start_offsets_in, end_offsets_in, op, h_init, num_segments, **_):
    assert d_in.op.state == start_offsets_in.op.state == end_offsets_in.op.state and d_in.counter == 0
    numbers = num_segments, start_offsets_in.counter, end_offsets_in.counter, h_init.ctypes.data, d_out.data.ptr
    built(source, _REDUCE).reduce(d_in.op.state, *map(ctypes.c_int64, numbers))


def _radix_sort(_, d_in_keys, d_out_keys, d_in_values, d_out_values, num_items, stream):
    order = np.argsort(_view(d_in_keys)[:num_items], kind="stable")
    _view(d_out_keys)[:], _view(d_out_values)[:] = _view(d_in_keys)[order], _view(d_in_values)[order]


def _unique_by_key(_, d_in_keys, d_in_items, d_out_keys, d_out_items, d_out_num_selected, op, num_items, stream):
    keys = _view(d_in_keys)[:num_items]
    firsts = np.flatnonzero(np.r_[True, keys[1:] != keys[:-1]])
    _view(d_out_keys)[: len(firsts)], _view(d_out_items)[: len(firsts)] = keys[firsts], _view(d_in_items)[firsts]
    _view(d_out_num_selected)[0] = len(firsts)


def _segmented_sort(order, start_offsets_in, end_offsets_in, num_items, num_segments, stream, **arrays):
    starts, stops, keys = _view(start_offsets_in), _view(end_offsets_in), _view(arrays["d_in_keys"])
    assert len(starts) == num_segments and starts[0] == 0 and stops[-1] == num_items and not np.isnan(keys).any()
    ranks = np.unique(keys, return_inverse=True)[1] * (1 if order == "ascending" else -1)
    places = np.lexsort([ranks, np.repeat(np.arange(num_segments), stops - starts)])
    for kind in ("keys", "values"):
        if arrays[f"d_in_{kind}"]:
            _view(arrays[f"d_out_{kind}"])[:] = _view(arrays[f"d_in_{kind}"])[places]


_ALGORITHMS = {each.__name__[1:]: each for each in (_segmented_reduce, _radix_sort, _unique_by_key, _segmented_sort)}


def _make(name, op=None, order="", **_):
    return f"{name} {order}".encode() + getattr(op, "ltoir", b"\0")


def _deserialize(serialized):
    name, source = serialized.split(b"\0")[0].decode().split(" ", 1)

    def launch(**arguments):
        scratch, needed = arguments.pop("temp_storage"), 1 + arguments.get("num_items", 0) // 64
        if scratch is None:
            return needed
        assert scratch.nbytes >= needed
        launched.append(Launched(name, macros_of(source)))
        return _ALGORITHMS[name](source, **arguments)

    return launch


compute = SimpleNamespace(
    CountingIterator=int,
    TransformIterator=lambda counter, op, value_type: SimpleNamespace(counter=counter, op=op),
    OpKind=SimpleNamespace(EQUAL_TO="equal to"),
    SortOrder=SimpleNamespace(ASCENDING="ascending", DESCENDING="descending"),
    types=SimpleNamespace(from_numpy_dtype=np.dtype),
    serialize=bytes,
    deserialize=_deserialize,
    **{f"make_{name}": partial(_make, name) for name in _ALGORITHMS},
)
