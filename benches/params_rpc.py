"""A parameter server's step from Python: on Rallier, and on torch.distributed.rpc.

    rallier run --servers 1 -n 1 -- python benches/params_rpc.py rallier
    rallier run -n 2 -- python benches/params_rpc.py rpc

The rpc server steps and replies in one call, with torch.optim, which is its fastest plain form.
"""

import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch.distributed import rpc

LENGTHS = [1 << 4, 1 << 12, 1 << 18, 1 << 22]
ROWS, WIDTH = 10_000_000, 16
ROW_COUNTS = [64, 4096]
SECONDS = 1.5

Dense = Callable[[str, torch.Tensor], torch.Tensor]
Sparse = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

held: dict[str, tuple[torch.Tensor, torch.optim.Optimizer]] = {}


def hold_weights() -> None:
    torch.sparse.check_sparse_tensor_invariants.disable()  # type: ignore[no-untyped-call]
    for length in LENGTHS:
        weight = torch.zeros(length)
        held[str(length)] = weight, torch.optim.SGD([weight], lr=0.5, momentum=0.9)
    table = torch.empty(ROWS, WIDTH).uniform_(-0.1, 0.1)
    held["table"] = table, torch.optim.Adagrad([table], lr=0.1)


def serve_dense(name: str, gradient: torch.Tensor) -> torch.Tensor:
    weight, optimizer = held[name]
    weight.grad = gradient
    optimizer.step()
    return weight


def serve_sparse(ids: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    rows = torch.sparse_coo_tensor(ids[None], gradient, (ROWS, WIDTH))
    return serve_dense("table", rows).index_select(0, ids)


def report(what: str, step: Callable[..., torch.Tensor], arguments: Callable[[], tuple]) -> None:
    times: list[float] = []
    while sum(times) < SECONDS:
        given = arguments()
        start = time.perf_counter()
        result = step(*given)
        times.append(time.perf_counter() - start)
    assert result.mean() < -0.05, "the steps were not taken"
    print(f"{what:>16}: {statistics.median(times[len(times) // 4 :]) * 1e6:8.0f} µs")


def measure(dense: Dense, sparse: Sparse) -> None:
    for length in LENGTHS:
        given = str(length), torch.ones(length)
        report(f"{length * 4} bytes", dense, lambda given=given: given)
    for count in ROW_COUNTS:
        rows = torch.ones(count, WIDTH)
        report(f"{count} rows", sparse, lambda r=rows: (torch.randint(ROWS, (len(r),)), r))


def with_rpc() -> None:
    import os

    rank = int(os.environ["RANK"])
    if rank == 0:
        hold_weights()
    rpc.init_rpc(["server", "client"][rank], rank=rank, world_size=2)
    if rank == 1:
        measure(
            lambda *given: rpc.rpc_sync("server", serve_dense, given),
            lambda *given: rpc.rpc_sync("server", serve_sparse, given),
        )
    rpc.shutdown()


def with_rallier() -> None:
    from rallier import params

    with params.connect() as client:
        for length in LENGTHS:
            client.init(str(length), torch.zeros(length), params.Sgd(lr=0.5, momentum=0.9))
        client.init_table("table", ROWS, WIDTH, params.Adagrad(lr=0.1), bound=0.1)
        # torch.optim has touched the pages of its state before the clock starts, too.
        client.set("table", torch.zeros(ROWS, WIDTH), buffer="sum")

        def dense(name: str, gradient: torch.Tensor) -> torch.Tensor:
            client.push(name, gradient)
            return torch.from_numpy(client.pull(name))

        def sparse(ids: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
            client.push_rows("table", ids, gradient)
            return torch.from_numpy(client.pull_rows("table", ids))

        measure(dense, sparse)


if __name__ == "__main__":
    {"rallier": with_rallier, "rpc": with_rpc}[sys.argv[1]]()
