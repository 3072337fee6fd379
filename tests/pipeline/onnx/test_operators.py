"""Inferred types and shapes, against the examples that ONNX gives for every operator.

A stage that declares a wrong shape is refused at run time, so unknown is allowed and wrong is not.
"""

import json
import warnings

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from stages import attempt


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        everything = collect_testcases(None)
    arrays = (np.ndarray, np.generic)
    return [
        case
        for case in everything
        if len(case.model.graph.node) == 1
        # This one is copied to the stage that reads it, so its result is never sent.
        and case.model.graph.node[0].op_type != "DequantizeLinear"
        and case.model.graph.input
        and all(isinstance(a, arrays) for side in case.data_sets[0] for a in side)
    ]


def with_a_cut(case, symbolic):
    """The example, with its small arguments constant, and its results sent to a second stage."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    graph, lengths = model.graph, {}
    for info, array in list(zip(graph.input, case.data_sets[0][0], strict=True))[1:]:
        if array.size <= 16 and array.dtype.kind in "fi":
            graph.initializer.append(numpy_helper.from_array(np.asarray(array), info.name))
            graph.input.remove(info)
    if symbolic:
        for axis, dim in enumerate(graph.input[0].type.tensor_type.shape.dim):
            lengths[f"axis{axis}"] = dim.dim_value
            dim.dim_param = f"axis{axis}"
    for output in graph.output:
        graph.node.append(helper.make_node("Identity", [output.name], [f"cut/{output.name}"]))
        output.name = f"cut/{output.name}"
    return model, lengths


@pytest.mark.parametrize("symbolic", [False, True])
def test_nothing_wrong_is_inferred(tmp_path, cases, symbolic):
    wrong, complete, values = [], 0, 0
    for case in cases:
        model, lengths = with_a_cut(case, symbolic)
        onnx.save(model, tmp_path / "model.onnx")
        done = attempt(tmp_path / "model.onnx", tmp_path / "out", 2, "--label=cut/=1")
        values += len(model.graph.output)
        assert "panicked" not in done.stderr, case.name
        if "no known tensor type" in done.stderr:
            continue
        assert done.returncode == 0, (case.name, done.stderr)
        edges = {
            e["value"]: e for e in json.loads((tmp_path / "out/plan.json").read_text())["edges"]
        }
        declared = {i.name: i.type for i in onnx.load(tmp_path / "out/stage1.onnx").graph.input}
        for output, array in zip(case.model.graph.output, case.data_sets[0][1], strict=True):
            shape = edges[output.name]["shape"]
            right = declared[output.name].tensor_type.elem_type == output.type.tensor_type.elem_type
            if shape is not None:
                shape = [lengths.get(dim, dim) for dim in shape]
                right &= len(shape) == array.ndim
                right &= all(d in (None, n) for d, n in zip(shape, array.shape, strict=False))
                complete += None not in shape
            if not right:
                wrong.append((case.name, edges[output.name]["type"], shape, array.shape))
    assert not wrong, "\n".join(map(str, wrong))
    print(f"{complete} of {values} shapes are complete")
    # Not a share of all: each release of ONNX adds examples of operators that nothing uses yet.
    assert complete > (850 if symbolic else 1050)
