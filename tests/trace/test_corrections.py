"""Corrections inside the kernel, against correctionlib itself."""

import gzip
import json
import subprocess
import sys

import awkward as ak
import dask_awkward as dak
import hist
import numpy as np
import pytest

import distrag
from distrag.scheduler import versions
from tests.helpers.samples import assert_fuses, kernels_of
from tests.helpers.scenarios import assert_same_call, flat, reasons_for_pauses

correctionlib = pytest.importorskip("correctionlib")

INPUTS = {"x": "real", "y": "real", "k": "int", "label": "string"}
EDGES = np.linspace(-1.1, 2.3, 8).tolist()  # with 17 digits, which correctionlib does not read exactly
UNIFORM = {"n": 7, "low": -1.1, "high": 2.3}


def definition(name, data, inputs=INPUTS, **more):
    variables = [{"name": key, "type": kind} for key, kind in inputs.items()]
    return {"name": name, "version": 1, "inputs": variables, "output": {"name": "w", "type": "real"}, **more} | (
        {} if data is None else {"data": data}
    )


def load(*corrections, compound=()):
    text = json.dumps({"schema_version": 2, "corrections": corrections, "compound_corrections": compound})
    return correctionlib.CorrectionSet.from_string(text)


def made(data, **more):
    return load(definition("made {up}", data, **more))["made {up}"]


def binning(edges, flow, content=None, variable="x"):
    content = content or [k + 1.5 for k in range(edges["n"] if isinstance(edges, dict) else len(edges) - 1)]
    return {"nodetype": "binning", "input": variable, "edges": edges, "flow": flow, "content": content}


def multibinning(first, second, flow):
    content = [k + 0.25 for k in range(49)]
    return {
        "nodetype": "multibinning",
        "inputs": ["x", "y"],
        "edges": [first, second],
        "flow": flow,
        "content": content,
    }


def category(variable, content, default=None):
    items = [{"key": key, "value": value} for key, value in content.items()]
    return {"nodetype": "category", "input": variable, "content": items, "default": default}


def formula(expression, *parameters):
    given = {"expression": expression, "variables": ["x", "y"], "parameters": parameters}
    return {"nodetype": "formula", "parser": "TFormula", **given}


def around(edges):
    """Each edge, the floats next to it, and values that are far away or no numbers."""
    near = [np.array(edges, float)]
    for _ in range(3):
        near = [np.nextafter(near[0], -np.inf), *near, np.nextafter(near[-1], np.inf)]
    return np.concatenate([*near, [-1e9, 1e9, -np.inf, np.inf, np.nan]])


def grid(first, second):
    x, y = (each.ravel() for each in np.meshgrid(first, second))
    return ak.Array({"x": x, "y": y, "k": np.arange(len(x)) % 9 - 2})


def assert_agree(function, events, rtol=0.0):
    got, want = distrag.fuse(function, fallback="raise")(events), function(events)
    assert want.keys() == got.keys()
    for name in want:
        assert got[name].type == want[name].type, name
        np.testing.assert_allclose(got[name].to_numpy(), want[name].to_numpy(), rtol=rtol, atol=0, err_msg=str(name))


def assert_all_agree(trees, events, rtol=0.0, label="a", **more):
    corrections = {name: made(tree, **more) for name, tree in trees.items()}
    assert_agree(lambda e: {name: c.evaluate(e.x, e.y, e.k, label) for name, c in corrections.items()}, events, rtol)


def edges_in(node, found):
    if isinstance(node, dict):
        pairs = {"binning": lambda: [(node["input"], node["edges"])]}
        pairs["multibinning"] = lambda: zip(node["inputs"], node["edges"], strict=True)
        for variable, edges in pairs.get(node.get("nodetype"), tuple)():
            found.setdefault(variable, set()).update(map(float, edges))
    for child in node.values() if isinstance(node, dict) else node:
        if isinstance(child, (dict, list)):
            edges_in(child, found)
    return found


