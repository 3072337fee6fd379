"""Small models in the forms that exporters write, each cut at every node."""

import resource
import subprocess

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from stages import X, assert_chain_matches, attempt, check, command, run, save, session, split


def test_an_old_opset_with_initializers_among_the_inputs(tmp_path):
    text = """g (float[n,4] x, float[4] w = {1, 2, 3, 4}) => (float[?,2] y) {
        a = Mul(x, w)
        b = Unsqueeze<axes = [0]>(a)
        c = Pad<pads = [0, 0, 1, 0, 0, 1]>(b)
        d = Slice<starts = [2], ends = [9223372036854775807], axes = [2]>(c)
        e = ReduceSum<axes = [0], keepdims = 0>(d)
        f = Add(e, w)
        g, h = Split<axis = 1>(f)
        y = Sub(g, h) }"""
    plan = check(save(tmp_path, text, opset=7, ir=3), 8)
    shapes = {edge["value"]: edge["shape"] for edge in plan["edges"]}
    assert (shapes["c"], shapes["h"]) == ([1, "n", 6], ["n", 2])
    assert [(p["name"], p["owner"], p["borrowers"]) for p in plan["shared"]] == [("w", 0, [5])]


def test_omitted_inputs_and_outputs_in_a_new_opset(tmp_path):
    text = """g (float[n,4] x) => (float[n,4] y, float[n,4] a) <float top = {2}, float[4] w = {1, 2, 3, 4}> {
        a = Clip(x, "", top)
        b, "", c = LayerNormalization(a, w)
        d = Gelu(b)
        y = Add(d, a) }"""
    plan = check(save(tmp_path, text, opset=23, ir=11), 4)
    assert [stage["outputs"] for stage in plan["stages"]] == [["a"], [], [], ["y"]]


def test_subgraphs_capture_outer_values(tmp_path):
    text = """g (float[n,4] x, bool flag) => (float[n,4] y) <float[4] w = {1, 2, 3, 4}, int64 turns = {3}> {
        a = Relu(x)
        b = Neg(x)
        c = If(flag) <
            then_branch = t () => (one) { one = Mul(a, w) },
            else_branch = e () => (other) { other = If(flag) <
                then_branch = tt () => (p) { p = Identity(a) },
                else_branch = ee () => (q) { q = Abs(b) }> }>
        d = Loop(turns, "", c) <body = l (int64 i, bool go, float[?,4] sum) => (bool on, next) {
            on = Identity(go)
            next = Add(sum, b) }>
        y = Add(d, c) }"""
    feeds = [{"x": X, "flag": np.array(flag)} for flag in (True, False)]
    plan = check(save(tmp_path, text), 5, *feeds)
    routes = {(edge["value"], edge["to"]) for edge in plan["edges"]}
    assert routes == {("a", 2), ("b", 2), ("b", 3), ("c", 3), ("c", 4), ("d", 4)}


def test_values_of_unknown_type_are_not_cut(tmp_path):
    text = """g (float[n,4] x) => (float[n,4] y) <float[n,4] b> {
        a = Relu(x)
        list = SplitToSequence(a)
        b = ConcatFromSequence<axis = 0>(list)
        y = Add(b, a) }"""
    model = save(tmp_path, text)
    assert {edge["value"] for edge in check(model, 3)["edges"]} == {"a", "b"}
    assert '"list" have no known tensor type' in attempt(model, tmp_path / "more", 4).stderr
    assert '"list" would cross' in attempt(model, tmp_path / "more", 2, "--label=b=1").stderr


def test_functions_are_costed_and_cut_through(tmp_path):
    text = """g (float[n,4] x, bool flag) => (float[n,4] y) <float[4] w = {1, 2, 3, 4}, float top = {9}> {
        [first] a, spare = my.Block<slope = 0.5>(x, w, flag, top)
        [second] y, unread = my.Block(a, w, flag) }
        <domain: "my", opset_import: ["": 17, "my": 1, "ai.onnx.ml": 3]>
        Block <slope: float = 0.25> (x, w, flag, top) => (y, a) {
            a = my.Leaky<by: float = @slope>(x)
            p = If(flag) <then_branch = t () => (one) { one = Mul(a, w) },
                          else_branch = e () => (other) { other = my.Leaky(a) }>
            y = Clip(p, "", top)
            unused = ai.onnx.ml.Binarizer(y) }
        <domain: "my", opset_import: ["": 17]>
        Leaky <by> (x) => (y) { y = LeakyRelu<alpha: float = @by>(x) }"""
    feeds = [{"x": X, "flag": np.array(flag)} for flag in (True, False)]
    plan = check(save(tmp_path, text), 6, *feeds)
    nodes = [f"{call}/{node}" for call in ("first", "second") for node in ("a/y", "p", "y")]
    assert [stage["nodes"] for stage in plan["stages"]] == [[node] for node in nodes]
    assert [stage["compute"] for stage in plan["stages"]] == [64] * 6


