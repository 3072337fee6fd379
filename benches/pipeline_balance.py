"""How evenly `rallier split` divides a text encoder, by measured onnxruntime time.

Usage: python benches/pipeline_balance.py RALLIER MODEL.onnx
It fails if the heaviest stage is more than 15% above the mean.
"""

import subprocess
import sys
import tempfile
import time

import numpy as np
import onnxruntime


def stage_times(rallier: str, model: str, stages: int, shape: tuple[int, int]) -> np.ndarray:
    """Each stage's median time in seconds, on one thread."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as out:
        split = [rallier, "split", model, f"--stages={stages}", f"--out={out}"]
        subprocess.run(split, check=True, stdout=subprocess.DEVNULL)
        paths = [f"{out}/stage{stage}.onnx" for stage in range(stages)]
        sessions = [onnxruntime.InferenceSession(path, options) for path in paths]

    ids = np.random.default_rng(0).integers(1000, 30000, shape)
    values = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    times = np.zeros((25, stages))
    for row in times:
        for stage, session in enumerate(sessions):
            start = time.perf_counter()
            results = session.run(None, {i.name: values[i.name] for i in session.get_inputs()})
            row[stage] = time.perf_counter() - start
            values.update(zip((o.name for o in session.get_outputs()), results, strict=True))
    return np.median(times, axis=0)


def main(rallier: str, model: str) -> int:
    worst = 0.0
    for stages in (2, 3):
        for shape in ((1, 128), (8, 32)):
            times = stage_times(rallier, model, stages, shape)
            excess = times.max() / times.mean() - 1
            worst = max(worst, excess)
            each = " ".join(f"{1000 * seconds:.1f}" for seconds in times)
            print(f"{stages} stages, input {shape}: {each} ms; heaviest {excess:+.1%}")
    return int(worst > 0.15)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
