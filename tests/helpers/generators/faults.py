"""Finds the right answer of a step, also where eager Awkward has a fault."""

import ast
import operator
import re

import awkward as ak
import numpy as np
from awkward import contents, index

from distrag.trace.tree import leaves
from tests.helpers.generators.known_faults import KNOWN


class NoAnswer(BaseException):
    """Eager Awkward cannot be trusted with a call, and there is no correction. No `except Exception` takes this."""


class EagerCall:
    """One call of a step, and what eager Awkward gives or raises for it."""

    def __init__(self, function, args, options):
        self.function, self.name, self.args, self.options = function, function.__name__, args, options
        self.arrays = [x for x in leaves((args, options)) if isinstance(x, ak.Array)]
        self.has_number = any(isinstance(x, (int, float, np.generic)) for x in leaves(args))
        self.types = "\n".join(str(array.type) for array in self.arrays)
        try:
            self.result, self.error = function(*args, **options), ""
        except Exception as error:
            self.result, self.error = error, f"{type(error).__name__}: {error}"
        self.is_broken = is_broken(self.result)


def is_broken(result):
    """Whether eager Awkward has plainly failed: with an array that cannot be read, or inside its own code."""
    if isinstance(result, ak.Array):
        return bool(ak.validity_error(result) or re.search(r"\?(char|byte)\b", str(result.type)))
    if isinstance(result, AttributeError):
        return "has no attribute" in str(result)
    return isinstance(result, (AssertionError, UnboundLocalError))


def is_overtaken(program, error):
    """Whether the types refuse the last step, which eager Awkward left early for an error in the data."""
    parts = [x for x in ast.walk(ast.parse(program.steps[-1])) if isinstance(x, (ast.Call, ast.Subscript))]
    return (
        len(parts) > 1
        and isinstance(program.wanted[-1], Exception)
        and isinstance(error, Exception)
        and "##" in "".join([str(error), *getattr(error, "__notes__", ())])
    )


def corrected(steps, known, plainly=False):
    """The last step's right result or error, and the faults that may have shown. It may raise `NoAnswer`."""
    suspects = []

    def answer(function, /, *args, **options):
        call = EagerCall(function, *_plain((args, options)) if plainly else (args, options))
        result = call.result
        for fault in KNOWN:
            if call.name in (fault.names or [call.name]) and fault.shows_in(call):
                suspects.append(fault.description)
                result = _correction(fault, call)
                break
        if is_broken(result):
            raise NoAnswer("it gives an invalid layout, or fails inside its own code")
        if isinstance(result, Exception):
            raise result
        return result

    return _run(steps, known, answer), suspects


def _correction(fault, call):
    if fault.correction is None:
        raise NoAnswer(fault.description)
    try:
        return fault.correction(call)
    except Exception as error:
        raise NoAnswer(fault.description) from error


def on_plain_layouts(steps, known):
    """Eager Awkward's own result or error, if every call is given the plainest layouts."""
    return _run(steps, known, lambda function, /, *args, **options: function(*_plain(args), **_plain(options)))


class _Intercept(ast.NodeTransformer):
    """Sends every call and subscript through the function `call`."""

    def visit_Call(self, node):
        self.generic_visit(node)
        return ast.Call(ast.Name("call", ast.Load()), [node.func, *node.args], node.keywords)

    def visit_Subscript(self, node):
        self.generic_visit(node)
        where = ast.Subscript(ast.Name("where", ast.Load()), node.slice, ast.Load())
        return ast.Call(ast.Name("call", ast.Load()), [ast.Name("getitem", ast.Load()), node.value, where], [])


def _run(steps, inputs, call):
    known = {"ak": ak, "np": np, "call": call, "getitem": operator.getitem, "where": np.s_, **inputs}
    try:
        for k, step in enumerate(steps):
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
