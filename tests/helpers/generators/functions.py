"""Random Python functions that mix operations with pauses, branches, mutation and handlers.

`python -m tests.helpers.generators.functions --count 10000 --jobs 16` compares any number with eager Awkward.
"""

import argparse
import contextlib
import math
import random
import re
import textwrap
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import awkward as ak
import hist
import numpy as np
from coffea.analysis_tools import PackedSelection, Weights

import distrag

ROWS = 6
# A capital stands for a variable: J of lists, F of numbers, M a mask, S a number, V a NumPy array, H a histogram, and
# R of records. C is a constant. All numbers are multiples of a power of two, so that sums are exact in any order.
OPERATIONS = """
J = J * C; J = J + F; J = J + J; J = J[J > C]; J = J[:, 1:]; J = J[M]; J = R.x; J = R.jets.pt; J = ak.sort(J)
F = ak.sum(J, axis=1); F = J[:, 0]; F = F * C; F = F + F; F = F * table; F = R.w; F = ak.where(M, F, F); F = F[M]
F = ak.flatten(J); F = F[1:]; F = F - S; F = F * np.ones(len(F)); F = F + V; F = F * rng.integers(1, 4, len(F))
F = ak.enforce_type(F + 1, "float64"); F = ak.Array(table.copy())[ak.num(J)]; F = ak.zip({"a": F, "b": F * 2}).a
M = F > C; M = M & M; M = ~M; M = ak.num(J) > 1; R = R[M]; R = e; S = ak.sum(F); S = S + S; S = F[2]
"""
PAUSES = """
log.append(len(F)); log.append(len(R)); log.append(float(S)); log.append(f"{S} {F}"); log.append(J.to_list())
log.append(ak.max(J[J > C])); log.append(H.sum(flow=True).value); log.append(V.tolist()); log.append(V.sum())
log.append([isinstance(x, (float, np.ndarray)) for x in (S, V, F)]); log.append(sum(M)); log.append(str(F.type))
"""
MUTATIONS = """
table[:] *= 2; table[1] = C; V = ak.to_numpy(F); V = np.asarray(F); V *= 2; V[:1] = C; V[V > C] = 1; V = V + 1; V += V
V = V.copy(); V = np.where(V > C, V, 0); V = V[V > C]; R["w"] = F; R["jets", "pt"] = J; state["last"] = F
state["total"] += S; state["count"] += 1; H.fill("a", F); H.fill("b", F, weight=F); H = H * 2; H += H.copy()
H.fill("c", [C]); H.fill_flattened("d", J); V = weighted(F, F); M = selected(M, M); V = weighted(F * 2, F + 1)
"""
_STATEMENTS = [re.split("; |\n", text.strip()) for text in (OPERATIONS, PAUSES, MUTATIONS)]
_CONDITIONS = ["S > C", "ak.any(M)", "len(F) > 3", "ak.max(F[F > C]) is None", "rng.random() < 0.5"]
_HANDLERS = ["IndexError", "ValueError", "(IndexError, ValueError)", "Exception"]
_START = """
j0, j1, f0, f1, r0, r1 = e.x, e.jets.pt, e.w, e.w + 1, e, e
m0, m1, s0, s1, v0, v1 = f0 > 1, f0 < 3, ak.sum(f0), np.float64(2), np.arange(6.0), np.ones(6)
h0, h1 = state["histogram"], state["histogram"].copy()
"""


def weighted(weight, up):
    weights = Weights(len(weight))
    weights.add("w", weight, weightUp=up)
    return weights.weight("wUp" if len(weight) % 2 else None)


def selected(first, second):
    cuts = PackedSelection()
    cuts.add_multiple({"first": first, "second": second})
    mask = cuts.all("first")
    mask |= cuts.require(second=False)
    return ak.Array(mask)


def _filled_in(rng, text):
    def chosen(match):
        return str(rng.choice([0.5, 2.0, 4.0])) if match[0] == "C" else f"{match[0].lower()}{rng.randrange(2)}"

    return re.sub(r"\b[JFMSVHRC]\b", chosen, text)


