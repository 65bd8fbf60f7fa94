"""The faults of eager Awkward on valid input. They are consulted only after distrag has given another answer."""

import ast
import operator
import re

import awkward as ak
import numpy as np
from awkward import contents, index

from distrag.trace.tree import leaves
from tests.helpers.generators.corrections import CORRECTED, corrected
from tests.helpers.generators.known_faults import KNOWN


class Call:
    """One eager call of a program, with its result or error, and why distrag did not fuse the program."""

    def __init__(self, function, args, options, result, fallback):
        self.name, self.args, self.options, self.result = function.__name__, args, options, result
        self.fallback = fallback or ""
        self.arrays = [x for x in leaves((args, options)) if isinstance(x, ak.Array)]
        self.has_number = any(isinstance(x, (int, float, np.generic)) for x in leaves(args))
        self.types = "\n".join(str(array.type) for array in self.arrays)
        self.error = f"{type(result).__name__}: {result}" if isinstance(result, Exception) else ""


def in_result(result):
    if isinstance(result, ak.Array) and ak.validity_error(result):
        return "it gives an invalid layout"
    if isinstance(result, ak.Array) and re.search(r"\?(char|byte)\b", str(result.type)):
        return "it makes letters that may be missing, which it cannot read back"
    if isinstance(result, (AssertionError, UnboundLocalError)) or "has no attribute" in str(
        result if isinstance(result, AttributeError) else ""
    ):
        return "it fails inside its own code"
    return None


def is_overtaken(program, error):
    """Whether the types refuse the last step, which eager Awkward left early for an error in the data."""
    parts = [x for x in ast.walk(ast.parse(program.steps[-1])) if isinstance(x, (ast.Call, ast.Subscript))]
    return (
        len(parts) > 1
        and isinstance(program.wanted[-1], Exception)
        and isinstance(error, Exception)
        and "##" in "".join([str(error), *getattr(error, "__notes__", ())])
    )


def in_program(program, inputs, fallback, agrees):
    """`agrees` tells whether distrag gave a certain result."""
    calls = []

    def recorded(function, /, *args, **options):
        try:
            result = function(*args, **options)
        except Exception as error:
            calls.append(Call(function, args, options, error, fallback))
            raise
        calls.append(Call(function, args, options, result, fallback))
        return result

    def on_plain_layouts(function, /, *args, **options):
        return function(*_plain(args), **_plain(options))

    def corrected_on_plain_layouts(function, /, *args, **options):
        return corrected(function, *_plain(args), **_plain(options))

    if agrees(_run(program, inputs, on_plain_layouts)):
        return "its answer depends on the layout, and distrag gives the one for the plainest"
    _run(program, inputs, recorded)
    suspects = [CORRECTED[call.name][0] for call in calls if call.name in CORRECTED]
    if suspects and any(agrees(_run(program, inputs, how)) for how in (corrected, corrected_on_plain_layouts)):
        return suspects[0]
    for call in calls:
        if found := in_result(call.result) or next(
            (text for text, names, test in KNOWN if call.name in (names or [call.name]) and test(call)), None
        ):
            return found
    return None


class _Intercept(ast.NodeTransformer):
    """Sends every call and subscript through the function `call`."""

    def visit_Call(self, node):
        self.generic_visit(node)
        return ast.Call(ast.Name("call", ast.Load()), [node.func, *node.args], node.keywords)

    def visit_Subscript(self, node):
        self.generic_visit(node)
        where = ast.Subscript(ast.Name("where", ast.Load()), node.slice, ast.Load())
        return ast.Call(ast.Name("call", ast.Load()), [ast.Name("getitem", ast.Load()), node.value, where], [])


def _run(program, inputs, call):
    known = {"ak": ak, "np": np, "call": call, "getitem": operator.getitem, "where": np.s_, **inputs}
    try:
        for k, step in enumerate(program.steps):
            tree = ast.fix_missing_locations(_Intercept().visit(ast.parse(step, mode="eval")))
            known[f"v{k}"] = result = eval(compile(tree, "", "eval"), known)
    except Exception as error:
        return error
    return result


def _plain(x):
    if isinstance(x, (list, tuple)):
        return type(x)(map(_plain, x))
    if isinstance(x, dict):
        return {key: _plain(item) for key, item in x.items()}
    return ak.Array(_plain_layout(x.layout)) if isinstance(x, ak.Array) else x


def _plain_layout(layout):
    """The same values and type in 64-bit offsets and indexed options, with no item that is not reached."""
    options = {"parameters": layout.parameters or None}
    if layout.is_option:
        there = np.asarray(layout.mask_as_bool(True))
        places = index.Index64(np.where(there, np.cumsum(there) - 1, -1))
        return contents.IndexedOptionArray(places, _plain_layout(layout.project()), **options)
    if layout.is_indexed:
        return _plain_layout(layout.project())
    if layout.is_numpy and layout.inner_shape:
        return _plain_layout(layout.to_RegularArray())
    if layout.is_regular:
        content = _plain_layout(layout.content[: layout.size * layout.length])
        return contents.RegularArray(content, layout.size, layout.length, **options)
    if layout.is_list:
        layout = layout.to_ListOffsetArray64(True)
        return contents.ListOffsetArray(layout.offsets, _plain_layout(layout.content[: layout.offsets[-1]]), **options)
    layout = layout.to_packed()
    if layout.is_record or layout.is_union:
        return layout.copy(contents=[_plain_layout(content) for content in layout.contents])
    return layout
