"""All but the graph plugin works where dask-awkward and dask-histogram cannot be imported."""

import subprocess
import sys

from tests.helpers import files

SCRIPT = """
import math, sys
sys.modules["dask_awkward"] = sys.modules["dask_histogram"] = None
import awkward as ak, hist, pytest, distrag
from distributed import Client

x = ak.Array([[1.0, 4.0], [], [9.0]])
root = distrag.udf(lambda value: math.sqrt(value))
assert distrag.fuse(lambda x: ak.sum(root(x)), fallback="raise")(x) == 6
assert distrag.report().events == 3
assert ak.num(distrag.random(x, "normal", seed=1)).tolist() == [2, 0, 1]
with distrag.cluster(gpus=0, workers=1, processes=False) as cluster, Client(cluster) as client:
    assert client.submit(lambda: distrag.fuse(ak.sum, device="cpu")(ak.Array([5, 9]))).result() == 14

def above_mean(events):
    return hist.Hist.new.Bool().Int64().fill(events.row > ak.mean(events.row))

assert distrag.run(above_mean, sys.argv[1:], fallback="raise").values().tolist() == [16, 15]
for function in (distrag.enable, distrag.read):
    with pytest.raises(ImportError, match="needs dask-awkward"):
        function()
"""


def test_the_engine_and_the_functions_on_arrays(tmp_path):
    paths, _ = files.write_several(tmp_path, [10, 21])
    done = subprocess.run([sys.executable, "-c", SCRIPT, *map(str, paths)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
