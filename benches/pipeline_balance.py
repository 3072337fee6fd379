"""How evenly a model is split, by the time that onnxruntime takes for each stage on one thread.

    python tests/pipeline/onnx/export.py MODELS minilm resnet piper kokoro decoder
    python benches/pipeline_balance.py MODELS minilm resnet piper kokoro decoder

It fails if, split by measurement, the heaviest stage is more than 15% above the mean. Where one
node alone takes longer than the mean, it fails at 15% above that node.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from rallier import pipeline

random = np.random.default_rng(0)
tokens = random.integers(1000, 30000, (4, 128))
EXAMPLES: dict[str, dict[str, Any]] = {
    "minilm": {"input_ids": tokens, "attention_mask": tokens * 0 + 1, "token_type_ids": tokens * 0},
    "resnet": {"pixels": random.standard_normal((1, 3, 224, 224), np.float32)},
    "piper": {
        "input": random.integers(1, 60, (1, 100)),
        "input_lengths": np.array([100]),
        "scales": np.array([0.667, 1, 0], np.float32),
    },
    "kokoro": {
        "input_ids": random.integers(40, 70, (1, 12)),
        "style": random.standard_normal((1, 256), np.float32) / 10,
        "speed": np.ones(1, np.float32),
    },
    "decoder": {"input_ids": tokens[:, :1]}
    | {f"past{n}": random.standard_normal((4, 12, 256, 64), np.float32) for n in range(12)},
}


def stage_times(out: str, stages: int, example: dict[str, Any], seconds: float) -> np.ndarray:
    """Each stage's median time, over the runs of `seconds` that follow a first one."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    paths = [f"{out}/stage{stage}.onnx" for stage in range(stages)]
    sessions = [onnxruntime.InferenceSession(path, options) for path in paths]
    values, rounds = dict(example), list[list[float]]()
    while len(rounds) < 2 or np.sum(rounds[1:]) < seconds:
        rounds.append([])
        for session in sessions:
            start = time.perf_counter()
            results = session.run(None, {i.name: values[i.name] for i in session.get_inputs()})
            rounds[-1].append(time.perf_counter() - start)
            values.update(zip((o.name for o in session.get_outputs()), results, strict=True))
    return np.median(rounds[1:], axis=0)


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("models", type=Path)
    parser.add_argument("names", nargs="+", choices=EXAMPLES)
    parser.add_argument("--seconds", type=float, default=1.5, help="how long to time each split")
    parser.add_argument("--estimates", action="store_true", help="split without measurements")
    arguments = parser.parse_args()
    missed = False
    for name in arguments.names:
        model, example = arguments.models / name / "model.onnx", EXAMPLES[name]
        measured = pipeline.measure(model, example)
        largest = max(measured["microseconds"].values()) / sum(measured["microseconds"].values())
        for stages in (2, 3, 4):
            with tempfile.TemporaryDirectory() as out:
                given = None if arguments.estimates else measured
                pipeline.split(model, stages, out, measurements=given)
                times = stage_times(out, stages, example, arguments.seconds)
            heaviest, floor = times.max() / times.mean(), max(1, largest * stages)
            missed |= bool(heaviest > 1.15 * floor)
            each = " ".join(f"{1000 * seconds:.1f}" for seconds in times)
            note = f"; one node takes {floor - 1:+.0%}" if floor > 1 else ""
            print(f"{name}, {stages} stages: {each} ms; heaviest {heaviest - 1:+.1%}{note}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
