"""The package from outside: importing it, its clusters and its command."""

import subprocess
import sys

import awkward as ak
import pytest
import uproot

import distrag
from distrag.cli import main
from distrag.gpu import probe
from tests.samples import TTBAR


def test_importing_loads_nothing_optional():
    optional = "{'cuda', 'cupy', 'dask_cuda', 'numba', 'coffea', 'correctionlib', 'vector'}"
    script = f"import sys, distrag; loaded = {optional} & sys.modules.keys(); assert not loaded, loaded"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.skipif(probe.count() > 0, reason="there is a GPU")
def test_asking_for_a_gpu_where_there_is_none():
    with pytest.raises(RuntimeError, match='device="gpu", but no GPU was found'):
        distrag.fuse(ak.sum, device="gpu")(ak.Array([1]))
    with pytest.raises(RuntimeError, match="no GPU was found"):
        distrag.cluster(gpus=1)


@pytest.mark.parametrize("options", [{"kind": "cloud"}, {"gpus": -1}, {"workers": 0}, {"workers": "2"}])
def test_wrong_cluster_options(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        distrag.cluster(**options)


@pytest.mark.parametrize("generated", [True, False])
def test_demo(generated, request, tmp_path, device):
    source = ["--events", "3000"] if generated else [str(request.getfixturevalue("data") / TTBAR)]
    command = [sys.executable, "-m", "distrag", "demo", *source, "--workers", "1", "--device", device]
    output = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    first_query = next(line for line in output.splitlines() if line.startswith("Q1"))
    assert ("3,000" if generated else "200") in first_query.split()
    assert "Q8" in output
    assert (tmp_path / "distrag-demo.png").read_bytes().startswith(b"\x89PNG")


def test_demo_names_what_is_wrong_with_a_file(tmp_path, capsys):
    (tmp_path / "text.root").write_text("not a ROOT file" * 99)
    with uproot.recreate(tmp_path / "other.root") as file:
        file.mktree("Events", {"MET_pt": "float32"})
    for name, cause in {"absent": "is not a file", "text": "cannot be read", "other": "lacks Electron_charge"}.items():
        with pytest.raises(SystemExit, match="1"):
            main(["demo", str(tmp_path / f"{name}.root")])
        assert cause in capsys.readouterr().err
