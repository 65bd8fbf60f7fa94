"""The tutorial, as `distrag tutorial` hands it out, in a real Jupyter kernel."""

import re

import awkward as ak
import nbformat
import pytest
import uproot
import vector
from nbclient import NotebookClient

from distrag.cli import main

# The tutorial's own jobs may be too short for a progress bar.
LONG_JOB = """
import time, dask_awkward as dak
numbers = dak.from_awkward(ak.Array([1, 2, 3]), 1)
with distrag.enable(fallback="ignore"):
    distrag.display.bars.QUIET_SECONDS = 0
    ak.sum(dak.map_partitions(lambda part: time.sleep(0.5) or part, numbers)).compute()
"""


def pairs_near_the_z(folder, within=10):
    events = uproot.concatenate(f"{folder}/*.root:Events", filter_name="Muon_*")
    muons = vector.zip({name: events[f"Muon_{name}"] for name in ("pt", "eta", "phi", "mass", "charge")})
    a, b = ak.unzip(ak.combinations(muons[muons.pt > 10], 2))
    is_near = abs((a + b).mass - 91) < within
    return [ak.sum(is_near & (a.charge * b.charge == sign)) for sign in (-1, 1)]


def test_it_runs_from_files_to_plots(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MPLBACKEND", raising=False)
    main(["tutorial"])
    notebook = nbformat.read("distrag-tutorial.ipynb", as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(LONG_JOB))
    *cells, long_job = NotebookClient(notebook, timeout=300).execute().cells
    outputs = [output for cell in cells for output in cell.get("outputs", ())]
    warned = "".join(output.text for output in outputs if output.get("name") == "stderr").splitlines()
    assert [line for line in warned if "process still alive" not in line] == []  # on a busy machine, workers end slowly

    printed = "".join(output.get("text", "") for output in outputs)
    opposite, same = (int(count.replace(",", "")) for count in re.findall(r"([\d,]+) pairs between", printed))
    assert [opposite, same] == pytest.approx(pairs_near_the_z("tutorial-data"), rel=1e-3)
    assert opposite > 1.5 * same
    assert [float(size) > 0 for size in re.findall(r"read ([\d.]+) MB", printed)] == [True, False, False, False]

    data, simulation = (int(count.replace(",", "")) for count in re.findall(r"([\d,]+) weighted pairs", printed))
    assert data + 3 * simulation == pytest.approx(pairs_near_the_z("tutorial-data", 11)[0], rel=1e-3)
    assert "simulation: 750,000 events" in printed

    shown = [output.data for output in outputs if "data" in output]
    assert sum("image/png" in each for each in shown) == 3
    plan, *reports = (output.data["text/html"] for output in outputs if output.output_type == "execute_result")
    assert "1 kernel for each partition" in plan and "4 columns" in plan and "0 fallbacks" in plan
    assert ["1,000,000 events" in report and "limited by " in report for report in reports] == [True, True]
    assert re.search(r"<progress .*3 events, .* events/s, done in", long_job.outputs[0].data["text/html"])


def test_an_edited_copy_is_not_overwritten(tmp_path, capsys):
    (tmp_path / "mine.ipynb").write_text("edited")
    with pytest.raises(SystemExit, match="1"):
        main(["tutorial", str(tmp_path / "mine.ipynb")])
    assert "File exists; give the name of a new file" in capsys.readouterr().err
    assert (tmp_path / "mine.ipynb").read_text() == "edited"
