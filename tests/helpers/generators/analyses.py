"""Random analyses with corrections, shifts and regions, which the passes turn into tables, loops and nested cuts.

python -m tests.helpers.generators.analyses FIRST_SEED COUNT [--device gpu]
"""

import argparse
import random
import sys
import textwrap
from collections import Counter

import awkward as ak
import correctionlib.schemav2 as schema
import hist
import numpy as np

import distrag
from distrag.compiler.inspection import verifying
from distrag.compiler.passes import body as bodies
from tests.helpers.compare import assert_same

# Each is a factor near one for the objects `o`.
CORRECTIONS = [
    "1 + 0.1 * np.tanh(np.log(o.pt) * np.exp(-abs(o.eta)))",
    "1 + lookups[0].evaluate(o.eta, o.pt)",
    "(1 + lookups[1].evaluate(o.eta, o.pt)) * np.sqrt(1 + 0.01 * e.met / o.pt)",
    "ak.where(o.tag > 0.5, 1 + 0.1 * np.sin(o.pt) * np.cos(o.eta), 1 + lookups[2].evaluate(o.eta, o.pt))",
    "1 + 0.02 * ak.sum(np.exp(-abs(gaps(o, e.muons))), axis=2)",
]
SELECTIONS = [
    "o[o.pt > 20]",
    "o[(o.pt > 15) & (abs(o.eta) < 2)]",
    "o[(o.tag > 0.8) | (o.pt > 25)]",
    "o[(o.tag > 0.1) & ak.all(np.sqrt(abs(gaps(o, e.muons[e.muons.pt > 20]))) > 0.4, axis=2)]",
    "o[ak.argsort(o.pt, axis=1, ascending=False)]",
    "ak.concatenate([o, e.muons], axis=1)",
    "o[:, 1:]",
    "o",
]
# The shift `k` of the jets' `pt`.
SHIFTS = [
    "o.pt * (1 + 0.03 * (k - 2))",
    "o.pt * signed(k, lookups[k // 2].evaluate(o.eta, o.pt))",
    "o.pt * signed(k, 0.1 * np.exp(-o.tag * o.tag) * np.log1p(abs(o.eta)))",
    "o.pt * (1 + 0.2 * o[('tag', 'up', 'down')[k % 3]]) * (1 - 0.02 * k)",
    "o.pt * (1 + lookups[k].evaluate(o.eta, o.pt)) if k else o.pt",
]
CUTS = [
    "e.trigger",
    "e.met > 20 + k",
    "ak.num(e.muons[e.muons.pt > 15]) == 1",
    "ak.num(o) >= 2",
    "ak.num(o) > 2",
    "ak.num(o) < 4",
    "ak.sum(o.tag > 0.6, axis=1) >= 1",
    "ak.sum(o.tag > 0.6, axis=1) == 1",
    "ak.any(o.pt > 50, axis=1)",
    "ak.sum(o.pt, axis=1) > 60",
]
REGIONS = [
    "{0} & {1}",
    "{0} & {1} & ~{2}",
    "({0} | {1}) & {2}",
    "(packed({0}, {1}, {2}) & np.uint32(5)) == 5",
    "(packed({0}, {1}, {2}) & np.uint32(7)) == 3",
    "(packed({0}, {1}, {2}) & np.uint32(6)) != 0",
]
# A number for each event, or a list of them.
OBSERVABLES = [
    "ak.sum(o.pt, axis=1)",
    "ak.fill_none(ak.max(o.pt, axis=1), -1)",
    "ak.fill_none(ak.firsts(o.pt), -1)",
    "ak.fill_none(ak.pad_none(o.pt, 2)[:, 1], -1)",
    "ak.fill_none(ak.firsts(o.pt[ak.argmin(o.eta, axis=1, keepdims=True)]), -1)",
    "ak.fill_none(ak.firsts(o.pt * np.cosh(o.eta)), 0) + ak.fill_none(ak.firsts(np.exp(o.tag[:, ::-1])), 0)",
    "best(o, 2)",
    "best(o, 3)",
    "o.pt",
    "o.pt[o.tag > 0.5] * 2",
    "e.met",
]
WEIGHTS = [
    "e.weight",
    "e.weight * ak.prod(1 + lookups[3].evaluate(o.eta, o.pt), axis=1)",
    "e.weight * np.exp(-e.met / 99)",
]


def gaps(objects, others):
    a, b = ak.unzip(ak.cartesian([objects.eta, others.eta], nested=True))
    return a - b


def signed(k, size):
    return 1 - size if k % 2 else 1 + size


def packed(*cuts):
    word = cuts[0] * np.uint32(1)
    for k, cut in enumerate(cuts[1:], 1):
        word = word | cut * np.uint32(1 << k)
    return word


def best(objects, count):
    members = ak.unzip(ak.combinations(objects, count))
    key, total = sum(x.pt * np.cos(x.eta) for x in members), sum(x.pt for x in members)
    return ak.fill_none(ak.firsts(total[ak.argmax(key, axis=1, keepdims=True)]), -1)


def fill(out, name, label, values, weight, passed):
    if name not in out:
        out[name] = hist.Hist.new.StrCat([], growth=True).Reg(40, 0, 200).Weight()
    values, weight = ak.broadcast_arrays(values[passed], weight[passed])
    out[name].fill(label, ak.flatten(values, axis=None), weight=ak.flatten(weight, axis=None))


