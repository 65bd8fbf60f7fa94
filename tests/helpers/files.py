"""Files that the reading tests write for themselves."""

from pathlib import Path

import awkward as ak
import numpy as np
import uproot

CODECS = {"zstd": uproot.ZSTD(1), "lz4": uproot.LZ4(1), "zlib": uproot.ZLIB(1), "lzma": uproot.LZMA(1), "none": None}
FORMATS = ("ttree", "rntuple", "parquet")


def events(count, seed=0):
    """`row` is unique across seeds, so that a row that is lost or repeated shows."""
    rng = np.random.default_rng(seed)
    jets, muons = rng.poisson(3, count), rng.poisson(0.7, count)

    def lists(lengths, values):
        return ak.unflatten(values(int(lengths.sum())), lengths)

    return ak.Array(
        {
            "row": np.arange(count) + seed * 1_000_000,
            "met": rng.gamma(2, 20, count).astype(np.float32),
            "passed": rng.random(count) < 0.5,
            "Jet_pt": lists(jets, lambda n: (15 + rng.exponential(30, n)).astype(np.float32)),
            "Jet_eta": lists(jets, lambda n: rng.normal(0, 2, n)),
            "Jet_id": lists(jets, lambda n: rng.integers(0, 7, n).astype(np.uint8)),
            "Muon_charge": lists(muons, lambda n: rng.choice(np.array([-1, 1], np.int16), n)),
        }
    )


def write(path, array, kind="ttree", cluster=100, codec="zstd"):
    """In a TTree, fields that start alike, as `Jet_pt` and `Jet_eta` do, have one counter."""
    if kind == "parquet":
        ak.to_parquet(array, path, row_group_size=cluster, parquet_extra_options={"write_page_checksum": True})
        return str(path)
    with uproot.recreate(path, compression=CODECS[codec]) as file:
        if kind == "rntuple":
            table, columns = file.mkrntuple("Events", array.layout.form), array
        else:
            columns = {name: array[name] for name in array.fields if "_" not in name}
            for group in dict.fromkeys(name.partition("_")[0] for name in array.fields if "_" in name):
                own = [name for name in array.fields if name.startswith(f"{group}_")]
                columns[group] = ak.zip({name.partition("_")[2]: array[name] for name in own})
            table = file.mktree("Events", {name: column.type.content for name, column in columns.items()})
        for start in range(0, len(array), cluster):
            rows = slice(start, start + cluster)
            table.extend(array[rows] if kind == "rntuple" else {name: x[rows] for name, x in columns.items()})
    return str(path)


def write_several(folder, counts, kind="ttree", **options):
    """The paths, and all their events."""
    arrays = [events(count, seed) for seed, count in enumerate(counts)]
    suffix = "parquet" if kind == "parquet" else "root"
    paths = [write(Path(folder, f"part{k}.{suffix}"), array, kind, **options) for k, array in enumerate(arrays)]
    return paths, ak.concatenate(arrays)


def overwrite(path, start, content):
    with open(path, "r+b") as file:
        file.seek(start)
        file.write(content)


def basket_payload(path, branch, number):
    """Where a basket's compressed bytes start and stop."""
    with uproot.open({path: "Events"}) as tree:
        start, size = (int(tree[branch].member(name)[number]) for name in ("fBasketSeek", "fBasketBytes"))
        return start + tree[branch].basket(number).member("fKeylen"), start + size


def assert_equal(got, expected):
    assert got.type == expected.type
    assert ak.array_equal(got, expected, equal_nan=True, same_content_types=False) or repr(got.tolist()) == repr(
        expected.tolist()
    )
