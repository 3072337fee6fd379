"""Runs a test's body as the ranks of a job, each a real process.

The ranks are forked, so PyTorch is imported once. The parent never makes a gang.
"""

import functools
import inspect
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"

import rallier
import torch
import torch.distributed as dist

# PyTorch may have been imported first, and a rank that is forked from its threads would hang.
torch.set_num_threads(1)

LIMIT = 120


def _rank(body, rank, size, port, variables):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), RALLIER_SECRET=f"test-{port}")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), **variables)
    try:
        body()
    except BaseException:  # noqa: BLE001 - pytest's own failures are no Exception
        traceback.print_exc()
        sys.exit(1)


def run(body, size, victims=(), **variables):
    """`victims` may end in any way."""
    with socket.socket() as reserved, tempfile.TemporaryDirectory() as folder:
        variables["JOB_FOLDER"] = folder
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        port, fork = reserved.getsockname()[1], multiprocessing.get_context("fork")
        ranks = [
            fork.Process(target=_rank, args=(body, r, size, port, variables)) for r in range(size)
        ]
        judged = [process for rank, process in enumerate(ranks) if rank not in victims]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + LIMIT
        while time.monotonic() < deadline:
            statuses = [process.exitcode for process in judged]
            if None not in statuses or any(statuses):
                break
            time.sleep(0.01)
        for process in ranks:
            process.kill()
            process.join()
    assert statuses == [0] * len(judged)


def _decorator(start, size, **options):
    def decorate(body):
        @functools.wraps(body)
        def test(**fixtures):
            run(lambda: start(functools.partial(body, **fixtures)), size, **options)

        signature = inspect.signature(body)
        test.__signature__ = signature.replace(parameters=[*signature.parameters.values()][1:])
        return test

    return decorate


def gang_of(size, **options):
    """The body gets its rank's gang."""
    return _decorator(lambda body: body(rallier.Gang.from_env()), size, **options)


def group_of(size, backend="rallier", **options):
    """The body gets its rank, with a default group on `backend`."""

    def start(body):
        rank = int(os.environ["RANK"])
        store = f"file://{os.environ['JOB_FOLDER']}/store"
        dist.init_process_group(backend, store, rank=rank, world_size=size)
        body(rank)
        dist.destroy_process_group()

    return _decorator(start, size, **options)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def launch(flags, *command):
    """Runs Python under the wheel's own `rallier run`."""
    words = [sys.executable, "-m", "rallier", "run", *flags.split(), "--", sys.executable]
    return subprocess.run(
        [*words, *map(str, command)], capture_output=True, text=True, timeout=LIMIT, check=False
    )