def random_source(seed):
    rng = random.Random(seed)
    before = [f"o = {rng.choice(SELECTIONS)}" for _ in range(rng.randint(0, 2))]
    before.insert(rng.randint(0, len(before)), f"o = ak.with_field(o, o.pt * ({rng.choice(CORRECTIONS)}), 'pt')")
    lines = [f"o = ak.with_field(o, {rng.choice(SHIFTS)}, 'pt')", f"o = {rng.choice(SELECTIONS[:5])}"]
    lines += [f"c{k} = {cut}" for k, cut in enumerate(rng.sample(CUTS, 4))] + [f"w = {rng.choice(WEIGHTS)}"]
    observables, own = rng.sample(OBSERVABLES, rng.randint(1, 2)), rng.choice(["", "", " {k}"])
    for region in range(rng.choice([1, 2, 3, 12])):
        lines.append("passed = " + rng.choice(REGIONS).format(*rng.sample(["c0", "c1", "c2", "c3"], 3)))
        for k, values in enumerate(observables):
            lines.append(f"fill(out, f'h{k}{own}', f'{region} {{k}}', {values}, w, passed)")
    if rng.random() < 0.4:
        lines.append(f"if k == 0: fill(out, 'h0{own}'.format(k=k), '2w', {observables[0]}, w * 2, passed)")
    if rng.random() < 0.3:
        lines.append("out[f'cutflow {k}'] = {'two': ak.sum(c0 & c1), 'all': ak.sum(w[c0 & c1 & passed])}")
    if rng.random() < 0.3:
        lines.append(f"out[f'mask {{k}}'] = {rng.choice(['c0 & c1 & ~c2', 'ak.where(c0 & c3, ak.num(o), 0)'])}")
    if rng.random() < 0.2:
        lines.append(f"out[f'values {{k}}'] = ({observables[0]})[passed]")
    if rng.random() < 0.2:
        lines.append("out[f'first {k}'] = ak.sum(o.pt[ak.num(o) > (-1 if strict else 0)][:, 0])")
    loop = [f"for k in range({rng.choice([1, 2, 3, 4, 6])}):", "    o = corrected", *[f"    {line}" for line in lines]]
    body = ["out, o = {}, e.jets", *before, "corrected = o", *loop, "return out"]
    return "def analysis(e, strict):\n" + textwrap.indent("\n".join(body), "    ")


def random_lookups(rng):
    def lookup(k):
        edges = [np.linspace(-3, 3, 4 + k).tolist(), np.geomspace(5, 200, 3 + k % 3).tolist()]
        content = rng.uniform(-0.2, 0.2, (3 + k) * (2 + k % 3)).tolist()
        data = schema.MultiBinning(
            nodetype="multibinning", inputs=["eta", "pt"], edges=edges, content=content, flow="clamp"
        )
        eta, pt, size = (schema.Variable(name=name, type="real") for name in ("eta", "pt", "size"))
        return schema.Correction(name=f"lookup{k}", version=1, inputs=[eta, pt], output=size, data=data).to_evaluator()

    return [lookup(k) for k in range(6)]


def random_events(rng, count):
    """Some lists are empty, and a few are too long for a thread's own tables."""

    def objects(counts):
        total = counts.sum()
        fields = {"pt": 5 + rng.exponential(30, total), "eta": rng.normal(0, 1.5, total)}
        return ak.unflatten(ak.zip(fields | {name: rng.random(total) for name in ("tag", "up", "down")}), counts)

    jets = rng.poisson(3.5, count)
    jets[rng.choice(count, 3)] = 20, 40, 70
    scalars = {"met": rng.exponential(40, count), "weight": rng.random(count), "trigger": rng.random(count) < 0.6}
    return ak.Array({"jets": objects(jets), "muons": objects(rng.poisson(1.2, count)), **scalars})


def _outcome(function, *args):
    try:
        return function(*args)
    except IndexError:
        return {"raises": True}


def compare(seed, count=300, **settings):
    """Raises `AssertionError` unless the fused analysis does what the eager one does. Gives the passes that acted."""
    rng, source = np.random.default_rng(seed), random_source(seed)
    names, events = {**globals(), "lookups": random_lookups(rng)}, random_events(rng, count)
    exec(source, names)
    acted, last = set(), None

    def observe(name, body):
        nonlocal last
        before, last = last, Counter(body.statements)
        if last != before:
            acted.add(name)

    bodies.observers.append(observe)
    try:
        got = _outcome(distrag.fuse(names["analysis"], fallback="raise", **settings), events, seed % 2)
    finally:
        bodies.observers.remove(observe)
    assert_same(_outcome(names["analysis"], events, seed % 2), got, f"seed {seed}:\n{source}\n")
    return acted


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--events", type=int, default=300)
    parser.add_argument("--device", choices=("cpu", "gpu"), default="cpu")
    options, acted, mismatches = parser.parse_args(), Counter(), 0
    for seed in range(options.first, options.first + options.count):
        try:
            with verifying():
                acted.update(passes := compare(seed, options.events, device=options.device))
            print(seed, *sorted(passes), flush=True)
        except AssertionError as error:
            mismatches += 1
            print("MISMATCH", seed, error, flush=True)
    print(f"{mismatches} mismatches; programs that each pass changed: {dict(acted)}")
    return 1 if mismatches else 0


if __name__ == "__main__":
    sys.exit(main())
