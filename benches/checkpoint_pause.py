"""How long training stands still for a checkpoint of 1 GiB, and how long that takes to write.

Usage: rallier run --servers 2 -n 2 --checkpoint-dir EMPTY_FOLDER -- python benches/checkpoint_pause.py
Client 0 asks for the checkpoints, while client 1 trains.
"""

import time

import numpy as np
from rallier import params

with params.connect() as client:
    client.init_table("t", (1 << 22, 64), params.Sgd(0.1), params.Asynchronous(), bound=1.0)
    ids, rows = np.arange(0, 1 << 22, 1 << 16), np.ones((64, 64), np.float32)
    for turn in range(3):
        client.init(f"done {turn}", np.zeros(1, np.int64), params.Average())
        client.gang.barrier()
        moments = [time.perf_counter()]
        if client.gang.rank == 0:
            client.checkpoint()
            print(f"written in {time.perf_counter() - moments[0]:.2f} s")
            client.set(f"done {turn}", "weight", 1)
            continue
        while not client.get(f"done {turn}")[0]:
            client.push_rows("t", ids, rows)
            moments.append(time.perf_counter())
        print(f"{len(moments) - 1} steps meanwhile, the longest {np.diff(moments).max():.2f} s")
