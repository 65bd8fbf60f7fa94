"""Runs distrag and its peers side by side on the ADL queries, checks that they agree, and writes JSON and plots.

python -m benchmarks RESULTS [--parts gpu files] [--scale 0.1]

Without --parts, it runs all that this machine can. RDataFrame takes part if root-config is on the PATH.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

from benchmarks import adl, files, startup
from benchmarks.reporting.results import Results
from distrag.demo.adl import QUERIES
from distrag.gpu import probe

CPU_PARTS = ("files", "host-path", "cpu", "cpu-fixed-costs")
GPU_PARTS = ("persist", "gpu-fixed-costs", "gpu", "host", "gpu-eager")


def main():
    has_gpu = probe.obstacle() is None
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, help="a folder")
    parser.add_argument("--parts", nargs="+", choices=CPU_PARTS + GPU_PARTS, default=CPU_PARTS + GPU_PARTS * has_gpu)
    parser.add_argument("--queries", nargs="+", choices=QUERIES, default=list(QUERIES))
    parser.add_argument("--formats", nargs="*", choices=list(files.FORMATS)[1:], default=list(files.FORMATS)[1:])
    parser.add_argument("--scale", type=float, default=1, help="multiplies the numbers of events")
    parser.add_argument("--files", type=Path, help="a folder that keeps the files, 100 MB for a million events")
    parser.add_argument("--root-config", default=shutil.which("root-config"))
    options = parser.parse_args()
    results, queries, scale = Results(options.results), options.queries, options.scale
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.files or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        parts = {
            "files": lambda: files.from_files(
                results, queries, scale, folder, options.root_config, has_gpu, options.formats
            ),
            "host-path": lambda: files.host_path(results, folder),
            "cpu": lambda: adl.on_cpu(results, queries, scale),
            "cpu-fixed-costs": lambda: startup.fixed_costs(results, queries, "cpu"),
            "persist": lambda: files.persisted(results, scale, folder),
            "gpu-fixed-costs": lambda: startup.fixed_costs(results, queries, "gpu"),
            "gpu": lambda: adl.on_gpu(results, queries, scale),
            "host": lambda: adl.from_host(results, queries, scale),
            "gpu-eager": lambda: adl.on_gpu_against_eager(results, queries, scale),
        }
        for part in options.parts:
            parts[part]()


if __name__ == "__main__":
    main()
