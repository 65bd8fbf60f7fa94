"""The manual's examples run. Each page gets a process, since examples start clusters and change settings."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.docs import manual

ROOT = Path(__file__).parents[2]
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if manual.examples(page)]


def run(page, folder, device):
    manual.write_files(folder)
    command = [sys.executable, "-m", "tests.docs.manual", page, device]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tmp_path, device):
    done = run(page, tmp_path, device)
    assert done.returncode == 0, done.stderr


def test_a_broken_example_is_named_by_its_line(tmp_path, device):
    page = tmp_path / "page.md"
    page.write_text("# Title\n\n```python farm\nimport distrag\nnot_run\n```\n\n```python\nevents.MET_pt\n```\n")
    done = run(page, tmp_path, device)
    assert done.returncode and 'page.md", line 9' in done.stderr and "'events' is not defined" in done.stderr
