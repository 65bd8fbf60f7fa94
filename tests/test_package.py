"""The package from outside: importing it, its clusters and its command."""

import ast
import graphlib
import itertools
import re
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

import awkward as ak
import pytest
import uproot
from packaging.requirements import Requirement

import distrag
from distrag.cli import main
from distrag.gpu import probe
from tests.helpers.samples import TTBAR

ROOT = Path(__file__).parents[1]
GPU = ["gpu", "nvcomp"]


def test_importing_loads_nothing_optional():
    """It watches for attempts, so it holds whether or not these are installed."""
    optional = (
        "cuda cupy dask_cuda numba pynvml dask_jobqueue dask_kubernetes kr8s kubernetes coffea correctionlib vector "
        "onnx onnxruntime xgboost"
    )
    script = """
import sys
tried = set()
sys.addaudithook(lambda event, arguments: event == "import" and tried.add(arguments[0]))
import distrag
print(*{name.partition(".")[0] for name in tried | sys.modules.keys()})
"""
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "awkward" in loaded
    assert not loaded & set(optional.split())


def test_nothing_advises_to_install_distrag_by_its_name():
    """It is not on PyPI."""
    files = [ROOT / "README.md", *(x for folder in ("distrag", "docs", "deploy") for x in (ROOT / folder).rglob("*"))]
    texts = {x: x.read_text() for x in files if x.is_file() and "__pycache__" not in x.parts}
    assert [x for x, text in texts.items() if re.search(r"""pip install ['"]?distrag(?!-|\S* @)""", text)] == []


def test_no_folder_is_crowded_and_no_class_name_is_taken_twice():
    sources = [x for x in (ROOT / "distrag").rglob("*") if x.is_file() and "__pycache__" not in x.parts]
    assert [folder for folder, count in Counter(x.parent for x in sources).items() if count > 16] == []
    trees = [ast.parse(x.read_text()) for x in sources if x.suffix == ".py"]
    names = Counter(x.name for tree in trees for x in ast.walk(tree) if isinstance(x, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_no_files_import_each_other_in_a_circle():
    import grimp

    graph = grimp.build_graph("distrag", exclude_type_checking_imports=True, cache_dir=None)
    graphlib.TopologicalSorter({x: graph.find_modules_directly_imported_by(x) for x in graph.modules}).prepare()
    assert len(graph.modules) > 100


@pytest.mark.parametrize(
    ("name", "extras"), [("cpu", []), ("gpu", GPU), ("current-dask", []), ("current-dask-gpu", GPU)]
)
def test_the_lock_files_meet_the_requirements(name, extras):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    text = (ROOT / "requirements" / f"{name}.txt").read_text()
    pins = [Requirement(line) for line in text.splitlines() if line and not line.startswith("#")]
    added = (
        project["optional-dependencies"][extra] for extra in ("slurm", "kubernetes", "udf", "xrootd", "ml", *extras)
    )
    for needed in map(Requirement, itertools.chain(project["dependencies"], *added)):
        versions = [each.version for pin in pins if pin.name == needed.name for each in pin.specifier]
        if "current" in name and needed.name in ("dask", "dask-cuda", "dask-awkward", "dask-histogram"):
            assert bool(versions) == (needed.name in ("dask", "dask-cuda")), f"{needed}: run make lock"
            continue
        assert versions and all(version in needed.specifier for version in versions), f"{needed}: run make lock"
    assert "://" not in text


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


def test_demo_without_a_compiler_says_so_once(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    command = [sys.executable, "-m", "distrag", "demo", "--events", "100", "--workers", "1", "--device", "cpu"]
    output = subprocess.check_output(command, cwd=tmp_path, stderr=subprocess.STDOUT, text=True)
    assert output.count("install g++ or clang++") == 1 and "Q8" in output


def test_demo_names_what_is_wrong_with_a_file(tmp_path, capsys):
    (tmp_path / "text.root").write_text("not a ROOT file" * 99)
    with uproot.recreate(tmp_path / "other.root") as file:
        file.mktree("Events", {"MET_pt": "float32"})
    for name, cause in {"absent": "is not a file", "text": "cannot be read", "other": "lacks Electron_charge"}.items():
        with pytest.raises(SystemExit, match="1"):
            main(["demo", str(tmp_path / f"{name}.root")])
        assert cause in capsys.readouterr().err
