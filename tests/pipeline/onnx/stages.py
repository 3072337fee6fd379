"""Splits a model with the `rallier` command, and runs the stages as a user would."""

import json
import os
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper, parser

RALLIER = os.environ.get("RALLIER", "target/debug/rallier")
X = np.arange(-6, 6, dtype=np.float32).reshape(3, 4)


def command(model, out, stages, *options):
    return [RALLIER, "split", str(model), "--stages", str(stages), "--out", str(out), *options]


def attempt(*arguments):
    return subprocess.run(
        command(*arguments), check=False, capture_output=True, text=True, timeout=240
    )


def split(model, out, stages, *options):
    done = attempt(model, out, stages, *options)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    ElementTree.parse(Path(out) / "plan.svg")
    return json.loads((Path(out) / "plan.json").read_text())


def session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def run(stage, values):
    """The outputs of a session, by name. It takes its inputs from `values`, by name."""
    results = stage.run(None, {i.name: values[i.name] for i in stage.get_inputs()})
    return {o.name: result for o, result in zip(stage.get_outputs(), results, strict=True)}


def assert_chain_matches(model, out, plan, *feeds, check=True, tolerance=1e-4):
    chains = [dict(feed) for feed in feeds]
    for number in range(len(plan["stages"])):
        path = Path(out) / f"stage{number}.onnx"
        if check:
            onnx.checker.check_model(str(path))
        stage = session(path)
        for values in chains:
            values.update(run(stage, values))
    whole = session(model)
    for feed, values in zip(feeds, chains, strict=True):
        for name, expected in run(whole, feed).items():
            np.testing.assert_allclose(values[name], expected, rtol=tolerance, atol=tolerance)


def save(folder, text, opset=17, ir=8, **options):
    """The parser leaves nodes unnamed, and writes no value_info."""
    model = parser.parse_model(f'<ir_version: {ir}, opset_import: ["": {opset}, "my": 1]> {text}')
    for tensor in model.graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor), tensor.name))
    folder.mkdir(exist_ok=True)
    onnx.save(model, folder / "model.onnx", **options)
    return folder / "model.onnx"


def check(model, stages, *feeds, **options):
    out = model.parent / "out"
    plan = split(model, out, stages)
    assert_chain_matches(model, out, plan, *feeds or [{"x": X}, {"x": X[:1]}], **options)
    return plan
