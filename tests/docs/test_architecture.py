"""The architecture page's listings are the compiler's own. `python -m tests.docs.test_architecture` renews them."""

import inspect
import re
from pathlib import Path

import awkward as ak

from distrag.compiler.inspection import printing, show_body, show_program
from distrag.compiler.ir.expr import workspace
from distrag.compiler.passes.body import run_passes
from distrag.cpu import blocks
from distrag.gpu.codegen import kernel as gpu
from distrag.trace.table import OPERATIONS
from tests.helpers.samples import program_of

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs" / "architecture.md"


def example():
    names = {}
    exec(re.search(r"```python\n(.*?)^assert", PAGE.read_text(), re.DOTALL | re.MULTILINE)[1], names)
    return names["query"], names["events"]


def listings():
    program = program_of(*example())
    (launch,) = program.launches
    source = launch.kernel(gpu.build_kernel).source
    lists = {"GPU": gpu.PASSES, "CPU": blocks.PASSES}
    with workspace():
        tidied, staged = show_body(launch.body()), show_body(run_passes(blocks.PASSES, launch.body()))
        assert show_body(run_passes(gpu.PASSES, launch.body())) == tidied, "the page says that they change nothing"
    return {
        "text program": show_program(program),
        "text passes": "\n".join(f"{k}: tidy, {', '.join(x.__name__ for x in each)}" for k, each in lists.items()),
        "text after tidy": tidied,
        "text after stage_items": staged[staged.index("buffer 0") :],
        "cpp for the GPU": source[source.index("FN void run_row") :],
        "text entry": inspect.getsource(OPERATIONS[ak.firsts].lower),
    }


def renewed(page):
    for title, text in listings().items():
        start = page.index(f"```{title}\n") + len(f"```{title}\n")
        page = f"{page[:start]}{text.rstrip()}\n{page[page.index('```', start) :]}"
    return page


def test_the_listings_are_current():
    assert PAGE.read_text() == renewed(PAGE.read_text())


def test_every_pass_is_explained():
    assert [x.__name__ for x in (*gpu.PASSES, *blocks.PASSES) if f"| `{x.__name__}` |" not in PAGE.read_text()] == []


def test_the_files_that_it_names_exist():
    files = [path.as_posix() for top in ("distrag", "tests", "docs") for path in (ROOT / top).rglob("*.*")]
    named = re.findall(r"[` ]([\w/]+\.(?:py|h|cuh))`", PAGE.read_text())
    assert named and [name for name in named if not any(path.endswith(f"/{name}") for path in files)] == []


def test_printing_shows_only_the_passes_that_change_something(capsys):
    with printing():
        program_of(*example()).launches[0].kernel(blocks.builder(1, 0))
    assert re.findall(r"^(\w[\w ]*):$", capsys.readouterr().out, re.MULTILINE) == [
        "program",
        "after tidy",
        "after stage_items",
    ]


if __name__ == "__main__":
    PAGE.write_text(renewed(PAGE.read_text()))
