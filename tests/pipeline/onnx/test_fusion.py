"""Cuts leave whole the groups of nodes that onnxruntime fuses."""

from collections import Counter

import onnx
import onnxruntime
import pytest
from stages import X, attempt, check, save, split

WEIGHTS = "{" + ", ".join(str(n % 7 - 3) for n in range(16)) + "}"


def kernels(path):
    """The operators that are left once onnxruntime has fused what it can."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path.with_suffix(".fused"))
    onnxruntime.InferenceSession(str(path), options)
    graph = onnx.load(options.optimized_model_filepath, format="protobuf").graph
    return Counter(node.op_type for node in graph.node)


def assert_same_kernels(model, stages):
    parts = [kernels(model.parent / f"out/stage{stage}.onnx") for stage in range(stages)]
    assert sum(parts, Counter()) == kernels(model)


def quantised(tmp_path):
    """`d0` is read twice, so each of its readers needs its own DequantizeLinear."""
    pair = "q{0} = QuantizeLinear({1}, s, z) d{0} = DequantizeLinear(q{0}, s, z)".format
    text = f"""g (float[n,4] x) => (float[n,4] d3)
        <float s = {{0.25}}, uint8 z = {{128}}, int8[4,4] w = {WEIGHTS}> {{
        {pair(0, "x")} v = DequantizeLinear(w, s)
        m1 = MatMul(d0, v) {pair(1, "m1")}
        m2 = MatMul(d1, v) {pair(2, "m2")}
        m3 = Add(d2, d0) {pair(3, "m3")} }}"""
    return save(tmp_path, text)


@pytest.mark.parametrize("stages", [2, 3, 5])
def test_only_integers_cross_between_quantised_operators(tmp_path, stages):
    model = quantised(tmp_path)
    plan = check(model, stages, tolerance=0)
    assert {edge["type"] for edge in plan["edges"]} == {"u8"}
    assert_same_kernels(model, stages)


def test_a_label_does_not_part_a_quantised_operator(tmp_path):
    model, out = quantised(tmp_path), tmp_path / "out"
    plan = split(model, out, 2, "--label=m2=1")
    assert [edge["value"] for edge in plan["edges"]] == ["q0", "q1"]
    assert "parts a quantised operator" in attempt(model, out, 2, "--label=q2=1").stderr
    assert '"m1" lie inside a quantised operator' in attempt(model, out, 6).stderr


def test_even_a_better_balance_does_not_part_a_normalisation_or_an_activation(tmp_path):
    text = f"""g (float[n,4] x) => (float[n,4] y) <float[4,4] w = {WEIGHTS}, float[4] b = {{1, 2, 3, 4}},
        float two = {{2}}, float tiny = {{1e-5}}> {{
        m = MatMul(x, w) a = Add(m, b) r = Relu(a)
        u = Abs(r) k = Neg(u)
        mean = ReduceMean<axes = [-1]>(k) c = Sub(k, mean) p = Pow(c, two)
        variance = ReduceMean<axes = [-1]>(p) e = Add(variance, tiny) s = Sqrt(e) d = Div(c, s)
        scaled = Mul(d, b) normal = Add(scaled, b) y = Abs(normal) }}"""
    model = save(tmp_path, text)
    assert kernels(model).keys() == {"FusedGemm", "Abs", "Neg", "LayerNormalization"}
    for stages in (2, 3, 4, 5):
        check(model, stages)
        assert_same_kernels(model, stages)
    # With no other way to make that many stages, such a group is cut after all.
    check(model, 6)


def test_a_residual_does_not_bar_cuts_inside_its_block(tmp_path):
    block = "r{1} = Relu(x{0}) m{1} = Conv(r{1}, w) x{1} = Add(m{1}, x{0})".format
    text = f"""g (float[n,4,1] x) => (float[n,4,1] x4) <float[4,4,1] w = {WEIGHTS}> {{
        x0 = Tanh(x) {" ".join(block(n, n + 1) for n in range(4))} }}"""
    stages = check(save(tmp_path, text), 4, {"x": X[..., None]})["stages"]
    assert [sum(name[0] == "m" for name in stage["nodes"]) for stage in stages] == [1] * 4
