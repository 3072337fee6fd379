"""MiniLM's throughput in two stages, beside whole sessions of one thread and of two.

    rallier run -n 2 -- python benches/pipeline_throughput.py MODEL.onnx

It needs two idle cores, and fails below 1.7 times the throughput of one thread.
"""

import sys
import tempfile
import time

import numpy as np
import onnxruntime
import rallier
from rallier import pipeline

ROUNDS, BATCHES = 3, 48


def options(threads: int) -> onnxruntime.SessionOptions:
    chosen = onnxruntime.SessionOptions()
    chosen.intra_op_num_threads = threads
    return chosen


def compare(gang: rallier.Gang, model: str, shape: tuple[int, int]) -> float:
    ids = np.random.default_rng(0).integers(1000, 30000, shape)
    batch = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    is_last = gang.rank == gang.size - 1
    measured = pipeline.measure(model, batch) if is_last else None
    measured = gang.broadcast_objects(measured, gang.size - 1)
    with tempfile.TemporaryDirectory() as out:
        pipeline.split(model, gang.size, out, measurements=measured)
        runner = pipeline.Runner(out, gang, options=options(1))
    sessions = [onnxruntime.InferenceSession(model, options(n)) for n in (1, 2) if is_last]

    # They take turns, since a machine's speed drifts.
    times = np.ones((ROUNDS, 3))
    for row in times:
        for column, session in enumerate(sessions):
            start = time.perf_counter()
            for _ in range(BATCHES):
                (expected,) = session.run(None, batch)
            row[column] = time.perf_counter() - start
        gang.barrier()
        start = time.perf_counter()
        results = list(runner.stream([batch] * BATCHES))
        row[2] = time.perf_counter() - start
        for result in results:
            np.testing.assert_allclose(result["last_hidden_state"], expected, atol=1e-4)
    _, threads, stages = np.median(times[:, :1] / times, axis=0)
    if is_last:
        rate = BATCHES / np.median(times[:, 0])
        print(f"{shape}: one thread {rate:.1f} batches/s; two {threads:.2f}x; stages {stages:.2f}x")
    return gang.broadcast_objects(float(stages), gang.size - 1)


if __name__ == "__main__":
    with rallier.Gang.from_env() as gang:
        ratios = [compare(gang, sys.argv[1], shape) for shape in ((1, 128), (8, 32))]
    sys.exit(min(ratios) < 1.7)
