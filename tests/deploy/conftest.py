import os
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session", autouse=True)
def active_environment(device):
    """Jobs and pods find this Python as `python`, and a mock of the driver's management library."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        patch.setenv("PYTHONPATH", str(Path(__file__).parent / "no_driver"), prepend=os.pathsep)
        patch.syspath_prepend(Path(__file__).parent / "no_driver")
        yield
