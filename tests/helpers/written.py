"""The files that ROOT itself wrote for the tests, and the rows that the macros beside them filled in."""

import os
import warnings
from pathlib import Path

import distrag

FOLDER = Path(__file__).parents[1] / "partition" / "formats" / "written"
FUZZ_ROUNDS = int(os.environ.get("DISTRAG_FUZZ_ROUNDS", "300"))
TREES = [f"tree_{name}.root" for name in ("lzma", "old_codec", "offset_map", "unflushed", "offset_map_unflushed")]
NTUPLES = [f"ntuple_{name}.root" for name in ("zstd", "plain", "old_codec", "split_keys")]


def tree_row(i):
    n = i % 4
    return {
        "n": n,
        "byte": i % 256,
        "x": [i] * n,
        "grid": [[i, k] for k in range(n)],
        "fixed": [[i, i + 1, i + 2], [i + 3, i + 4, i + 5]],
        "word": f"w{i}",
        "floats": [i] * n,
        "flags": [i % 2 == 1] * n,
        "rvec": [i] * n,
        "nested": [[i, -i]] * n,
        "pairs.first": [i] * n,
        "pairs.second": [-i] * n,
        **dict.fromkeys(["first", "second", "a/first", "a/second"], i),
        **dict.fromkeys(["b/first", "b/second"], -i),
        "mixed": {"d": i, "p": [i, 2, 3], "m": [[1, 2], [3, i]]},
        "alike": {"p": [i, 2], "q": [3, -i]},
        "counted": {"k": n, "y": [i] * n},
    }


def ntuple_row(i):
    """Without the reduced numbers, which ntuple_expected.root holds."""
    is_late = i >= 100
    return {
        "row": -i,
        "word": "a" * (i % 5),
        "character": i - 120,
        "bits": [bool(i >> k & 1) for k in range(3)],
        "maybe": [i] * (i % 4) if i % 3 else None,
        "either": i if i % 2 else ["w", str(i)],
        "items": [(i, -i)] * (i % 3),
        "count": i % 3,
        "firsts": [i] * (i % 3),
        "late_lists": [[i, -i]] * (i % 3) if is_late else [],
        "late_array": [i, 2] if is_late else [0, 0],
        "late_either": (i if i % 2 else str(i)) if is_late else None,
    }


def read_quietly(paths, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* are left out")
        return distrag.read(paths, **options)
