"""The ADL queries as event loops that Numba compiles, over the same flat buffers as the hand-written kernels."""

import math
from collections import namedtuple

import numpy as np
from numba import njit

f4 = np.float32
Lists = namedtuple("Lists", "offsets pt eta phi mass charge")
compiled = njit(error_model="numpy", forceinline=True)


@compiled
def fill(bins, x):
    bins[0 if x < 0 else 1 + int(x * f4(0.5)) if x < 200 else 101] += 1


@compiled
def p4(lists, k):
    pt, z = lists.pt[k], lists.pt[k] * math.sinh(lists.eta[k])
    energy = math.sqrt(pt * pt + z * z + lists.mass[k] * lists.mass[k])
    return pt * math.cos(lists.phi[k]), pt * math.sin(lists.phi[k]), z, energy


@compiled
def plus(a, b):
    return a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]


@compiled
def mass(p):
    return math.sqrt(max(p[3] * p[3] - p[0] * p[0] - p[1] * p[1] - p[2] * p[2], f4(0)))


@compiled
def span(lists, event):
    return range(lists.offsets[event], lists.offsets[event + 1])


@compiled
def q1(bins, met, met_phi, jets, muons, electrons):
    for x in met:
        fill(bins, x)


@compiled
def q2(bins, met, met_phi, jets, muons, electrons):
    for x in jets.pt[: jets.offsets[len(met)]]:
        fill(bins, x)


@compiled
def q3(bins, met, met_phi, jets, muons, electrons):
    for k in range(jets.offsets[len(met)]):
        if abs(jets.eta[k]) < 1:
            fill(bins, jets.pt[k])


@compiled
def q4(bins, met, met_phi, jets, muons, electrons):
    for event in range(len(met)):
        count = 0
        for k in span(jets, event):
            count += jets.pt[k] > 40
        if count >= 2:
            fill(bins, met[event])


@compiled
def q5(bins, met, met_phi, jets, muons, electrons):
    for event in range(len(met)):
        found = False
        for a in span(muons, event):
            for b in range(a + 1, muons.offsets[event + 1]):
                if not found and muons.charge[a] != muons.charge[b]:
                    found = 60 < mass(plus(p4(muons, a), p4(muons, b))) < 120
        if found:
            fill(bins, met[event])


@compiled
def q6(bins, met, met_phi, jets, muons, electrons):
    vectors = [p4(jets, 0)]
    for event in range(len(met)):
        if len(span(jets, event)) < 3:
            continue
        vectors.clear()
        for k in span(jets, event):
            vectors.append(p4(jets, k))
        nearest, best = f4(np.inf), vectors[0]
        for a in range(len(vectors)):
            for b in range(a + 1, len(vectors)):
                pair = plus(vectors[a], vectors[b])
                for c in range(b + 1, len(vectors)):
                    total = plus(pair, vectors[c])
                    gap = abs(mass(total) - f4(172.5))
                    if gap < nearest:
                        nearest, best = gap, total
        fill(bins, math.sqrt(best[0] * best[0] + best[1] * best[1]))


@compiled
def is_near(eta, phi, leptons, event):
    near = False
    for k in span(leptons, event):
        if leptons.pt[k] > 10:
            turn = abs(phi - leptons.phi[k])
            near |= (eta - leptons.eta[k]) ** 2 + min(turn, f4(2 * np.pi) - turn) ** 2 < 0.16
    return near


@compiled
def q7(bins, met, met_phi, jets, muons, electrons):
    for event in range(len(met)):
        total = f4(0)
        for k in span(jets, event):
            eta, phi = jets.eta[k], jets.phi[k]
            if jets.pt[k] > 30 and not is_near(eta, phi, muons, event) and not is_near(eta, phi, electrons, event):
                total += jets.pt[k]
        fill(bins, total)


@compiled
def q8(bins, met, met_phi, jets, muons, electrons):
    for event in range(len(met)):
        if len(span(electrons, event)) + len(span(muons, event)) < 3:
            continue
        nearest, pair = f4(np.inf), (-1, -1, -1)
        for flavour, leptons in enumerate((electrons, muons)):
            for a in span(leptons, event):
                for b in range(a + 1, leptons.offsets[event + 1]):
                    if leptons.charge[a] != leptons.charge[b]:
                        gap = abs(mass(plus(p4(leptons, a), p4(leptons, b))) - f4(91.2))
                        if gap < nearest:
                            nearest, pair = gap, (flavour, a, b)
        pt, phi = f4(-1), f4(0)
        for flavour, leptons in enumerate((electrons, muons)):
            for k in span(leptons, event):
                if leptons.pt[k] > pt and (flavour != pair[0] or (k != pair[1] and k != pair[2])):
                    pt, phi = leptons.pt[k], leptons.phi[k]
        if pair[0] >= 0:
            fill(bins, math.sqrt(f4(2) * pt * met[event] * (f4(1) - math.cos(phi - met_phi[event]))))


def on_cpu(query, columns):
    """A function that runs the query over `adl.columns`, and gives the bin counts."""
    no_charge = {"charge": np.zeros(0, np.int32)}
    lists = [
        Lists(offsets, *map({**no_charge, **fields}.get, Lists._fields[1:]))
        for offsets, fields in map(columns.get, ("Jet", "Muon", "Electron"))
    ]

    def run():
        bins = np.zeros(102, np.int64)
        globals()[query](bins, columns["MET"][1]["pt"], columns["MET"][1]["phi"], *lists)
        return bins

    return run