@pytest.mark.parametrize("file", ["testSF2d.corr.json.gz", "jet_jerc_Summer22_V3.json.gz"])
def test_every_correction_of_the_sample_files(data, file):
    text = gzip.decompress((data / file).read_bytes()).decode()
    known, rng = correctionlib.CorrectionSet.from_string(text), np.random.default_rng(0)
    edges = {"JetA": {0.3, 0.5}, **edges_in(json.loads(text), {})}
    columns = {}
    for name, values in edges.items():
        finite = [x for x in values if np.isfinite(x)]
        pool = np.concatenate([around(sorted(values)), rng.uniform(min(finite), max(finite), 5 * len(values))])
        columns[name] = rng.permutation(np.resize(pool, 20_000))
    corrections = [*known.values(), *known.compound.values()]
    cases = [
        (c, label) for c in corrections for label in (("nom", "up", "down") if c.inputs[-1].type == "string" else [""])
    ]
    for first in range(0, len(cases), 8):  # batches of the same shapes share a kernel
        assert_agree(
            lambda e, batch=cases[first : first + 8]: {
                (c.name, label): c.evaluate(*[label if v.type == "string" else e[v.name] for v in c.inputs])
                for c, label in batch
            },
            ak.Array(columns),
            rtol=1e-11,
        )


def test_bin_edges_and_flow_rules():
    flows = {"clamp": "clamp", "number": -7.0, "formula": formula("x+y")}
    axes = {"listed": EDGES, "uniform": UNIFORM, "open": ["-inf", *EDGES[1:-1], "inf"]}
    trees = {(axis, flow): binning(axes[axis], flows[flow]) for axis in axes for flow in flows}
    trees |= {("multi", flow): multibinning(EDGES, axes["open"], flows[flow]) for flow in flows}
    trees["integer"] = binning([0.0, 1.0, 2.5, 4.0], "clamp", variable="k")
    trees["wrap"] = binning(UNIFORM, "wrap")
    assert_all_agree(trees, grid(around(EDGES), around(EDGES)))


def test_uniform_multibinnings_and_wrapping():
    trees = {
        (k, str(flow)): multibinning(*axes, flow)
        for k, axes in enumerate([(UNIFORM, UNIFORM), (EDGES, UNIFORM)])
        for flow in ("clamp", -7.0, "wrap")
    }
    values = np.concatenate([around(EDGES)[:-3], np.linspace(-9, 9, 11)])
    values = values[(values >= -1.1) | (values < -1.11)]  # just below, a listed axis wraps onto its upper edge
    assert_all_agree(trees | {"wrap": binning(EDGES, "wrap")}, grid(values, values))


def test_the_whole_formula_grammar():
    unary = "log log10 exp erf sqrt abs cos sin tan acos asin atan cosh sinh tanh acosh asinh atanh".split()
    expressions = [f"{name}(x)" for name in unary] + [f"{name}(x, y)" for name in ("atan2", "pow", "max", "min")]
    expressions += [f"x {sign} y" for sign in "|| && == != > < >= <= - + / * ^".split()]
    expressions += ["-x^2", "2^x^[0]", "-2^2*x", "x[1]-[1]*-x[0]/1.5e-1", "x<y==y<[1]||x&&5.", "pow(x,2)+[1]", "3"]
    values = [-2.5, -1, -0.3, 0, 0.5, 1, 2, 7.25, np.inf, np.nan]
    assert_all_agree({text: formula(text, 2.0, 0.7) for text in expressions}, grid(values, values), rtol=1e-13)


def mixed():
    references = [{"nodetype": "formularef", "index": k % 2, "parameters": [k + 0.5, -k]} for k in range(3)]
    by_label = category("label", {"a": 2.0, "π": formula("y*[0]", 3.0), "": references[0]}, default=-1.0)
    inner = [binning([0.0, 1.0 + k, 5.0], "clamp", references[k : k + 2], "y") for k in range(2)]
    by_number = category("k", {4: 1.5, -2: inner[0], 0: by_label, 3: inner[1]}, default=formula("x*x"))
    rewritten = {"nodetype": "transform", "input": "k", "rule": formula("y*2.5"), "content": by_number}
    mirrored = {"nodetype": "transform", "input": "x", "rule": formula("abs(x)"), "content": binning(EDGES, 0.5)}
    content = [by_number, 4, rewritten, references[2], mirrored, by_label, category("k", {1: 9.0}, default=8.0)]
    return made(binning(EDGES, by_number, content), generic_formulas=[formula("[0]+[1]*x"), formula("[0]*y-[1]")])


def test_trees_of_mixed_nodes():
    correction = mixed()
    events = grid(np.linspace(-1.5, 2.5, 41), [-1, -0.6, -0.2, 0.2, 0.6, 1, 1.4, 1.5, 3, 9, np.nan])
    assert_agree(lambda e: {text: correction.evaluate(e.x, e.y, e.k, text) for text in ("a", "π", "?")}, events)


