"""A correction's tree as an expression.

The tree is lowered a level at a time: all the nodes that a value can reach at that level, and an index that says
which one it did reach. Nodes of one kind share their code and differ in table entries, so the source grows with
the number of kinds, not of bins.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.expr import Expr, Unsupported
from distrag.compiler.ir.values import Failure, Lst, Scope
from distrag.trace.libraries.corrections import formulas
from distrag.trace.libraries.corrections.axes import bin_of
from distrag.trace.libraries.corrections.correctionlib_adapter import reals
from distrag.trace.libraries.corrections.formulas import REAL
from distrag.trace.libraries.corrections.hashing import hashed
from distrag.trace.libraries.corrections.tables import by_kind, entry, runs
from distrag.trace.libraries.models import lwtnn
from distrag.trace.ops.strings import place_among
from distrag.trace.table import Operation

# A number, a string that is known while tracing, or a string from a column.
Input = Expr | str | Lst
_FLOW_RULES = ("clamp", "error", "wrap")


def failure(kind: type[Exception], name: str, problem: str, details: str = "") -> Failure:
    """Only `details` may have fields to fill in: the rest holds the user's names."""
    return Failure(kind, f"correction {name!r}: {problem}".replace("{", "{{").replace("}", "}}") + details)


def _flow(node: Any) -> str:
    return node["flow"] if node["flow"] in _FLOW_RULES else "default"


def _axes(node: Any) -> list[tuple[str, Any]]:
    if node["nodetype"] == "binning":
        return [(node["input"], node["edges"])]
    return list(zip(node["inputs"], node["edges"], strict=False))


def _rounded(x: Expr) -> Expr:
    """Halves go away from zero."""
    whole = s.apply("trunc", x)
    away = s.add(whole, s.apply("copysign", s.const(1, REAL), x))
    return s.cast(s.select(s.le(s.const(0.5, REAL), s.apply("absolute", s.sub(x, whole))), away, whole), s.INDEX)


