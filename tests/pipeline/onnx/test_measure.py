"""What `measure` reads from onnxruntime's profile, and what the split makes of it."""

import json
import subprocess
import sys

import numpy as np
import pytest
from rallier import pipeline
from stages import X, save, split

CHAIN = """g (float[n,4] x) => (float[n,4] y) {
    a = Abs(x) b = Neg(a) c = Sin(b) d = Cos(c) y = Exp(d) }"""


def nodes(plan):
    return ["".join(stage["nodes"]) for stage in plan["stages"]]


def test_sizes_that_depend_on_the_data_are_exact(tmp_path):
    text = """g (float[n,4] x) => (float[?,?] y, float[?,?] z) {
        a = NonZero(x) b = my.Both(a) y, z = Split(b) }
        <domain: "my", opset_import: ["": 17]> Both (p) => (q) { r = Neg(p) q = Cast<to = 1>(r) }"""
    measured = pipeline.measure(save(tmp_path, text), {"x": X})
    assert measured["bytes"] == {"a": 176, "b/r": 176, "b": 88, "y": 44, "z": 44}
    assert list(measured["microseconds"]) == ["a", "b/r", "b/q", "y"]


def test_a_loop_has_the_time_of_all_its_turns_and_a_fused_kernel_is_found(tmp_path):
    text = """g (float[n,4] x, int64 turns) => (float[n,4] y)
        <float[4,4] w = {1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1}, float[4] b = {1, 2, 3, 4}> {
        m = MatMul(x, w) s = Add(m, b) a = Relu(s)
        l = Loop(turns, "", a) <body = l (int64 i, bool go, float[?,4] old) => (bool on, new) {
            on = Identity(go) new = Sin(old) }>
        y = Abs(l) }"""
    example = {"x": np.ones((1000, 4), np.float32), "turns": np.array(500)}
    times = pipeline.measure(save(tmp_path, text), example)["microseconds"]
    assert max(times, key=times.get) == "l"
    assert sum(times[name] > 0 for name in "msa") == 1


def test_the_command_measures_into_a_file_that_the_split_takes(tmp_path):
    model, file = save(tmp_path, CHAIN), tmp_path / "times.json"
    np.savez(tmp_path / "example.npz", x=X)
    command = [sys.executable, "-m", "rallier.pipeline", "measure", model, "example.npz"]

    def measure():
        arguments = {"cwd": tmp_path, "capture_output": True, "text": True, "timeout": 60}
        return subprocess.run([*command, "--out", file], check=False, **arguments)

    assert measure().returncode == 0
    plan = split(model, tmp_path / "out", 2, "--measurements", file)
    times = json.loads(file.read_text())["microseconds"]
    assert sum(stage["compute"] for stage in plan["stages"]) == 1000 * sum(times.values())
    assert plan["costs"] == {"source": "measured", "nodes": 5, "measured_nodes": 5}
    assert "times.json exists" in measure().stderr


@pytest.mark.parametrize(
    "flags, options, expected",
    [
        ([], {}, ["ab", "cdy"]),
        (["--bandwidth=8Gbit/s"], {"bandwidth": 1e9}, ["abc", "dy"]),
        (["--bandwidth=1 TB/s"], {"bandwidth": 1e12}, ["ab", "cdy"]),
        (["--speeds=3,1"], {"speeds": [3, 1]}, ["abcd", "y"]),
        (["--memory=1kB,1GiB"], {"memory": [1000, 2**30]}, ["a", "bcdy"]),
    ],
)
def test_the_command_and_python_cut_alike(tmp_path, flags, options, expected):
    times = {"a": 300, "b": 200, "c": 50, "d": 200, "y": 250}
    measured = {"microseconds": times, "bytes": {"b": 1_000_000, "a": 900, "c": 10, "d": 10}}
    (tmp_path / "times.json").write_text(json.dumps(measured))
    model, out = save(tmp_path, CHAIN), tmp_path / "out"
    plan = split(model, out, 2, "--measurements", tmp_path / "times.json", *flags)
    assert nodes(plan) == expected
    del plan["files"]
    assert pipeline.split(model, 2, out, measurements=measured, **options) == plan


def test_a_wrong_example_is_named(tmp_path):
    model = save(tmp_path, CHAIN)
    with pytest.raises(ValueError, match="no input 'X'; it has ..x"):
        pipeline.split(model, 2, tmp_path / "out", example={"X": X})
    with pytest.raises(ValueError, match="the input 'x' is missing"):
        pipeline.split(model, 2, tmp_path / "out", example={})
    with pytest.raises(OSError, match="absent.onnx"):
        pipeline.split(tmp_path / "absent.onnx", 2, tmp_path / "out")
    assert not (tmp_path / "out").exists()
