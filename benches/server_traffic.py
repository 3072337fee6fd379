"""Counts the messages and bytes that each server sends and receives, for 1 to 8 servers.

Usage: python benches/server_traffic.py     (with the wheel installed)
The counts come from RALLIER_TRACE, and cover the steps of two clients. It fails if the busiest server
has 15% more than the mean: of the messages or of the bytes.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from rallier import params

STEPS, BATCH, WIDTH = 200, 1024, 16
LOADS = ["asynchronous dense", "asynchronous table", "synchronous table"]


def train() -> None:
    """Prints when each load began and ended, in microseconds."""
    with params.connect() as client:
        rng, dense = np.random.default_rng(client.gang.rank), np.ones(1 << 17, np.float32)
        client.init(LOADS[0], dense, params.Sgd(0.1), params.Asynchronous())
        client.init_table(LOADS[1], (None, WIDTH), params.Sgd(0.1), params.Asynchronous())
        client.init_table(LOADS[2], (None, WIDTH), params.Sgd(0.1))
        for load in LOADS:
            client.gang.barrier()
            began = time.time()
            for _ in range(STEPS):
                if load == LOADS[0]:
                    client.push_pull({load: dense})
                else:
                    # A few ids are in every batch, as in real data.
                    ids = np.unique(rng.zipf(1.1, BATCH))
                    client.push_rows(load, ids, client.pull_rows(load, ids) + 1)
                client.end_step()
            client.gang.barrier()
            if client.gang.rank == 0:
                print(began * 1e6, time.time() * 1e6)


def count(servers: int) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        launch = [sys.executable, "-m", "rallier", "run", f"--servers={servers}", "-n2", "--"]
        variables = os.environ | {"RALLIER_TRACE": folder}
        spans = subprocess.check_output([*launch, sys.executable, __file__, "train"], env=variables)
        traces = [
            json.loads(next(Path(folder).glob(f"rallier-rank{rank}-*")).read_text())
            for rank in range(servers)
        ]
    is_even = True
    for load, span in zip(LOADS, spans.splitlines(), strict=True):
        began, ended = map(float, span.split()[-2:])
        sizes = [
            [e["args"]["bytes"] for e in trace if e["ph"] == "e" and began <= e["ts"] <= ended]
            for trace in traces
        ]
        messages, sent = [len(each) for each in sizes], [sum(each) >> 10 for each in sizes]
        excess = [max(each) * servers / sum(each) - 1 for each in (messages, sent)]
        print(f"{servers} servers, {load}:")
        print(f"  messages {messages} ({excess[0]:+.1%}), KiB {sent} ({excess[1]:+.1%})")
        is_even &= max(excess) <= 0.15
    return is_even


if __name__ == "__main__":
    if sys.argv[1:]:
        train()
    else:
        sys.exit(False in [count(servers) for servers in range(1, 9)])
