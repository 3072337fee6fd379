"""A push, an SGD step and a pull, beside all_reduce and a server on torch.distributed.rpc.

Usage: python benches/parameter_server.py     (with PyTorch and the wheel installed)
The first two take short turns, so that both meet the same noise. It fails if a target is missed.
"""

import contextlib
import functools
import operator
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import TextIO

import rallier
import torch
from rallier import params
from torch.distributed import rpc

DENSE = 4 << 20
TABLE, BATCH = (1_000_000, 64), 4096
RATE = 0.1
TURNS, WARMUP, CALLS = 21, 10, 30
held: dict[str, torch.Tensor] = {}


@functools.cache
def requests() -> TextIO:
    return open(sys.argv[2])


def next_request() -> str:
    return requests().readline()


def take_turns(asked: Callable[[], str], **steps: Callable[[], object]) -> None:
    """Times the step that is `asked` for, and prints its milliseconds, until none is."""
    while name := asked().strip():
        times = []
        for _ in range(WARMUP + CALLS):
            began = time.perf_counter()
            steps[name]()
            times.append(time.perf_counter() - began)
        if os.environ["RANK"] == "0":
            print(statistics.median(times[WARMUP:]) * 1e3)


def rows() -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randint(TABLE[0], (BATCH,)), torch.ones(BATCH, TABLE[1])


def on_gang() -> None:
    with rallier.Gang.from_env() as gang:
        values = torch.zeros(DENSE)
        take_turns(
            lambda: gang.broadcast_objects(next_request() if gang.rank == 0 else ""),
            all_reduce=lambda: gang.all_reduce(values),
        )


def on_servers() -> None:
    with params.connect() as client:
        weight, gradient = torch.zeros(DENSE), torch.ones(DENSE)
        client.init("w", weight, params.Sgd(RATE))
        client.init_table("t", TABLE, params.Sgd(RATE))
        ids, values = rows()

        def sparse() -> None:
            client.push_rows("t", ids, values)
            client.pull_rows("t", ids)

        take_turns(
            next_request,
            dense=lambda: client.push_pull({"w": gradient}, {"w": weight}),
            rows=sparse,
        )


def step_dense(gradient: torch.Tensor) -> torch.Tensor:
    return held["w"].sub_(gradient, alpha=RATE)


def step_rows(ids: torch.Tensor, values: torch.Tensor) -> None:
    held["t"].index_add_(0, ids, values, alpha=-RATE)


def read_rows(ids: torch.Tensor) -> torch.Tensor:
    return held["t"].index_select(0, ids)


def on_rpc() -> None:
    rank = int(os.environ["RANK"])
    if rank == 1:
        held.update(w=torch.zeros(DENSE), t=torch.zeros(TABLE))
    rpc.init_rpc(["client", "server"][rank], rank=rank, world_size=2)
    if rank == 0:
        gradient, (ids, values) = torch.ones(DENSE), rows()

        def sparse() -> None:
            rpc.rpc_sync("server", step_rows, (ids, values))
            rpc.rpc_sync("server", read_rows, (ids,))

        take_turns(
            next_request,
            rpc_dense=lambda: rpc.rpc_sync("server", step_dense, (gradient,)),
            rpc_rows=sparse,
        )
    rpc.shutdown()


@contextlib.contextmanager
def start(job: str, *flags: str) -> Iterator[Callable[[str], float]]:
    """Gives a function that has the job time one of its steps."""
    launch = [sys.executable, "-m", "rallier", "run", *flags, "--", sys.executable, __file__, job]
    variables = os.environ | {"TP_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder:
        os.mkfifo(pipe := f"{folder}/requests")
        process = subprocess.Popen([*launch, pipe], stdout=subprocess.PIPE, env=variables)
        # Opened for reading too, so that this does not wait for a job that has failed.
        with open(pipe, "r+b", buffering=0) as asking, process:

            def ask(name: str) -> float:
                assert process.stdout
                asking.write(f"{name}\n".encode())
                return float(process.stdout.readline().split()[-1])

            try:
                yield ask
            finally:
                asking.write(b"\n")


def in_turns(turns: int, **jobs: Callable[[str], float]) -> dict[str, tuple[float, ...]]:
    times = [[ask(name) for name, ask in jobs.items()] for _ in range(turns)]
    return dict(zip(jobs, zip(*times, strict=True), strict=True))


def main() -> bool:
    with start("on_gang", "-n2") as gang, start("on_servers", "--servers=1", "-n1") as ours:
        times = in_turns(TURNS, rows=ours, dense=ours, all_reduce=gang)
    # Its threads stay busy while it waits, which would slow the others.
    with start("on_rpc", "-n2") as theirs:
        times |= in_turns(5, rpc_dense=theirs, rpc_rows=theirs)
    ms = {name: statistics.median(each) for name, each in times.items()}
    ratio = statistics.median(map(operator.truediv, times["dense"], times["all_reduce"]))
    print(*(f"{name} {each:.2f} ms" for name, each in ms.items()), sep="\n")
    print(f"dense takes {ratio:.2f} times an all_reduce, in the median turn")
    return ratio <= 2 and ms["dense"] < ms["rpc_dense"] and ms["rows"] < ms["rpc_rows"]


if __name__ == "__main__":
    sys.exit(globals()[sys.argv[1]]() if sys.argv[1:] else not main())
