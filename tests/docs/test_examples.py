"""Every example runs, and prints what eager Awkward or NumPy gives for it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers.samples import TTBAR

FOLDER = Path(__file__).parents[2] / "examples"
DIMUONS = "Run2012BC_DoubleMuParked_Muons_1000evts_rntuple_v1-0-0-0.root"
EXAMPLES = {
    "dimuon": (DIMUONS, r"1 kernel.*102 of 1257 pairs"),
    "top_systematics": (TTBAR, r"1 kernel.*-10%: 0 .*\+0%: 1 .*\+10%: 8 "),
    "python_function": (None, r"2293 systems.*residual: \de-1\d"),
    "triplet_model": (None, r"1 kernel\n.* right one in 29\d\d\d of 50000 events"),
    "monte_carlo": (None, r"1 partition\(s\): (16787 .*)\n7 partition\(s\): \1\n"),
    "json_records": (None, r"Chile: 730,390.*Ghana: 727,198.*Japan: 734,850.*146\.09"),
    "stencil": (None, r"4000 x 64 samples: 8298 are above 10, and the peak is 22\.3352"),
    "matrix_product": (None, r"4 features in 100000.*1149\.3 +576\.8.*525\.6.*309\.4.*257\.8 +238\.2 +216\. +193\.8"),
    "sequencing_reads": (None, r"594 of 1000.* is 13\n592 have"),
}


def test_none_is_left_out():
    assert {path.stem for path in FOLDER.glob("*.py")} == EXAMPLES.keys()


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, request, tmp_path, device, monkeypatch):
    monkeypatch.setenv("DASK_ARRAY__BACKEND", "cupy" if device == "gpu" else "numpy")
    file, expected = EXAMPLES[name]
    arguments = [request.getfixturevalue("data") / file] if file else []
    done = subprocess.run(
        [sys.executable, FOLDER / f"{name}.py", *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert re.search(expected, done.stdout, re.DOTALL), done.stdout