def _block(rng, length, depth):
    lines = []
    for _ in range(length):
        kind = rng.random() if depth < 2 else 1
        inner = partial(_indented, rng, depth + 1)
        if kind < 0.08:
            lines.append(f"if {_filled_in(rng, rng.choice(_CONDITIONS))}:\n{inner()}\nelse:\n{inner()}")
        elif kind < 0.18:
            caught = "    log.append(type(error).__name__)"
            lines.append(f"try:\n{inner()}\nexcept {rng.choice(_HANDLERS)} as error:\n{caught}")
        elif kind < 0.21:
            lines.append(f"with contextlib.suppress({rng.choice(_HANDLERS)}):\n{inner()}")
        elif kind < 0.24:
            lines.append(f"for _ in range(2):\n{inner()}")
        elif kind < 0.26 and depth:
            lines.append(_filled_in(rng, rng.choice(["return F", "raise KeyError(len(log))"])))
        else:
            lines.append(_filled_in(rng, rng.choice(rng.choices(_STATEMENTS, [5, 1, 4])[0])))
            if assigned := re.match(r"([jfmsvr]\d)(\[.*\])? = ", lines[-1]):
                lines.append(f"keep({assigned[1]})")
    return "\n".join(lines)


def _indented(rng, depth):
    return textwrap.indent(_block(rng, rng.randint(1, 3), depth), "    ")


def random_source(seed):
    rng = random.Random(seed)
    results = ", ".join(_filled_in(rng, kind) for kind in rng.sample("JFFMSVHR", 3))
    body = f"{_START.strip()}\n{_block(rng, rng.randint(4, 9), 0)}\nreturn {results}"
    return f"def function(e, state):\n{textwrap.indent(body, '    ')}\n"


def _events(seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(seed % 2, 4, ROWS)
    x, pt = (ak.unflatten(rng.integers(0, 6, counts.sum()) / 1.0, counts) for _ in range(2))
    return ak.Array({"x": x, "jets": ak.zip({"pt": pt}), "w": 2.0 ** rng.integers(-1, 3, ROWS)})


def _plain(x):
    if isinstance(x, (list, tuple)):
        return [_plain(item) for item in x]
    if isinstance(x, dict):
        return {key: _plain(item) for key, item in x.items()}
    if isinstance(x, hist.Hist):
        return list(x.axes[0]), x.view(flow=True).tolist()
    if isinstance(x, ak.Array):
        return str(x.type), x.to_list()
    return (x.dtype.name, x.tolist()) if isinstance(x, (np.ndarray, np.generic)) else x


def _are_close(one, other):
    """A weight that was divided by another is no longer exact in sums."""
    if type(one) is not type(other):
        return False
    if isinstance(one, dict):
        return _are_close(list(one.items()), list(other.items()))
    if isinstance(one, (list, tuple)):
        return len(one) == len(other) and all(map(_are_close, one, other))
    return math.isclose(one, other, rel_tol=1e-12) if isinstance(one, float) else one == other


def _outcome(source, seed, wrap, keeps_all):
    """The error's type, the log, and all else that the caller can see."""
    kept, log, table, events = [], [], np.arange(1.0, ROWS + 1), _events(seed)
    histogram = hist.Hist.new.StrCat([], growth=True).Reg(4, 0, 16).Weight()
    state = {"total": 0.0, "count": 0, "histogram": histogram}
    names = {"log": log, "table": table, "rng": np.random.default_rng(seed), "contextlib": contextlib}
    names.update(ak=ak, np=np, weighted=weighted, selected=selected)
    names["keep"] = kept.append if keeps_all else id
    exec(compile(source, "<random function>", "exec"), names)
    try:
        result = wrap(names["function"])(events, state)
    except (IndexError, ValueError, KeyError) as error:
        return type(error), log, None
    return None, _plain(log), _plain([result, state, events, table])


def mismatch(seed, **settings):
    """None if the function of this seed does the same with and without `fuse`."""
    source = random_source(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        want = _outcome(source, seed, lambda function: function, False)
        # An operation whose result is never used raises nothing, so where one raises, all are used.
        got = _outcome(source, seed, distrag.fuse(fallback="ignore", **settings), want[0] is not None)
    if want[0] is not None:
        # The error may come after later side effects.
        want, got = (want[0], _plain(want[1])), (got[0], _plain(got[1][: len(want[1])]))
    return None if _are_close(want, got) else f"seed {seed}:\n{source}gives  {got},\nand not {want}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0, help="that of the first function")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    options, mismatches = parser.parse_args(), 0
    with ProcessPoolExecutor(options.jobs) as pool:
        seeds = range(options.seed, options.seed + options.count)
        for found in filter(None, pool.map(partial(mismatch, device=options.device), seeds)):
            mismatches += 1
            print(found, flush=True)
    print(f"{options.count} functions, {mismatches} mismatches")
    raise SystemExit(bool(mismatches))


if __name__ == "__main__":
    main()
