"""MiniLM's throughput in two stages, beside whole sessions of one thread and of two.

    rallier run -n 2 -- python benches/pipeline_throughput.py MODEL.onnx

It needs two idle cores, and fails below 1.7 times the throughput of one thread.
"""

import os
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
    alone = onnxruntime.InferenceSession(model, options(1))
    # The launcher gives each rank its own core, and a session's threads inherit that.
    own = os.sched_getaffinity(0)
    everyones = set().union(*gang.all_gather_objects(own))
    os.sched_setaffinity(0, everyones - own or own)
    threaded = onnxruntime.InferenceSession(model, options(2)) if is_last else None
    os.sched_setaffinity(0, own)

    def seconds(session: onnxruntime.InferenceSession | None) -> float:
        """For all batches, going by a third of them: a session has no pipeline to fill."""
        gang.barrier()
        start = time.perf_counter()
        if session is not None:
            for _ in range(BATCHES // 3):
                session.run(None, batch)
        return 3 * (time.perf_counter() - start)

    # They take turns, since a machine's speed drifts.
    times = np.ones((ROUNDS, 4))
    (expected,) = alone.run(None, batch)
    for row in times:
        row[1] = seconds(threaded)
        row[0] = seconds(alone if is_last else None)
        # Whole models on all ranks at once show what this machine's cores can give.
        row[3] = 1 / gang.all_sum(1 / seconds(alone))
        gang.barrier()
        start = time.perf_counter()
        results = list(runner.stream([batch] * BATCHES))
        row[2] = time.perf_counter() - start
        for result in results:
            np.testing.assert_allclose(result["last_hidden_state"], expected, atol=1e-4)
    _, threads, stages, copies = np.median(times[:, :1] / times, axis=0)
    if is_last:
        rate = BATCHES / np.median(times[:, 0])
        print(f"{shape}: one thread {rate:.1f} batches/s; two threads {threads:.2f}x; ", end="")
        print(f"two stages {stages:.2f}x; two whole copies {copies:.2f}x", flush=True)
    return gang.broadcast_objects(float(stages), gang.size - 1)


if __name__ == "__main__":
    with rallier.Gang.from_env() as gang:
        ratios = [compare(gang, sys.argv[1], shape) for shape in ((1, 128), (8, 32))]
    sys.exit(min(ratios) < 1.7)
