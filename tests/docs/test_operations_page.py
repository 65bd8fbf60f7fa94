import runpy
from pathlib import Path


def test_the_page_of_operations_is_current():
    script = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "write_operations.py"))
    assert script["PAGE"].read_text() == script["page"](), "run python docs/write_operations.py"
