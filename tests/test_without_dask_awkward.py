"""All but the graph plugin works where dask-awkward and dask-histogram cannot be imported."""

import subprocess
import sys

from tests.helpers import files

SCRIPT = """
import math, sys
sys.modules["dask_awkward"] = sys.modules["dask_histogram"] = None
import awkward as ak, hist, distrag
from distributed import Client
from distrag.columns.spans import File, Span
from distrag.engine.feeds import Feed
from distrag.engine.place import Place
from distrag.engine.query import Query
from distrag.engine.scanning import scan
from distrag.partition.catalogue import table_of
from distrag.partition.reader import Reader
from distrag.settings import current
from distrag.trace.sinks.histogram import HistogramSink

x = ak.Array([[1.0, 4.0], [], [9.0]])
root = distrag.udf(lambda value: math.sqrt(value))
assert distrag.fuse(lambda x: ak.sum(root(x)), fallback="raise")(x) == 6
assert distrag.report().events == 3
assert ak.num(distrag.random(x, "normal", seed=1)).tolist() == [2, 0, 1]
with distrag.cluster(gpus=0, workers=1, processes=False) as cluster, Client(cluster) as client:
    assert client.submit(lambda: distrag.fuse(ak.sum, device="cpu")(ak.Array([5, 9]))).result() == 14

def above_mean(events):
    return (hist.Hist.new.Bool().Int64().fill(events.row > ak.mean(events.row)),)

partitions = [(Span(File(path)),) for path in sys.argv[1:]]
reader = Reader(table_of(partitions[0][0].file).description.form, None)
query = Query(above_mean, [HistogramSink.merge], current({"fallback": "raise"}))
(counts,) = scan(query, Feed(reader, range(2), partitions), Place(query.settings))
assert counts.values().tolist() == [16, 15], counts
"""


def test_the_engine_and_the_functions_on_arrays(tmp_path):
    paths, _ = files.write_several(tmp_path, [10, 21])
    done = subprocess.run([sys.executable, "-c", SCRIPT, *map(str, paths)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
