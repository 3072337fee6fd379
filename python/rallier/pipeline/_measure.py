"""Times a model's nodes, and sizes its values, with onnxruntime's profiler."""

import json
import math
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

import onnxruntime

from .. import _native
from ._session import Session

Event = dict[str, Any]
Nodes = list[tuple[str, list[str]]]


class Measurements(TypedDict):
    """Each node's time and each value's size. As JSON, `rallier split` takes it too."""

    microseconds: dict[str, float]
    bytes: dict[str, int]


def measure(
    model: str | os.PathLike[str], example: Mapping[str, Any], *, threads: int = 1, runs: int = 3
) -> Measurements:
    """Runs `model` on the inputs `example`, with as many `threads` as a stage will have.

    A first run, with no node fused, gives the sizes. A node's time is its shortest in `runs` more,
    after one to warm up. A copy of the model lies in the temporary folder meanwhile.
    """
    if threads < 1 or runs < 1:
        raise ValueError(f"threads and runs must be 1 or more, not {threads} and {runs}")
    whole = _native.OnnxModel(os.fspath(model))
    nodes = whole.nodes()
    with tempfile.TemporaryDirectory(prefix="rallier-") as folder:
        path = Path(whole.write_numbered(folder))
        del whole
        (unfused,) = _profile(path, example, threads, 1, fuse=False)
        fused = _profile(path, example, threads, 1 + runs, fuse=True)[1:]
    times = [_times(run, nodes) for run in fused]
    shortest = {name: min(run[name] for run in times) for name, _ in nodes}
    return {"microseconds": shortest, "bytes": _sizes(unfused, nodes)}


def _profile(
    path: Path, example: Mapping[str, Any], threads: int, runs: int, fuse: bool
) -> list[list[Event]]:
    """For each run, the events of the main graph's nodes, in order."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    options.enable_profiling = True
    options.profile_file_prefix = str(path.with_name("profile"))
    if not fuse:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = Session(path, options, ["CPUExecutionProvider"])
    if unknown := example.keys() - session.inputs - session.defaults:
        raise ValueError(
            f"the model has no input {min(unknown)!r}; it has {sorted(session.inputs)}"
        )
    for _ in range(runs):
        session.run(example)

    profile: list[list[Event]] = []
    current: list[Event] = []
    # An event is written when it ends, so those of a subgraph come just before that of its node.
    for event in json.loads(Path(session.native.end_profiling()).read_bytes()):
        if event["name"] == "model_run":
            profile.append(current)
            current = []
        elif event["cat"] == "Node" and event["name"].endswith("_kernel_time"):
            has_subgraphs = event["args"]["op_name"] in ("If", "Loop", "Scan")
            while has_subgraphs and current and current[-1]["ts"] >= event["ts"]:
                current.pop()
            current.append({**event, "name": event["name"].removesuffix("_kernel_time")})
    if len(profile) != runs:
        raise ValueError("the profile was cut short; give a smaller example, or fewer runs")
    return profile


def _times(events: list[Event], nodes: Nodes) -> dict[str, float]:
    """A fused kernel's time goes to one of the nodes that it stands for."""
    producers = {output: name for name, outputs in nodes for output in outputs}
    times: dict[str, float] = defaultdict(float)
    owner, unclaimed = None, 0.0
    for event in events:
        numbered = re.search(r"#(\d+)#", event["name"])
        if numbered and int(numbered[1]) < len(nodes):
            owner = nodes[int(numbered[1])][0]
        else:
            # A kernel in a blocked layout is named after its output. One whose name says nothing
            # goes with the one before it, which mostly computed its input.
            owner = producers.get(re.sub(r"(_bn|_mul)?_nchwc.*", "", event["name"]), owner)
        unclaimed += event["dur"]
        if owner is not None:
            times[owner] += unclaimed
            unclaimed = 0.0
    if owner is None and nodes:
        times[nodes[-1][0]] = unclaimed
    return times


def _sizes(events: list[Event], nodes: Nodes) -> dict[str, int]:
    outputs = {f"#{number}#{name}": values for number, (name, values) in enumerate(nodes)}
    sizes: dict[str, int] = {}
    for event in events:
        shapes = event["args"].get("output_type_shape", [])
        counts = [math.prod(shape) for typed in shapes for shape in typed.values()]
        if len(values := outputs.get(event["name"], [])) == len(counts):
            # The profile has only the total of a node's bytes.
            each = int(event["args"]["output_size"]) / max(sum(counts), 1)
            sizes |= {name: round(each * n) for name, n in zip(values, counts, strict=True)}
    return sizes
