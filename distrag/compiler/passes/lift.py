"""Cuts a program into launches.

A loop that depends on no row runs over the partition. Each such loop becomes a statement of a launch, and
its value an array that later stages read. Statements of one stage over the same rows share a kernel.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from distrag.compiler.ir import loops
from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.assumptions import WRONG_ASSUMPTION, decided, decided_steps
from distrag.compiler.ir.evaluate import runs_on_host
from distrag.compiler.ir.expr import Detached, Expr, node, rewriter, walk, workspace
from distrag.compiler.ir.loops import FIRST_LEVEL, NOTHING_TO_DO, Guard, Loop
from distrag.compiler.ir.ops import Trait, having
from distrag.compiler.ir.values import Check, Failure
from distrag.compiler.launch import Launch
from distrag.compiler.passes.large_launches import View, constant_length, with_joined_results, worth_joining
from distrag.compiler.passes.share import share
from distrag.compiler.passes.tidy import alike_lists
from distrag.compiler.program import Allocation, HostCall, HostCheck, Primitive, Program, Stage

# Partition-wide sums keep float64, and atomic updates need whole words.
_CELL_TYPES = {"b": "int64", "i": "int64", "u": "uint64", "f": "float64"}
_LIFTED = having(Trait.LIFTED)
_ROW = s.var(FIRST_LEVEL)
_CELL_KINDS = {"logical_or": "maximum", "logical_and": "minimum"}
# Each is given every program that is made.
observers: list[Callable[[Program], None]] = []


def compile_program(
    outputs: Sequence[Expr], checks: Sequence[Check], calls: Mapping[tuple[int, ...], Sequence[Expr]]
) -> Program:
    """`calls` gives, for the sources that each outside call makes, the values that it takes."""
    # An outside call must not be given values that rest on an assumption which is still to be checked.
    program = _lifted(outputs, checks, calls, assumes=not calls)
    if WRONG_ASSUMPTION in program.failures.values():
        program.general = _GeneralProgram(outputs, checks)
    return program


class _GeneralProgram:
    """Makes the program that assumes nothing, on first need. It can be pickled."""

    def __init__(self, outputs: Sequence[Expr], checks: Sequence[Check]) -> None:
        checks = [check for check in checks if check.failure != WRONG_ASSUMPTION]
        nests = [loops.yields(check.steps, *check.details) for check in checks]
        self._parts = Detached(*[[decided(expr, False) for expr in group] for group in (outputs, nests)])
        self._labels = [(check.order, check.failure) for check in checks]
        self._program: Program | None = None

    def __call__(self) -> Program:
        if self._program is None:
            with workspace():
                outputs, nests = self._parts.attached()
                checks = []
                for label, statement in zip(self._labels, nests, strict=True):
                    steps, last = loops.unnest(statement, FIRST_LEVEL)
                    if last is not NOTHING_TO_DO:
                        checks.append(Check(*label, steps, (last.args[0], last.args[1])))
                self._program = _lifted(outputs, checks, {}, assumes=False)
        return self._program


def _lifted(
    outputs: Sequence[Expr], checks: Sequence[Check], calls: Mapping[tuple[int, ...], Sequence[Expr]], assumes: bool
) -> Program:
    lifter = _Lifter(assumes)
    for sources in sorted(calls):
        lifter.add_call(sources, calls[sources])
    for check in sorted(checks, key=lambda check: check.order):
        steps = decided_steps(check.steps, assumes)
        if steps == check.steps or Guard(s.FALSE) not in steps:
            lifter.add_check(check._replace(steps=steps))
    lifted = tuple(lifter.for_host(output) for output in outputs)
    program = Program(lifter.finish(), lifted, lifter.failures)
    for observer in observers:
        observer(program)
    return program


def accumulated(kind: str, length: Expr, nests: Sequence[Expr], dtype: str, index: Expr) -> Expr:
    """One cell of a partition-wide fold into `length` cells, from nests that yield (index, value)."""
    wide = _CELL_TYPES[dtype[0]]

    def widen(last: Expr) -> Expr:
        return node("yield", "void", (last.args[0], s.cast(last.args[1], wide)))

    cell_kind = _CELL_KINDS.get(kind, kind)
    value = s.load(loops.scatter(cell_kind, wide, length, [loops.retarget(n, widen) for n in nests]), index, length)
    if cell_kind in ("minimum", "maximum") and not s.is_float(dtype):
        value = s.apply(cell_kind, value, s.const(s.identity(kind, dtype), wide))
    return s.cast(value, dtype)


class _Lifter:
    """Collects the stages of one program. It replaces each partition-wide node by a load of an earlier result."""

    def __init__(self, assumes: bool) -> None:
        self.assumes = assumes
        self.stages: defaultdict[int, Stage] = defaultdict(Stage)
        self.statements: defaultdict[tuple[int, Expr], list[Expr]] = defaultdict(list)
        self.call_stages: dict[int, int] = {}
        self.ready: dict[Expr, int] = {}
        self.results: dict[Expr, Expr] = {}
        # For a result that holds one value of each row, and for a row's load from its scan: the rows, and that value.
        self.row_values: dict[Expr, tuple[Expr, Expr]] = {}
        self.totals: dict[Expr, tuple[Expr, Expr]] = {}
        self.numbers = itertools.count()
        self.checked: set[object] = set()
        self.failures: dict[int, Failure] = {}
        self.searched: set[Expr] = set()
        self.ops_met: set[str] = set()
        self.without_ranks = rewriter(lambda expr: expr.args[0] if expr.op == "rank" else expr)
        self.rewrite = rewriter(self._lift)

    def lift(self, expr: Expr) -> Expr:
        # Most programs have no "assumed" and no "rank", and a search is quicker than a rewriting.
        self.ops_met.update(part.op for part in walk([expr], self.searched))
        expr = decided(expr, self.assumes) if "assumed" in self.ops_met else expr
        return self.rewrite(self.without_ranks(expr) if "rank" in self.ops_met else expr)

    def stage_of(self, expr: Expr) -> int:
        """The first stage at which a lifted expression can be evaluated."""
        stage = self.ready.get(expr)
        if stage is None:
            if expr.op in ("column", "extent"):
                stage = self.call_stages.get(expr.attr[0], -1) + 1
            else:
                stage = max([self.stage_of(arg) for arg in expr.args], default=0)
            self.ready[expr] = stage
        return stage

    def for_host(self, expr: Expr) -> Expr:
        """The closed expression in a form that the host can evaluate."""
        expr = self.lift(expr)
        if runs_on_host(expr):
            return expr
        cell = loops.scatter("set", expr.dtype, s.ONE, [loops.yields((), s.ZERO, expr)])
        return self.lift(s.load(cell, s.ZERO, s.ONE))

    def add_call(self, sources: tuple[int, ...], operands: Sequence[Expr]) -> None:
        lifted = tuple(self.for_host(operand) for operand in operands)
        # Calls keep their order, and follow every call that they may read directly.
        stage = max([*map(self.stage_of, lifted), *self.call_stages.values()], default=0)
        self.call_stages.update(dict.fromkeys(sources, stage))
        self.stages[stage].calls.append(HostCall(sources[0], lifted))

    def add_check(self, check: Check) -> None:
        if (check.steps, check.failure) in self.checked:
            return
        self.checked.add((check.steps, check.failure))
        number = len(self.failures) + 1
        self.failures[number] = check.failure
        if all(isinstance(step, Guard) for step in check.steps):
            failed = self.for_host(s.both(*[step.condition for step in check.steps if isinstance(step, Guard)]))
            details = tuple(self.for_host(detail) for detail in check.details)
            stage = max(map(self.stage_of, (failed, *details)))
            self.stages[stage].checks.append(HostCheck(number, failed, details))
            self.stages[stage].first_check = min(self.stages[stage].first_check, number)
            return
        fail = node("fail", "void", (s.param(number, role="check"), *check.details))
        statement = self._over_rows(self.lift(loops.nest(check.steps, fail)))
        if statement is not NOTHING_TO_DO:
            stage = self.stage_of(statement)
            self.statements[stage, statement.args[1]].append(statement)
            self.stages[stage].first_check = min(self.stages[stage].first_check, number)

    def _over_rows(self, statement: Expr) -> Expr:
        steps, last = loops.unnest(statement, FIRST_LEVEL)
        rows, *rest = loops.rows_first(steps)
        assert isinstance(rows, Loop)
        return loops.nest((rows._replace(stop=self.for_host(rows.stop)), *rest), last)

    def _lift(self, expr: Expr) -> Expr:
        if expr.free or expr.op not in _LIFTED:
            return expr
        if expr not in self.results:
            self.results[expr] = getattr(self, f"_lift_{expr.op}", self._lift_primitive)(expr)
        return self.results[expr]

    def _lift_fold(self, expr: Expr) -> Expr:
        cell = loops.retarget(expr.args[0], lambda last: node("yield", "void", (s.ZERO, *last.args)))
        return self.lift(accumulated(expr.attr, s.ONE, [cell], expr.dtype, s.ZERO))

    def _lift_picked(self, expr: Expr) -> Expr:
        return self.lift(loops.picked_by_folds(expr))

    def _lift_table(self, expr: Expr) -> Expr:
        steps, last = loops.unnest(expr.args[1], FIRST_LEVEL)
        if last is NOTHING_TO_DO:
            return self.lift(loops.scatter("set", expr.dtype, s.ZERO, []))
        steps = loops.rows_first(steps)
        steps, position, total = loops.numbered(steps, FIRST_LEVEL + len(loops.variables(steps)))
        return self.lift(loops.scatter("set", expr.dtype, total, [loops.yields(steps, position, *last.args)]))

    def _new_result(self, dtype: str, stage: int) -> Expr:
        result = node("result", dtype, (), next(self.numbers))
        self.ready[result] = stage + 1
        return result

    def _allocated(self, stage: int, kind: str, dtype: str, length: Expr) -> Expr:
        result = self._new_result(dtype, stage)
        self.stages[stage].allocations.append(Allocation(result.attr, dtype, kind, length))
        return result

    def _lift_scatter(self, expr: Expr) -> Expr:
        length = self.for_host(expr.args[0])
        # A guard may turn out false only once its nest is rebuilt.
        nests = [n for n in map(self._over_rows, expr.args[1:]) if n is not NOTHING_TO_DO]
        stage = max(map(self.stage_of, (length, *nests)))
        result = self._allocated(stage, expr.attr, expr.dtype, length)
        if (
            expr.attr == "set"
            and len(nests) == 1
            and (last := nests[0].args[-1]).op == "yield"
            and last.args[0] is _ROW
        ):
            self.row_values[result] = nests[0].args[1], last.args[1]
        for statement in nests:
            update = loops.retarget(statement, lambda last: node("update", "void", last.args, (expr.attr, result)))
            self.statements[stage, statement.args[1]].append(update)
        return result

    def _lift_primitive(self, expr: Expr) -> Expr:
        stage = self.stage_of(expr.args[0])
        result = self._new_result(expr.dtype, stage)
        self.stages[stage].primitives.append(Primitive(result.attr, expr.op, expr.args[0]))
        if expr.op == "scan" and expr.args[0] in self.row_values:
            self.totals[s.lookup(result, _ROW)] = self.row_values[expr.args[0]]
        return result

    def _join_results(self, stage: Stage, wanted: set[int]) -> None:
        """Lays the wanted results of one dtype and kind end to end, and leaves a view for each."""
        kinds: defaultdict[tuple[str, str], dict[int, int]] = defaultdict(dict)
        for result, dtype, kind, length in stage.allocations:
            if result in wanted and kind != "set" and (cells := constant_length(length)) is not None:
                kinds[dtype, kind][result] = cells
        for (dtype, kind), members in kinds.items():
            whole, start = next(self.numbers), 0
            for result, cells in members.items():
                stage.views[result], start = View(whole, start, start + cells), start + cells
            stage.allocations.append(Allocation(whole, dtype, kind, s.param(start, role="cells")))
        stage.allocations = [each for each in stage.allocations if each.result not in stage.views]

    def finish(self) -> list[Stage]:
        over_rows = defaultdict(list)
        for (stage, rows), statements in sorted(self.statements.items(), key=lambda launch: launch[0][0]):
            over_rows[rows].append((statements, partial(self._allocated, stage, "set")))
        for launches in over_rows.values():
            share(launches)
        for (stage, _), statements in self.statements.items():
            self._join_results(self.stages[stage], worth_joining(statements))
        for (stage, _), statements in self.statements.items():
            statements[:] = [with_joined_results(statement, self.stages[stage].views) for statement in statements]
        alike = alike_lists(statement for statements in self.statements.values() for statement in statements)
        for (stage, rows), statements in self.statements.items():
            totals = {total: value for total, (count, value) in self.totals.items() if count is rows}
            self.stages[stage].launches.append(Launch(statements, alike, totals))
        return [self.stages[k] for k in sorted(self.stages)]
