"""`distrag.model` on ONNX graphs, against ONNX Runtime."""

import itertools

import awkward as ak
import dask_awkward as dak
import numpy as np
import pytest

import distrag
from distrag.gpu.codegen import drivers
from distrag.trace.libraries.models.onnx.sessions import RULES
from tests.helpers.compare import assert_same
from tests.helpers.models import around, assert_scores, columns, features, scored_in_one_call
from tests.helpers.samples import kernels_of

onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
helper, FLOAT = onnx.helper, onnx.TensorProto.FLOAT
ML = frozenset(x.name for x in onnx.defs.get_all_schemas() if x.domain == "ai.onnx.ml")
THRESHOLDS = [-1.5, -0.1, 0.0, 0.3, 2.0, 5.0, np.inf]


class Builder:
    """`builder.Add(x, 1.0)` adds a node, and gives the name of its output. Other operands become constants."""

    def __init__(self, rows="rows"):
        self.rows, self.nodes, self.constants, self.random = rows, [], [], np.random.default_rng(0)

    def __getattr__(self, operator):
        def add(*inputs, outputs=1, **attributes):
            names = [f"{operator}{len(self.nodes)}_{k}" for k in range(outputs)]
            domain = "ai.onnx.ml" if operator in ML else ""
            self.nodes.append(
                helper.make_node(operator, list(map(self.name, inputs)), names, domain=domain, **attributes)
            )
            return names[0] if outputs == 1 else names

        return add

    def name(self, x):
        if isinstance(x, str):
            return x
        array = np.asarray(x)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        self.constants.append(onnx.numpy_helper.from_array(array, f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def weights(self, *shape):
        return self.random.normal(size=shape) / shape[0] ** 0.5

    def model(self, *outputs, inputs=(("x", (4,)),)):
        given = [helper.make_tensor_value_info(name, FLOAT, [self.rows, *shape]) for name, shape in inputs]
        graph = helper.make_graph(
            self.nodes, "g", given, list(map(helper.make_empty_tensor_value_info, outputs)), self.constants
        )
        return helper.make_model(
            graph, ir_version=9, opset_imports=[helper.make_opsetid("", 20), helper.make_opsetid("ai.onnx.ml", 3)]
        )

    def trees(self, prefix, outputs, depth=4, weights=(-1, 1), **attributes):
        """Six random trees with every kind of test. `outputs` gives those that each tree adds to."""
        nodes, leaves = [], []
        for tree in range(6):
            numbers, random = itertools.count(1), self.random
            stack = [(0, 0)]
            while stack:
                number, level = stack.pop()
                if level == depth or (level > 2 and random.random() < 0.4):
                    nodes.append((tree, number, 0, "LEAF", 0.0, 0, 0, 0))
                    leaves += [(tree, number, output, random.uniform(*weights)) for output in outputs(tree)]
                    continue
                below, mode = (next(numbers), next(numbers)), str(random.choice("LEQ LT GTE GT EQ NEQ".split()))
                test = int(random.integers(4)), f"BRANCH_{mode}", random.choice(THRESHOLDS), int(random.integers(2))
                nodes.append((tree, number, *test, *below))
                stack += [(child, level + 1) for child in below]
        keys = "treeids nodeids featureids modes values missing_value_tracks_true truenodeids falsenodeids".split()
        attributes |= {f"nodes_{key}": x for key, x in zip(keys, zip(*nodes, strict=True), strict=True)}
        keys = "treeids nodeids ids weights".split()
        return attributes | {f"{prefix}_{key}": x for key, x in zip(keys, zip(*leaves, strict=True), strict=True)}


def answers(model, rows):
    """ONNX Runtime's, side by side."""
    session = runtime.InferenceSession(model.SerializeToString())
    found = np.hstack([x.reshape(len(rows), -1) for x in session.run(None, {"x": rows})])
    return found[:, 0] if found.shape[1] == 1 else found


def forests():
    b = Builder()

    def classifier(classes, outputs, **attributes):
        return b.TreeEnsembleClassifier(
            "x", outputs=2, **b.trees("class", outputs, classlabels_int64s=range(classes), **attributes)
        )[1]

    return b.model(
        b.TreeEnsembleRegressor("x", **b.trees("target", lambda _: [0], depth=11, n_targets=1, base_values=[0.5])),
        b.TreeEnsembleRegressor("x", **b.trees("target", lambda _: [0, 1], n_targets=2, aggregate_function="AVERAGE")),
        classifier(3, lambda tree: [tree % 3], post_transform="SOFTMAX", base_values=[0.1, 0.2, 0.3]),
        classifier(2, lambda _: [0], post_transform="LOGISTIC", base_values=[0.2]),
        classifier(2, lambda _: [0], weights=(0, 1 / 6)),
        classifier(2, lambda _: [0]),
    )


def network():
    b = Builder()
    x = b.Scaler(
        b.Imputer("x", imputed_value_floats=[1.0, 2, 3, 4], replaced_value_float=np.nan), offset=[0.5], scale=[0.5]
    )
    wide = b.Gemm(b.Dropout(b.Identity(x)), b.weights(4, 41).T, b.weights(41), transB=1, alpha=0.5, beta=2.0)
    wide = b.BatchNormalization(b.Relu(wide), b.weights(41), b.weights(41), b.weights(41), np.linspace(1, 2, 41))
    h = b.LayerNormalization(b.MatMul(wide, b.weights(41, 6)), b.weights(6) * 4, b.weights(6))
    size = b.Add(b.Abs(h), 1.0)
    rows = b.Unsqueeze(b.Gather(b.Shape(h), 0), b.Constant(value_ints=[0]))
    cube = b.Transpose(b.Reshape(h, b.Concat(rows, [2, -1], axis=0)), perm=[0, 2, 1])
    tests = [getattr(b, name)(h, 0.1) for name in "Less LessOrEqual Greater GreaterOrEqual Equal".split()]
    unary = "Neg Exp Tanh Sin Cos Floor Ceil Erf Sigmoid HardSigmoid HardSwish LeakyRelu ThresholdedRelu Elu Selu Celu"
    parts = [
        *[getattr(b, name)(h) for name in f"{unary} Gelu Softplus Softsign Mish Softmax LogSoftmax".split()],
        *[getattr(b, name)(size) for name in ("Sqrt", "Log", "Reciprocal")],
        *[getattr(b, name)(size, b.weights(6)) for name in "Sub Mul Div Pow Min Max Sum".split()],
        *[getattr(b, f"Reduce{name}")(h, [1]) for name in "Sum Prod Mean SumSquare L2 Max Min".split()],
        *[b.Normalizer(h, norm=norm) for norm in ("MAX", "L1", "L2")],
        *[b.CastLike(test, h) for test in (*tests, b.And(*tests[:2]), b.Or(b.Not(tests[0]), tests[4]))],
        b.Where(b.IsNaN("x"), b.ConstantOfShape(b.Shape("x")), x),
        b.Gelu(h, approximate="tanh"),
        b.ReduceMean(cube, [1], keepdims=0),
        b.PRelu(h, b.weights(6)),
        b.Clip(h, "", 0.5),
        b.Cast(b.ArgMax(h, axis=1), to=FLOAT),
        b.Flatten(b.Softmax(b.MatMul(cube, b.weights(2, 2)), axis=1)),
        b.Squeeze(b.Slice(cube, [-1, 0], [-9, 1], [1, 2], [-2, 1]), [2]),
        b.Expand(b.ArrayFeatureExtractor(b.Split(h, [2, 4], axis=1, outputs=2)[1], [3]), [1, 2]),
        b.LinearRegressor(x, coefficients=b.weights(8), intercepts=[1.0, 2.0], targets=2),
        b.LinearClassifier(
            x,
            outputs=2,
            coefficients=b.weights(8),
            intercepts=[1.0, 2.0],
            classlabels_ints=[0, 1],
            post_transform="LOGISTIC",
        )[1],
    ]
    return b.model(b.Concat(*parts, axis=1))


def test_every_operator_gives_onnx_runtimes_answers():
    models, rows = {"forests": forests(), "network": network()}, around(THRESHOLDS)
    used = {node.op_type for model in models.values() for node in model.graph.node}
    assert RULES.keys() - used == {"ZipMap", "Swish"}  # the first is tested below, and the second needs opset 24
    for name, given in (("forests", rows), ("network", features(300))):
        found = scored_in_one_call({name: distrag.model(models[name])}, given)[name]
        assert_scores(found, answers(models[name], given), name, tolerance=5e-5)


def test_files_as_exporters_write_them(tmp_path):
    """With a fixed number of rows, several inputs, weights in a second file, or labels and a dict for each row."""
    models, rows, wanted = {}, features(21, missing=0), {}
    for batch in (1, 8):
        b = Builder(batch)
        first, second = b.weights(3, 40), b.weights(40, 1)
        joined = b.Concat(b.Reshape("left", [batch, 2]), b.Unsqueeze("right", [1]), axis=1)
        model = b.model(
            b.Squeeze(b.MatMul(b.MatMul(joined, first), second)),
            inputs=[("unused", ()), ("left", (1, 2)), ("right", ())],
        )
        onnx.save(model, tmp_path / f"{batch}.onnx", save_as_external_data=True, size_threshold=100)
        models[batch], wanted[batch] = (
            distrag.model(tmp_path / f"{batch}.onnx"),
            (rows[:, 1:] @ first @ second)[:, 0].astype(np.float32),
        )
    b = Builder()
    label, scores = b.TreeEnsembleClassifier(
        "x", outputs=2, **b.trees("class", lambda k: [k % 3], classlabels_strings=[*"bcl"])
    )
    wanted["labelled"] = answers(b.model(scores), rows)
    models["labelled"] = distrag.model(b.model(label, b.ZipMap(scores, classlabels_strings=[*"bcl"])))
    found = scored_in_one_call(models, rows)
    for name, model in models.items():
        assert_scores(found[name], wanted[name], name, tolerance=1e-5)
        assert_scores(model(*rows.T), wanted[name], name, tolerance=1e-5)
    (kernel,) = kernels_of(lambda *given: ak.sum(models[8](*given)), *columns(rows))
    nvrtc = pytest.importorskip("distrag.gpu.codegen.nvrtc", exc_type=ImportError)
    assert nvrtc.compile_module(drivers.rows_source(kernel), "sm_90")


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda b: b.CumSum("x", 1), "its operator CumSum is not fused"),
        (lambda b: b.Softmax("x", axis=0), "its operator Softmax is not fused across rows"),
    ],
)
def test_a_model_that_is_not_fused_runs_through_its_library(build, reason):
    b, rows = Builder(), features(12, missing=0)
    graph = b.model(build(b))
    model, jets = distrag.model(graph), ak.unflatten(ak.zip(dict(zip("abcd", columns(rows), strict=True))), [5, 0, 7])
    wanted = ak.unflatten(ak.from_numpy(answers(graph, rows)), [5, 0, 7]) * 2

    def analysis(jets):
        return model(jets.a, jets.b, jets.c, jets.d) * 2

    with pytest.warns(distrag.FallbackWarning, match=reason):
        assert_same(wanted, distrag.fuse(analysis)(jets))
    with distrag.enable(), pytest.warns(distrag.FallbackWarning, match=reason):
        assert_same(wanted, analysis(dak.from_awkward(jets, 1)).compute(scheduler="sync"))


def test_damaged_and_unsuitable_files_are_named(tmp_path):
    whole, b = network().SerializeToString(), Builder()
    contents = {
        "is damaged": whole[: len(whole) // 2],
        "is neither an XGBoost nor an ONNX model": b"tree\nversion=v4\n",
        "a fixed count of numbers": b.model(b.Relu("x"), inputs=[("x", ("jets", 4))]).SerializeToString(),
        "numbers for each row": b.model(b.ReduceSum("x")).SerializeToString(),
    }
    for problem, content in contents.items():
        (tmp_path / "model.onnx").write_bytes(content)
        with pytest.raises(ValueError, match=f"model.onnx' .*{problem}"):
            distrag.model(tmp_path / "model.onnx")