@dataclass(frozen=True)
class Lowering:
    """One correction, at the place in the loops and branches where some of its nodes are reached."""

    op: Operation
    scope: Scope
    correction: Mapping[str, Any]
    inputs: Mapping[str, Input]

    def value(self) -> Expr:
        return self._any([self.correction["data"]], s.ZERO)

    def _any(self, nodes: Sequence[Any], which: Expr) -> Expr:
        """The value of `nodes[which]`."""

        def alike(members: list[int], place: Expr, chosen: Expr) -> Expr:
            return replace(self, scope=self.scope.when(chosen))._alike([nodes[k] for k in members], place)

        return by_kind(map(self._kind, nodes), which, alike) if nodes else s.const(0, REAL)

    def _kind(self, node: Any) -> object:
        """Equal for nodes that can share their code."""
        if not isinstance(node, dict):
            return None
        name = node["nodetype"]
        if name in ("formula", "formularef"):
            parsed, variables, parameters = self._formula(node)
            return parsed.shape, *variables, len(parameters)
        if name in ("binning", "multibinning"):
            return name, _flow(node), *[(variable, type(edges)) for variable, edges in _axes(node)]
        if name in ("category", "transform"):
            return name, node["input"]
        if name == "hashprng":
            return name, node["distribution"], *node["inputs"]
        if name == "lwtnn":
            return name, id(node)
        raise Unsupported(f"its {name} node is not fused")

    def _alike(self, nodes: Sequence[Any], which: Expr) -> Expr:
        if not isinstance(nodes[0], dict):
            return entry(reals(nodes), which, "number")
        name = nodes[0]["nodetype"]
        if name == "category":
            return self._categories(nodes, which)
        if name == "hashprng":
            return hashed(nodes[0]["distribution"], [self._number(variable) for variable in nodes[0]["inputs"]])
        if name == "lwtnn":
            found = lwtnn.outputs(nodes[0]["opaque"], self._number)
            return replace(self, inputs=found)._formulas([nodes[0]["finalizer"]], s.ZERO)
        if name == "transform":
            return self._transforms(nodes, which)
        return self._binnings(nodes, which) if name in ("binning", "multibinning") else self._formulas(nodes, which)

    def _number(self, variable: str) -> Expr:
        x = self.inputs[variable]
        assert isinstance(x, Expr), "correctionlib refuses to load a file that computes with a string"
        return x

    def _require(self, condition: Expr, kind: type[Exception], problem: str, key: Expr | None = None) -> Lowering:
        """The nodes below are reached only where the condition holds."""
        raised = failure(kind, self.correction["name"], problem, "" if key is None else " {0}")
        self.scope.require(condition, raised, key or s.ZERO)
        return replace(self, scope=self.scope.when(condition))

    def _formula(self, node: Any) -> tuple[formulas.Parsed, list[str], list[Any]]:
        formula = node if node["nodetype"] == "formula" else self.correction["generic_formulas"][node["index"]]
        variables, parameters = formula["variables"], node.get("parameters") or []
        return formulas.parse(formula["expression"], len(variables), len(parameters)), variables, parameters

    def _formulas(self, nodes: Sequence[Any], which: Expr) -> Expr:
        parsed, variables, parameters = zip(*map(self._formula, nodes), strict=True)
        given = reals([text for row in parameters for text in row]).reshape(len(nodes), len(parameters[0]))
        numbers = np.hstack([given, np.array([each.literals for each in parsed], REAL)])
        return formulas.evaluate(parsed[0].shape, [self._number(name) for name in variables[0]], numbers, which)

    def _transforms(self, nodes: Sequence[Any], which: Expr) -> Expr:
        variable = nodes[0]["input"]
        x = self._any([node["rule"] for node in nodes], which)
        inputs = {**self.inputs, variable: x if self._number(variable).dtype == REAL else _rounded(x)}
        return replace(self, inputs=inputs)._any([node["content"] for node in nodes], which)

    def _binnings(self, nodes: Sequence[Any], which: Expr) -> Expr:
        flow, is_single = _flow(nodes[0]), nodes[0]["nodetype"] == "binning"
        inner, index, beyond, has_uniform = self, s.ZERO, s.FALSE, False
        for axes in zip(*map(_axes, nodes), strict=True):
            variable, edges = axes[0]
            found = bin_of([edges for _, edges in axes], which, flow, self._number(variable))
            if flow == "default":
                beyond = s.either(beyond, found.outside)
            else:
                live = replace(inner, scope=inner.scope.when(s.negate(beyond)))
                live._require(s.negate(found.outside), RuntimeError, f"the input {variable!r} is outside the binning")
                inner = replace(inner, scope=inner.scope.when(s.either(beyond, s.negate(found.outside))))
            if isinstance(edges, dict):
                beyond, has_uniform = s.either(beyond, s.eq(found.number, found.total)), True
            index = s.add(s.mul(index, found.total), found.number)
        # What correctionlib makes of NaN on a uniform axis: the first bin, or in some multibinnings an error.
        if has_uniform and is_single:
            index = s.greatest(index, 0)
        elif has_uniform:
            inner = inner._require(s.either(beyond, s.le(0, index)), IndexError, "an input of a multibinning is NaN")

        children: list[Any] = []
        starts, lasts = [], []
        for node in nodes:
            starts.append(len(children))
            children += node["content"]
            if flow == "default" or (has_uniform and is_single):
                # Without a default, correctionlib gives zero for a value that rounds up to the upper edge.
                children.append(node["flow"] if flow == "default" else 0)
            lasts.append(len(children) - 1)
        child = s.select(beyond, entry(lasts, which, "last"), s.add(entry(starts, which, "first"), index))
        return inner._any(children, child)

    def _categories(self, nodes: Sequence[Any], which: Expr) -> Expr:
        variable = nodes[0]["input"]
        x = self.inputs[variable]
        # Of two equal keys the first counts.
        contents = [{item["key"]: item["value"] for item in node["content"][::-1]} for node in nodes]
        if isinstance(x, str):  # the other keys' nodes cannot be reached, so they are not lowered
            children = [content.get(x, node.get("default")) for content, node in zip(contents, nodes, strict=True)]
            child, problem, shown = which, f"the input {variable!r} has no category {x!r}", None
        elif isinstance(x, Lst):
            labels = {label: k for k, label in enumerate(sorted({key for content in contents for key in content}))}
            coded = [{labels[key]: value for key, value in content.items()} for content in contents]
            code = place_among(self.op, self.scope, list(labels), x, absent=s.const(-1))
            children, child = _by_key(nodes, coded, which, code)
            problem, shown = f"the input {variable!r} has a string that is none of its categories", None
        else:
            children, child = _by_key(nodes, contents, which, x)
            problem, shown = f"the input {variable!r} has no category", x
        present = np.array([each is not None for each in children])
        if present.all():
            return self._any(children, child)
        place = entry(np.where(present, np.cumsum(present) - 1, -1), child, "category")
        inner = self._require(s.le(0, place), IndexError, problem, shown)
        return inner._any([each for each in children if each is not None], place)


def _by_key(nodes: Sequence[Any], contents: Sequence[dict[int, Any]], which: Expr, x: Expr) -> tuple[list[Any], Expr]:
    """The children of categories with integer keys, and the index of the one for `x`. No default is None."""
    children: list[Any] = []
    starts, keys = [], [sorted(content) for content in contents]
    for node, content, ordered in zip(nodes, contents, keys, strict=True):
        starts.append(len(children))
        children += [node.get("default"), *[content[key] for key in ordered]]
    listed, start, length = runs(keys, which)
    table = s.data(np.array(listed, np.int64))
    rank = s.search(table, start, s.add(start, length), x)
    matches = s.eq(s.lookup(table, s.add(start, s.sub(rank, 1))), x)
    return children, s.add(entry(starts, which, "first"), s.select(matches, rank, 0))
