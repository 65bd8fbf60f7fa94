"""Shows and verifies programs, and the bodies of their launches between passes. Nothing that users run needs it."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from distrag.compiler.ir import scalar as s
from distrag.compiler.ir.evaluate import runs_on_host
from distrag.compiler.ir.expr import Expr, walk, workspace
from distrag.compiler.ir.loops import ROW
from distrag.compiler.ir.ops import OPS, Trait
from distrag.compiler.ir.printer import show
from distrag.compiler.ir.verifier import Malformed, innermost, require, verify
from distrag.compiler.passes import body as bodies
from distrag.compiler.passes import lift
from distrag.compiler.passes.body import Body
from distrag.compiler.program import Program, Stage


def _section(title: str, text: str) -> str:
    if "\n" not in text:
        return f"{title}: {text}"
    return f"{title}:\n{textwrap.indent(text, '    ')}"


def show_body(body: Body) -> str:
    sections = [] if body.is_tidy is s.TRUE else [_section("a row is tidy if", show([body.is_tidy]))]
    for k, buffer in enumerate(body.buffers):
        sections.append(
            _section(f"buffer {k}, {'summed over' if buffer.is_summed else 'for'} items", show([buffer.value]))
        )
    for flat in body.flats:
        sections.append(_section(f"for each item of {show([body.packed[flat.length]])}", show(flat.statements)))
    if rows := show(body.statements):
        sections.append(_section("for each row", rows))
    return "\n".join(sections)


def _stage_lines(stage: Stage) -> Iterator[str]:
    for check in stage.checks:
        yield _section(f"check {check.number} fails if", show([check.failed]))
    for result, op, operand in stage.primitives:
        yield f"result{result} = {op}({show([operand])})"
    for result, dtype, kind, length in stage.allocations:
        yield _section(f"result{result} is {dtype} to {kind}, of length", show([length]))
    for result, (whole, start, stop) in stage.views.items():
        yield f"result{result} = result{whole}[{start}:{stop}]"
    for launch in stage.launches:
        yield show_body(launch.body(assumes_tidy=False))
    for call in stage.calls:
        yield _section(f"in{call.source} is made on the host from", show(call.operands))


def show_program(program: Program) -> str:
    with workspace():
        stages = [_section(f"stage {k}", "\n".join(_stage_lines(stage))) for k, stage in enumerate(program.stages)]
        return "\n".join([*stages, _section("outputs", show(program.outputs))])


def verify_body(body: Body) -> None:
    """Raises `Malformed` unless a device can render the body."""
    statements = [*body.statements, *[statement for flat in body.flats for statement in flat.statements]]
    roots = [body.is_tidy, *statements, *[buffer.value for buffer in body.buffers]]
    verify(roots)
    require(body.is_tidy.dtype == "bool", body.is_tidy, "must tell whether a row is tidy")
    for root in roots:
        require(not root.free & ~ROW, root, "uses a variable that no loop binds")
    for statement in statements:
        for last in innermost(statement):
            require(last.op in ("update", "append", "fail"), last, "has no effect in a launch")
    for expr in walk([body.is_tidy] if body.is_tidy is not s.TRUE else roots):
        require(Trait.TIDY not in OPS[expr.op].traits, expr, "assumes a tidy row before that is tested")
    for expr in walk(roots):
        require(Trait.BEFORE_LIFT not in OPS[expr.op].traits, expr, "should have been lifted")
        if expr.op == "staged":
            dtypes = [buffer.value.dtype for buffer in body.buffers]
            require(dtypes[expr.attr : expr.attr + 1] == [expr.dtype], expr, "reads no buffer of its dtype")


def _verify_reads(roots: Iterable[Expr], ready: set[int]) -> None:
    for expr in walk(roots):
        require(expr.op != "result" or expr.attr in ready, expr, "is read before a stage has made it")


def _verify_for_host(values: Sequence[Expr], ready: set[int]) -> None:
    verify(values)
    _verify_reads(values, ready)
    for value in values:
        require(runs_on_host(value), value, "cannot be evaluated on the host")


def verify_program(program: Program) -> None:
    """Raises `Malformed` unless each stage needs only what earlier ones made, and writes only its own results."""
    ready: set[int] = set()
    with workspace():
        for stage in program.stages:
            values = [value for check in stage.checks for value in (check.failed, *check.details)]
            values += [operand for call in stage.calls for operand in call.operands]
            values += [each.operand for each in stage.primitives] + [each.length for each in stage.allocations]
            _verify_for_host([*values, *[launch.rows for launch in stage.launches]], ready)
            for statement in [x for launch in stage.launches for x in launch.body(assumes_tidy=False).statements]:
                _verify_reads([statement], ready)
                for last in innermost(statement):
                    is_own = last.op != "update" or last.attr[1].attr in stage.places
                    require(is_own, last, "writes a result of another stage")
            ready.update(stage.places, stage.views, [each.result for each in stage.primitives])
        _verify_for_host(program.outputs, ready)


def _verify_after(name: str, body: Body) -> None:
    try:
        verify_body(body)
    except Malformed as error:
        error.add_note(f"after the pass {name}")
        raise


@contextmanager
def _observing(on_program: Callable[[Program], None], on_body: Callable[[str, Body], None]) -> Iterator[None]:
    lift.observers.append(on_program)
    bodies.observers.append(on_body)
    try:
        yield
    finally:
        lift.observers.remove(on_program)
        bodies.observers.remove(on_body)


def verifying() -> AbstractContextManager[None]:
    """Inside, every program is verified when it is made, and every body after each pass."""
    return _observing(verify_program, _verify_after)


def printing() -> AbstractContextManager[None]:
    """Inside, every program is printed when it is made, and every body after each pass that changes it."""
    last = ""

    def print_body(name: str, body: Body) -> None:
        nonlocal last
        before, last = last, show_body(body)
        if name != "lift" and last != before:
            print(_section(f"after {name}", last))

    return _observing(lambda program: print(_section("program", show_program(program))), print_body)
