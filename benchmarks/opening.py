"""Opening a wide file that no process has seen: python -m benchmarks.opening FILE [TREE]

It prints milliseconds of CPU time, as medians.
"""

import statistics
import sys
import time

import uproot

import distrag
from distrag.columns.spans import File
from distrag.partition import catalogue
from distrag.partition.formats import parquet_columns, tree_record
from distrag.partition.formats.rntuple import fields


def milliseconds(action, rounds, keeps_names=False):
    times = []
    for _ in range(rounds):
        catalogue._tables.clear()
        for shared in (
            () if keeps_names else (tree_record._listing, fields.fields_of, parquet_columns.columns_of_schema)
        ):
            shared.cache_clear()
        start = time.process_time()
        action()
        times.append(time.process_time() - start)
    return 1000 * statistics.median(times)


def main(path, tree="Events"):
    listing = milliseconds(lambda: uproot.open({path: tree}).typenames(), 3)
    reading = milliseconds(lambda: distrag.read(path, tree), 9)
    further = milliseconds(lambda: catalogue.table_of(File(path, tree)), 31, keeps_names=True)
    print(f"uproot lists the types: {listing:.0f}")
    print(f"distrag.read: {reading:.0f} ({listing / reading:.0f} times as fast)")
    print(f"each further file with the same branches: {further:.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
