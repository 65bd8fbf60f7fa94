import os
import signal
from contextlib import nullcontext
from pathlib import Path

import dask
import pytest

from distrag.compiler.inspection import verifying
from tests.helpers.cuda import stand_in


def pytest_addoption(parser):
    parser.addoption("--device", choices=("cpu", "gpu"), default="cpu", help="where the kernels run")
    parser.addoption("--stand-in", action="store_true", help="run kernels on a stand-in for a GPU; see helpers/cuda")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--device") != "gpu":
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs --device gpu"))


@pytest.fixture(scope="session", autouse=True)
def device(request, tmp_path_factory):
    """Every test runs on this device, with a kernel cache that the run's processes share."""
    chosen = request.config.getoption("--device")
    base = tmp_path_factory.getbasetemp()
    cache = (base.parent if hasattr(request.config, "workerinput") else base) / "kernels"
    with pytest.MonkeyPatch.context() as patch, dask.config.set({"distrag.device": chosen}):
        patch.setenv("DISTRAG_CACHE_DIR", os.environ.get("DISTRAG_CACHE_DIR", str(cache)))
        patch.setenv("DASK_DISTRAG__DEVICE", chosen)
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
        yield chosen


@pytest.fixture(scope="session", autouse=True)
def _verified():
    """Whatever a test compiles in this process is checked after each pass."""
    with verifying():
        yield


@pytest.fixture(autouse=True)
def _on_the_stand_in(request):
    with stand_in() if request.config.getoption("--stand-in") else nullcontext():
        yield


@pytest.fixture(scope="session")
def data():
    """The folder of public sample files, which are not part of the project."""
    folder = Path(os.environ.get("DISTRAG_SHARED") or Path(__file__).parents[2] / "shared") / "data"
    if not folder.is_dir():
        pytest.skip(f"no sample files in {folder}; set DISTRAG_SHARED")
    return folder


@pytest.fixture(scope="session")
def faults(data):
    """The folder of unusual files beside the samples."""
    folder = data.parent / "faults" / "data"
    if not folder.is_dir():
        pytest.skip(f"there is no {folder}")
    return folder


@pytest.fixture
def interruptible():
    """A shell's background job starts with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def nvcomp(device, monkeypatch):
    """On a GPU, even small files are decompressed there."""
    if device == "gpu":
        monkeypatch.setattr("distrag.partition.decoding.planning.WARP_SLOWNESS", 0)


@pytest.fixture
def small_chunks(monkeypatch):
    """Chunks and tasks of a few hundred rows, so that small files are cut and grouped as large ones are."""
    for name in ("place.HOST_CHUNK", "place.GPU_CHUNK"):
        monkeypatch.setattr(f"distrag.engine.{name}", 4_000)
