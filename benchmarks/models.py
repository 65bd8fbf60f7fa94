"""Trained models on 20 features: distrag against XGBoost and ONNX Runtime, each with its input already in its own form.

python -m benchmarks.models [--device gpu] [--rows N]

On the CPU, all get one core and the times are CPU times. Against a GPU, the libraries get all the cores.
"""

import argparse
import os
import statistics
import time
from itertools import pairwise

import awkward as ak
import numpy as np
import onnx
import onnxruntime
import xgboost

import distrag
from benchmarks.reporting.timing import hardware, header, row, timed_on_gpu

FEATURES = 20
# The libraries' rates do not grow beyond so many rows for each core.
PEER_ROWS = 100_000


def trees(rng, cores):
    features = rng.standard_normal((20_000, FEATURES), np.float32)
    signal = features[:, 0] * features[:, 1] + np.sin(features @ rng.normal(size=FEATURES))
    labels = signal + rng.normal(size=len(signal)) > 0
    settings = {"max_depth": 6, "objective": "binary:logistic", "nthread": cores}
    booster = xgboost.train(settings, xgboost.DMatrix(features, labels), 300)
    return booster, booster.inplace_predict


def network(rng, cores):
    helper, widths, nodes, constants = onnx.helper, (FEATURES, 64, 64, 64, 1), [], []
    for k, shape in enumerate(pairwise(widths)):
        for name, size in ((f"weights{k}", shape), (f"bias{k}", shape[1])):
            constants.append(onnx.numpy_helper.from_array(rng.standard_normal(size, np.float32) / 6, name))
        nodes.append(helper.make_node("Gemm", [f"x{k}", f"weights{k}", f"bias{k}"], [f"sums{k}"]))
        nodes.append(helper.make_node("Relu" if shape[1] > 1 else "Sigmoid", [f"sums{k}"], [f"x{k + 1}"]))
    given = helper.make_tensor_value_info("x0", onnx.TensorProto.FLOAT, ["rows", FEATURES])
    graph = helper.make_graph(nodes, "network", [given], [helper.make_empty_tensor_value_info("x4")], constants)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    def predict(matrix):
        """In batches that stay in the cache, which is faster than all at once."""
        batches = np.split(matrix, range(1024 * cores, len(matrix), 1024 * cores))
        return np.concatenate([session.run(None, {"x0": batch})[0][:, 0] for batch in batches])

    return model, predict


def median_ms(function, clock, repeats=5):
    """The result, and the time of the calls after the first."""
    result, times = function(), []
    for _ in range(repeats):
        start = clock()
        function()
        times.append(clock() - start)
    return result, 1e3 * statistics.median(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=("cpu", "gpu"), default="cpu")
    parser.add_argument("--rows", type=int, help="by default 100,000, and on a GPU 20 million")
    options, rng = parser.parse_args(), np.random.default_rng(0)
    on_gpu = options.device == "gpu"
    if not on_gpu:
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    cores, clock = len(os.sched_getaffinity(0)), time.perf_counter if on_gpu else time.process_time
    features = rng.standard_normal((FEATURES, options.rows or (20_000_000 if on_gpu else PEER_ROWS)), np.float32)
    columns = [ak.Array(column, backend="cuda" if on_gpu else "cpu") for column in features]
    matrix = np.ascontiguousarray(features[:, : PEER_ROWS * cores].T)

    print(f"{hardware(options.device)}, against {cores} core(s) of {hardware('cpu')}\n")
    header("million rows a second", "library", "distrag", "ratio")
    for name, make in {"300 trees of depth 6, XGBoost": trees, "3 layers of 64, ONNX Runtime": network}.items():
        source, predict = make(rng, cores)
        fused = distrag.fuse(distrag.model(source), device=options.device, fallback="raise")
        wanted, peer_ms = median_ms(lambda predict=predict: predict(matrix), clock)

        def score(fused=fused):
            return fused(*columns)

        found, own_ms = timed_on_gpu(score, 5) if on_gpu else median_ms(score, clock)
        np.testing.assert_allclose(ak.to_numpy(found[: len(wanted)]), wanted, atol=1e-5)
        peer, own = len(wanted) / peer_ms / 1e3, len(found) / own_ms / 1e3
        row(name, peer, own, own / peer)


if __name__ == "__main__":
    main()