def test_a_column_of_strings():
    correction, labels = mixed(), ["a", "π", "", "other", "a"]
    events = ak.Array({"x": [[1.5, -2.0]] * 5, "y": [0.1, 0.2, 0.3, 0.4, 0.5], "label": labels})
    got = distrag.fuse(lambda e: correction.evaluate(e.x, e.y, 0, e.label), fallback="raise")(events)
    assert got.tolist() == [[correction.evaluate(x, e.y, 0, e.label) for x in e.x.tolist()] for e in events]


def test_compound_corrections():
    two = {"y": "real", "x": "real"}
    parts = [definition("a", formula("1+x/10"), two), definition("b", binning(EDGES, "clamp"), {"x": "real"})]
    rules = {"inputs_update": ["x"], "stack": ["a", "b", "a"]}
    pairs = [("*", "*"), ("+", "last"), ("/", "+"), ("*", "/")]
    stacks = [definition(i + o, None, input_op=i, output_op=o, **rules) for i, o in pairs]
    known = load(*parts, compound=stacks).compound
    events = grid(np.linspace(-2, 3, 30), [1.0])
    assert_agree(lambda e: {name: known[name].evaluate(e.x, e.y, 1, "") for name in known}, events)


def test_numpy_arrays_that_are_made_in_the_call_wait():
    correction = made(binning(EDGES, "clamp", [formula("x + [0] * y", k) for k in range(7)]))

    def function(x):
        factors = correction.evaluate(x.to_numpy(), np.arange(6.0), ak.to_numpy(x > 2), "nominal")
        factors[x > 4] = 1
        return factors, ak.unflatten(factors, 2)

    assert_same_call(function, flat)
    assert reasons_for_pauses() == []


def test_arguments_broadcast():
    correction = made(binning(EDGES, "error", [formula("x*y+[0]", k) for k in range(7)]))
    x = ak.values_astype(ak.Array([[0.5, 99, 1.5], [], None, [-1, None]]), "float32")
    events = ak.Array({"x": x, "n": [1, 2, 3, 4]})
    assert_fuses(
        lambda e: [
            correction.evaluate(e.x[e.x < 9], e.n, 1, "a"),
            correction.evaluate(ak.mask(e.x, e.x < 9), np.float32(2), e.n / 2, "a"),
            correction.evaluate(0.5, ak.sum(e.n), e.n, "a"),
            correction.evaluate(np.linspace(0, 1, 4), e.n, 1, "a"),
        ],
        events,
    )


@pytest.mark.parametrize(
    ("tree", "arguments", "error", "text"),
    [
        (binning(EDGES, "error"), lambda x: (x + 9, x, 0, "a"), RuntimeError, "'x' is outside"),
        (binning(EDGES, "error"), lambda x: (x + np.nan, x, 0, "a"), RuntimeError, "'x' is outside"),
        (multibinning(EDGES, UNIFORM, "error"), lambda x: (x, x + -9, 0, "a"), RuntimeError, "'y' is outside"),
        (multibinning(EDGES, UNIFORM, "error"), lambda x: (x, x + np.nan, 0, "a"), IndexError, "NaN"),
        (category("k", {0: 1.0, 7: 2.0}), lambda x: (x, x, x, "a"), IndexError, "'k' has no category 1"),
        (category("label", {"a": 1.0}), lambda x: (x, x, 0, "{b}"), IndexError, "no category '{b}'"),
        (1.0, lambda x: (x, 1, 0, "a"), RuntimeError, "'y' has the wrong type"),
        (1.0, lambda x: (x, x, 0), ValueError, "number of inputs"),
        (1.0, lambda x: (x, x, 0, x), ValueError, "only allowed"),
    ],
)
def test_errors_have_correctionlibs_types(tree, arguments, error, text):
    correction, x = made(tree), ak.Array([[0.5], [], [1.5, 0.0]])
    with pytest.raises(error):
        correction.evaluate(*arguments(x))
    with pytest.raises(error, match=text):
        distrag.fuse(lambda x: correction.evaluate(*arguments(x)), fallback="raise")(x)


def test_a_node_that_is_not_reached_raises_nothing():
    strict = [category("label", {"b": 1.0}), binning([5.0, 6.0], "error"), 3.0]
    assert_all_agree({"tree": binning([0.0, 1.0, 2.0, 3.0], "error", strict)}, grid([2.5], [0.0]))