def test_functions_without_end_are_refused(tmp_path):
    main = "g (float[n,4] x) => (float[n,4] y) { y = my.F0(x) }"
    define = '<domain: "my", opset_import: ["": 17, "my": 1]> F{} (x) => (y) {{ {} }}'.format
    done = attempt(save(tmp_path, main + define(0, "y = my.F0(x)")), tmp_path / "out", 1)
    assert "a function calls itself" in done.stderr

    def chain(length):
        calls = [define(n, f"y = my.F{n + 1}(x)") for n in range(length - 1)]
        model = save(tmp_path, main + "".join(calls) + define(length - 1, "y = Neg(x)"))
        return attempt(model, tmp_path / "out", 1)

    assert chain(64).returncode == 0
    assert "nested more than 64 deep" in chain(65).stderr


def test_unsorted_nodes_sparse_weights_and_weights_in_constants(tmp_path):
    text = """g (float[n,4] x) => (float[n,100] y) {
        y = Add(b, sparse)
        b = MatMul(a, w)
        unused = Neg(a)
        a = Relu(x) }"""
    model = onnx.load(path := save(tmp_path, text))
    weight = numpy_helper.from_array(np.arange(400, dtype=np.float32).reshape(4, 100))
    model.graph.node.append(helper.make_node("Constant", [], ["w"], value=weight))
    values = numpy_helper.from_array(np.float32([5, 7]), "sparse")
    indices = numpy_helper.from_array(np.int64([1, 50]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [100]))
    helper.set_model_props(model, {"licence": "kept"})
    onnx.save(model, path)
    assert [stage["parameter_bytes"] for stage in check(path, 3)["stages"]] == [0, 1600, 400]
    assert onnx.load(tmp_path / "out/stage2.onnx").metadata_props[0].value == "kept"


@pytest.mark.parametrize("one_file", [True, False])
def test_external_data_travels_with_its_stage(tmp_path, one_file):
    text = """g (float[n,4] x, bool flag) => (float[n,4] y) <float[4] w = {1, 2, 3, 4}> {
        a = Mul(x, w)
        y = If(flag) <then_branch = t () => (one) { one = Add(a, inner) },
                      else_branch = e () => (other) { other = Add(a, w) }> }"""
    model = onnx.load(path := save(tmp_path / "model", text))
    branch = model.graph.node[1].attribute[0].g
    branch.initializer.append(numpy_helper.from_array(X[0], "inner"))
    onnx.save(
        model, path, save_as_external_data=True, size_threshold=0, all_tensors_to_one_file=one_file
    )
    plan = split(path, tmp_path / "out", 2)
    assert (tmp_path / "out/stage1.onnx.data").stat().st_size == 64 + 16
    feeds = [{"x": X, "flag": np.array(flag)} for flag in (True, False)]
    assert_chain_matches(path, tmp_path / "out", plan, *feeds)


def test_shapes_that_only_a_run_can_tell(tmp_path):
    text = """g (float[n,4] x, int64[1] k) => (float[?,?] y) {
        a = Expand(x, k)
        b = NonZero(a)
        y = Cast<to = 1>(b) }"""
    plan = check(save(tmp_path, text), 3, {"x": X, "k": np.int64([4])})
    assert [edge["shape"] for edge in plan["edges"]] == [[None, 4], [2, None]]


def test_a_look_up_costs_its_output(tmp_path):
    def cost(rows):
        text = f"""g (int64[n] x, float[{rows},8] table) => (float[n,8] y) {{
            y = Gather(table, x) }}"""
        return split(save(tmp_path, text), tmp_path / "out", 1, "--dim=n=5")["stages"][0]["compute"]

    assert 0 < cost(10) == cost(1_000_000)


def test_external_data_beyond_two_gibibytes_is_streamed(tmp_path):
    text = """g (int64[n] x) => (float[n,1024] y) {
        a = Gather(small, x)
        b = Gather(large, x)
        y = Add(a, b) }"""
    model = onnx.load(path := save(tmp_path, text))
    rows = 2**19 + 1
    with open(tmp_path / "weights", "wb") as weights:
        for name, count, last in [("large", rows, 3), ("small", 2, 4)]:
            tensor = model.graph.initializer.add(name=name, dims=[count, 1024])
            tensor.data_type, tensor.data_location = TensorProto.FLOAT, TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value="weights")
            tensor.external_data.add(key="offset", value=str(weights.tell()))
            weights.seek((count - 1) * 4096, 1)
            weights.write(np.full(1024, last, np.float32).tobytes())
    path.write_bytes(model.SerializeToString())

    def little_memory():
        resource.setrlimit(resource.RLIMIT_AS, (256 << 20, 256 << 20))

    out = tmp_path / "out"
    arguments = command(path, out, 2, "--label=b=1")
    subprocess.run(arguments, preexec_fn=little_memory, check=True, timeout=240)
    values = {"x": np.int64([0, -1])}
    for stage in range(2):
        values.update(run(session(out / f"stage{stage}.onnx"), values))
    (out / "stage1.onnx.data").unlink()
    np.testing.assert_array_equal(values["y"], np.float32([[0] * 1024, [7] * 1024]))
