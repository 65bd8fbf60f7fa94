"""Builds and runs one of the programs beside this file with the ROOT whose `root-config` is given."""

import os
import shlex
import subprocess
from pathlib import Path

import numpy as np
from dask.system import CPU_COUNT


class RDataFrame:
    def __init__(self, root_config, folder, name="rdataframe"):
        # conda-forge's ROOT names the compiler that lies beside it.
        self.environment = {**os.environ, "PATH": f"{Path(root_config).parent}{os.pathsep}{os.environ['PATH']}"}
        self.program, self.version = folder / name, self._run(root_config, "--version").strip()
        compiler, *flags = shlex.split(self._run(root_config, "--cxx", "--cflags", "--libs"))
        source, best = Path(__file__).with_name(f"{name}.cxx"), ["-O3", "-march=native", "-fno-math-errno"]
        self._run(compiler, source, *best, *flags, "-o", self.program)

    def _run(self, *command):
        return subprocess.run(command, env=self.environment, stdout=subprocess.PIPE, text=True, check=True).stdout

    def printed(self, *arguments):
        """The numbers that the program prints, with a row for each run."""
        return np.loadtxt(self._run(self.program, *map(str, arguments)).splitlines())

    def timed(self, query, paths):
        """The bin counts, the median of the warm runs in ms, and the first run in s."""
        runs = self.printed(CPU_COUNT, query, *paths)
        return runs[0, 1:], 1e3 * float(np.median(runs[1:, 0])), float(runs[0, 0])