def test_the_source_does_not_grow_with_the_bins():
    def source(bins, content):
        correction = made(binning(np.linspace(0, 1, bins + 1).tolist(), "clamp", [content(k) for k in range(bins)]))
        (kernel,) = kernels_of(lambda x: correction.evaluate(x, x, 0, ""), ak.Array([0.5]))
        return kernel.source

    for content in (lambda k: formula("[0]+[1]*log(x)", k, k / 3), lambda k: formula(f"{k}.5+{k}.25*log(x)")):
        assert source(5, content) == source(2000, content)


def test_variations_with_tables_of_their_own_become_one_loop():
    def filled(count):
        rows = [
            [binning([0.0, 1.0 + k, 99.0 + j], "clamp", [k + 0.5, j + 0.25], "y") for j in range(7)]
            for k in range(count)
        ]
        corrections = [made(binning([x + k / 64 for x in EDGES], -1.0, row)) for k, row in enumerate(rows)]

        def fill(e):
            histogram = hist.Hist.new.IntCat(range(20)).Reg(50, -2, 23).Double()
            for k, correction in enumerate(corrections):
                histogram.fill(k, correction.evaluate(e.x, e.y, 0, ""))
            return histogram

        return fill

    events = grid(np.linspace(-2, 3, 40), np.linspace(-1, 30, 20))
    assert_fuses(filled(20), events)
    few, many = (len(kernels_of(filled(count), events)[0].source) for count in (8, 20))
    assert many < 1.1 * few


def test_hashed_random_numbers():
    def noise(distribution, inputs):
        return {"nodetype": "hashprng", "inputs": list(inputs), "distribution": distribution}

    # The hash treats each four inputs together, and the rest one by one.
    trees = {inputs: noise("stdflat", inputs) for inputs in ("x", "kxy", "xyky", "xykxyykxk")}
    events = grid([*np.linspace(-2, 3, 40), -0.0, np.inf, np.nan], np.linspace(-1, 30, 20))
    assert_all_agree(trees, events)
    trees = {"normal": noise("normal", "xyk"), "stdnormal": noise("stdnormal", "xyk")}
    trees["binned"] = binning([-1.0, 0.0, 1.0, 2.0], "clamp", [noise("normal", "y"), 1.0, noise("normal", "k")])
    assert_all_agree(trees, events, rtol=1e-10)  # a number near zero comes from the logarithm of one near 1


def test_in_a_graph():
    correction, events = mixed(), grid(np.linspace(-1.5, 2.5, 41), [0.2, 1.4])
    lazy = dak.from_awkward(events, 3)
    result = correction.evaluate(lazy.x, lazy.y * 2, lazy.k, "π") + 1
    assert len(distrag.explain(result).kernels) == 1
    (got,) = distrag.compute(result, fallback="raise")
    assert got.tolist() == (correction.evaluate(events.x, events.y * 2, events.k, "π") + 1).tolist()


def test_coffeas_wrapper():
    wrapper = pytest.importorskip("coffea.lookup_tools.correctionlib_wrapper").correctionlib_wrapper(mixed())
    events = grid(np.linspace(-1.5, 2.5, 41), [0.2, 1.4])
    want = assert_fuses(lambda e: wrapper(e.x, 0.5, e.k, "a"), events)
    lazy = dak.from_awkward(events, 3)
    assert distrag.compute(wrapper(lazy.x, 0.5, lazy.k, "a"), fallback="raise")[0].tolist() == want.tolist()


def test_optional_libraries_are_not_imported():
    script = "import sys, awkward, distrag; distrag.fuse(lambda x: x)(awkward.Array([1])); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "distrag" in loaded and not {"correctionlib", "coffea", "numba"} & set(loaded)


def test_a_plan_holds_only_the_corrections_that_it_uses():
    table = {"nodetype": "binning", "input": "x", "edges": EDGES, "content": EDGES[1:], "flow": "clamp"}
    stack = {"inputs_update": [], "input_op": "*", "output_op": "*", "stack": ["c7", "c3", "c7"]}
    whole = {
        "description": 'a "corrections": [ in a text',
        "corrections": [definition(f"c{k}", table, {"x": "real"}) for k in range(200)],
        "compound_corrections": [definition("both", None, {"x": "real"}, **stack)],
        "schema_version": 2,
    }
    corrections = correctionlib.CorrectionSet.from_string(text := json.dumps(whole, indent=1))
    used = [corrections["c5"], corrections.compound["both"]]
    packed, x = versions.pack(used), np.concatenate([EDGES, np.nextafter(EDGES, 0)])
    assert len(packed) < len(text) / 20
    assert [each.evaluate(x).tolist() for each in versions.unpack(packed)] == [y.evaluate(x).tolist() for y in used]
