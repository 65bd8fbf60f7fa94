"""Files of a few flat columns, for tests of which rows are read."""

import os
from pathlib import Path

import awkward as ak
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import uproot

from tests.helpers import files


def write(path, tree="Events", cluster=1000, codec="none", **columns):
    """Parquet if the name says so."""
    path, columns = Path(path), {name: np.asarray(values, np.float64) for name, values in columns.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    if ".parquet" in path.name:
        pq.write_table(pa.table(columns), path, row_group_size=cluster, compression="none", use_dictionary=False)
        return str(path)
    with uproot.recreate(path, compression=files.CODECS[codec]) as file:
        table = file.mktree(tree, dict.fromkeys(columns, np.float64))
        for start in range(0, len(columns["x"]), cluster):
            table.extend({name: values[start : start + cluster] for name, values in columns.items()})
    return str(path)


def replace(path, **options):
    """In place, and with the time that the file had."""
    before = os.stat(path)
    write(path, **options)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def total(events):
    return ak.sum(events.x).compute()
