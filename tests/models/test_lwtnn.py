"""correctionlib's `lwtnn` nodes, against correctionlib."""

import json

import awkward as ak
import numpy as np
import pytest

import distrag

correctionlib = pytest.importorskip("correctionlib")
RANDOM = np.random.default_rng(5)


def dense(inputs, outputs, activation="linear"):
    weights, bias = RANDOM.normal(size=inputs * outputs) / inputs**0.5, RANDOM.normal(size=outputs)
    return {"architecture": "dense", "weights": weights.tolist(), "bias": bias.tolist(), "activation": activation}


def network(*layers):
    inputs = [{"name": "n", "offset": -2, "scale": 0.5}, {"name": "x", "offset": 0.1, "scale": 1.5}]
    finalizer = {"nodetype": "formula", "parser": "TFormula", "expression": "x-[0]*y", "parameters": [2.0]}
    opaque = {"inputs": inputs, "layers": layers, "outputs": ["p", "q"]}
    return {"nodetype": "lwtnn", "opaque": opaque, "finalizer": {**finalizer, "variables": ["q", "p"]}}


def test_every_layer_and_activation():
    with_alpha = [{"function": name, "alpha": 0.3} for name in ("elu", "leakyrelu", "swish")]
    activations = ["linear", "sigmoid", "hard_sigmoid", "rectified", "tanh", "abs", "softmax", "elu", *with_alpha]
    networks = [network(dense(2, 5, activation), dense(5, 2)) for activation in activations]
    networks.append(
        network(
            {**dense(1, 2), "architecture": "normalization"},
            {"architecture": "maxout", "sublayers": [dense(2, 37), dense(2, 37)]},
            {
                "architecture": "highway",
                "activation": "tanh",
                "components": {"t": dense(37, 37), "carry": dense(37, 37)},
            },
            {"architecture": "dense", "weights": [], "bias": [], "activation": "rectified"},
            dense(37, 2, "softmax"),
        )
    )
    data = {"nodetype": "category", "input": "n", "content": [{"key": k, "value": x} for k, x in enumerate(networks)]}
    inputs = [{"name": "x", "type": "real"}, {"name": "n", "type": "int"}]
    described = {"name": "net", "version": 1, "inputs": inputs, "output": {"name": "y", "type": "real"}, "data": data}
    correction = correctionlib.CorrectionSet.from_string(json.dumps({"schema_version": 2, "corrections": [described]}))[
        "net"
    ]
    values = np.r_[RANDOM.normal(size=40), 0, 60, -60, np.nan]
    x, n = ak.Array([values.tolist()] * len(networks)), ak.Array(np.arange(len(networks)))
    found = distrag.fuse(correction.evaluate, fallback="raise")(x, n)
    assert not distrag.report().pauses
    np.testing.assert_allclose(ak.to_numpy(found), ak.to_numpy(correction.evaluate(x, n)), rtol=1e-11, atol=1e-13)
