"""A push, an SGD step and a pull, beside all_reduce and a server on torch.distributed.rpc.

Usage: python benches/parameter_server.py     (with PyTorch and the wheel installed)
The three take turns. It fails if a target is missed.
"""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import rallier
import torch
from rallier import params
from torch.distributed import rpc

DENSE = 4 << 20
TABLE, BATCH = (1_000_000, 64), 4096
RATE = 0.1
held: dict[str, torch.Tensor] = {}


def show(name: str, step: Callable[[], object]) -> None:
    times = []
    for _ in range(40):
        began = time.perf_counter()
        step()
        times.append(time.perf_counter() - began)
    print(name, statistics.median(times[10:]) * 1e3)


def rows() -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randint(TABLE[0], (BATCH,)), torch.ones(BATCH, TABLE[1])


def on_gang() -> None:
    with rallier.Gang.from_env() as gang:
        values = torch.zeros(DENSE)
        show("all_reduce", lambda: gang.all_reduce(values))


def on_servers() -> None:
    with params.connect() as client:
        weight, gradient = torch.zeros(DENSE), torch.ones(DENSE)
        client.init("w", weight, params.Sgd(RATE))
        show("dense", lambda: client.push_pull({"w": gradient}, {"w": weight}))
        client.init_table("t", TABLE, params.Sgd(RATE))
        ids, values = rows()

        def sparse() -> None:
            client.push_rows("t", ids, values)
            client.pull_rows("t", ids)

        show("rows", sparse)


def step_dense(gradient: torch.Tensor) -> torch.Tensor:
    return held["w"].sub_(gradient, alpha=RATE)


def step_rows(ids: torch.Tensor, values: torch.Tensor) -> None:
    held["t"].index_add_(0, ids, values, alpha=-RATE)


def read_rows(ids: torch.Tensor) -> torch.Tensor:
    return held["t"].index_select(0, ids)


def on_rpc() -> None:
    rank = int(os.environ["RANK"])
    if rank == 0:
        held.update(w=torch.zeros(DENSE), t=torch.zeros(TABLE))
    rpc.init_rpc(["server", "client"][rank], rank=rank, world_size=2)
    if rank == 1:
        gradient, (ids, values) = torch.ones(DENSE), rows()
        show("rpc_dense", lambda: rpc.rpc_sync("server", step_dense, (gradient,)))

        def sparse() -> None:
            rpc.rpc_sync("server", step_rows, (ids, values))
            rpc.rpc_sync("server", read_rows, (ids,))

        show("rpc_rows", sparse)
    rpc.shutdown()


def main() -> bool:
    jobs = {"on_gang": ["-n2"], "on_servers": ["--servers=1", "-n1"], "on_rpc": ["-n2"]}
    times: dict[str, list[float]] = {}
    for job, flags in [*jobs.items()] * 3:
        command = [
            sys.executable,
            "-m",
            "rallier",
            "run",
            *flags,
            "--",
            sys.executable,
            __file__,
            job,
        ]
        variables = os.environ | {"TP_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
        for line in subprocess.check_output(command, text=True, env=variables).splitlines():
            times.setdefault(line.split()[0], []).append(float(line.split()[1]))
    ms = {name: statistics.median(each) for name, each in times.items()}
    print(*(f"{name} {each:.2f} ms" for name, each in ms.items()), sep="\n")
    return ms["dense"] <= min(2 * ms["all_reduce"], ms["rpc_dense"]) and ms["rows"] < ms["rpc_rows"]


if __name__ == "__main__":
    sys.exit(globals()[sys.argv[1]]() if sys.argv[1:] else not main())
