"""A stage declares only what is certain, so it takes whatever the one before it gives."""

import random

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from stages import X, attempt, check, run, save, session, split


@pytest.mark.parametrize("batch, declared", [("n", "n"), ("?", None), ("3", 3)])
def test_stale_declarations_are_not_believed(tmp_path, batch, declared):
    text = f"""g (float[{batch},4] x) => (int64[2] y) <float[1,4] a, float[1,4] b, float[1,4] c> {{
        a = Relu(x) b = Neg(a) c = Abs(b) y = Shape(c) }}"""
    plan = split(save(tmp_path, text), tmp_path / "out", 2, "--label=b=1")
    assert plan["edges"][0]["shape"] == [declared, 4]
    values = run(session(tmp_path / "out/stage0.onnx"), {"x": X})
    assert run(session(tmp_path / "out/stage1.onnx"), values)["y"].tolist() == [3, 4]


def test_an_initializer_that_a_caller_can_override_gives_no_lengths(tmp_path):
    text = """g (float[3,4] x, int64[2] shape = {6, 2}) => (float[?,?] y) {
        a = Reshape(x, shape) y = Neg(a) }"""
    assert check(save(tmp_path, text), 2, {"x": X})["edges"][0]["shape"] == [None, None]


UNCERTAIN = {
    "squeeze": "b = Squeeze(a)",
    "branches": """b = If(flag) <then_branch = t () => (one) { one = Neg(a) },
        else_branch = e () => (other) { other = ReduceSum<keepdims = 0>(a) }>""",
    "loop": """b = Loop(two, "", a) <body = l (int64 i, bool go, float[] old) => (bool on, new) {
        on = Identity(go) new = Unsqueeze(old, zero) }>""",
}


@pytest.mark.parametrize("middle", UNCERTAIN.values(), ids=UNCERTAIN)
def test_no_automatic_cut_where_the_number_of_axes_can_vary(tmp_path, middle):
    text = f"""g (float[n,4] x, bool flag) => (float[?] y)
        <float[4] c, int64[1] flat = {{-1}}, int64[1] zero = {{0}}, int64 two = {{2}}> {{
        a = Abs(x) {middle} c = Neg(b) d = Reshape(c, flat) y = Abs(d) }}"""
    model = save(tmp_path, text)
    plan = check(model, 3, {"x": X[:1], "flag": np.array(True)})
    assert [edge["value"] for edge in plan["edges"]] == ["a", "d"]
    assert '"b" have a number of axes that only a run' in attempt(model, tmp_path / "o", 4).stderr


def test_values_of_64_axes_can_be_cut(tmp_path):
    shape = ",".join("1" * 64)
    text = f"g (float[{shape}] x) => (float[{shape}] y) {{ a = Abs(x) y = Neg(a) }}"
    assert split(save(tmp_path, text), tmp_path / "out", 2)["edges"][0]["shape"] == [1] * 64


def random_operator(pick):
    """An operator on `x`, which is [1, 2, 9], with its stored inputs and its attributes."""

    def some(*choices):
        return pick.choice(choices)

    def bound():
        return np.array([some(pick.randint(-12, 12), pick.randint(-12, 12), 2**63 - 1, -(2**63))])

    kernel = pick.randint(1, 11)
    window = {"strides": [pick.randint(1, 4)], "dilations": [some(1, 1, 2, 3)]}
    window |= some({"pads": [some(0, 1), some(0, 1, 2)]}, {"auto_pad": "VALID"}, {})
    if "pads" not in window and some(True, False):
        window["auto_pad"] = some("SAME_UPPER", "SAME_LOWER")
    pool = window | {"kernel_shape": [kernel], "ceil_mode": some(0, 1)}
    weights = [np.ones((2, 2, kernel), np.float32)]
    scales = np.float32([1, 1, some(0.5, 1, 1.5, 3)])
    return some(
        ("Conv", weights, window),
        ("ConvTranspose", weights, window | {"output_padding": [some(0, 0, 1)]}),
        (some("MaxPool", "AveragePool", "LpPool"), [], pool),
        ("Slice", [bound(), bound(), np.array([2]), np.array([some(1, 2, -1, -3, 2**40)])], {}),
        ("Pad", [np.array([0, 0, pick.randint(-4, 3), 0, some(0, 1), pick.randint(-4, 3)])], {}),
        ("Resize", [None, scales], {}),
        ("Reshape", [np.array([some(0, 1, 3), some(0, 1, 2), -1])], {}),
        ("Squeeze", [np.array(some([], [0], [-3]), np.int64)], {}),
        ("ReduceSum", [np.array(some([], [1], [-1, 0]), np.int64)], {"keepdims": some(0, 1)}),
        ("Tile", [np.array([some(0, 1, 2), 1, 2])], {}),
    )


def test_odd_attributes_give_no_shape_that_onnxruntime_disputes(tmp_path):
    onnxruntime.set_default_logger_severity(4)
    pick, x = random.Random(0), np.ones((1, 2, 9), np.float32)

    def model(nodes, stored, outputs):
        inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, x.shape)]
        results = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
        graph = helper.make_graph(nodes, "g", inputs, results, stored)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)

    nodes, stored, seen = [], [], {}
    for number in range(1000):
        op, arrays, attributes = random_operator(pick)
        names = ["" if a is None else f"{number}.{place}" for place, a in enumerate(arrays)]
        tensors = [numpy_helper.from_array(a, n) for a, n in zip(arrays, names, strict=True) if n]
        node = helper.make_node(op, ["x", *names], [f"y{number}"], **attributes)
        try:
            alone = model([node], tensors, node.output).SerializeToString()
            (result,) = session(alone).run(None, {"x": x})
        except Exception:  # noqa: BLE001, S112 - onnxruntime's errors have no common class
            continue
        nodes += [node, helper.make_node("Identity", node.output, [f"cut/{number}"])]
        stored += tensors
        seen[f"y{number}"] = (result.shape, op, arrays, attributes)
    outputs = [node.output[0] for node in nodes[1::2]]
    onnx.save(model(nodes, stored, outputs), tmp_path / "model.onnx")
    edges = split(tmp_path / "model.onnx", tmp_path / "out", 2, "--label=cut/=1")["edges"]

    def agrees(declared, found):
        pairs = zip(declared, found, strict=False)
        return len(declared) == len(found) and all(d in (None, n) for d, n in pairs)

    shapes = {edge["value"]: edge["shape"] for edge in edges if edge["shape"] is not None}
    wrong = [
        (shape, seen[name]) for name, shape in shapes.items() if not agrees(shape, seen[name][0])
    ]
    assert not wrong, "\n".join(map(str, wrong))
    assert sum(None not in shape for shape in shapes.values()) > 550
