"""Runs PyTorch's own distributed tests on the backend: all that it runs on Gloo.

usage: upstream_suite.py [PATTERN]

With RALLIER_REPLACE_GLOO=1 they ask for Gloo, as they were written. Otherwise they are made to ask
for "rallier". The tests of sub-groups run on three ranks, where PyTorch waits for eight.
"""

import inspect
import multiprocessing
import os
import re
import sys
import tempfile
import unittest

# The tests read these when they are imported. The name decides which of them are skipped.
os.environ.update(BACKEND="gloo", WORLD_SIZE="3", OMP_NUM_THREADS="1", MASTER_ADDR="127.0.0.1")
os.environ.update(GLOO_SOCKET_IFNAME="lo", DISTRIBUTED_TESTS_DEFAULT_TIMEOUT="120")

import torch
import torch.distributed as dist
from torch.testing._internal import common_distributed

common_distributed.skip_if_small_worldsize = lambda test: test

from torch.testing._internal.distributed import distributed_test

# Fewer would mean that an upgrade has turned tests into skips.
LEAST_PASSED = 110
NAME = "gloo" if os.getenv("RALLIER_REPLACE_GLOO") else "rallier"
# In a group named "gloo", it expects Gloo's number of threads in DDP's log.
LEFT_OUT = {"test_ddp_logging_data_cpu"} if NAME == "gloo" else set()
# The profiler shows PyTorch's event for each call, but none named "gloo:...". Results are still checked.
distributed_test.PROFILING_SUPPORTED_BACKENDS.remove("gloo")
distributed_test.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.remove("gloo")


def on_rallier(create):
    def wrapper(*arguments, **keywords):
        call = inspect.signature(create).bind(*arguments, **keywords)
        if call.arguments.get("backend") == "gloo":
            call.arguments["backend"] = "rallier"
        return create(*call.args, **call.kwargs)

    return wrapper


if NAME == "rallier":
    dist.init_process_group = on_rallier(dist.init_process_group)
    dist.new_group = on_rallier(dist.new_group)


class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)

    def run_test(self, *arguments):
        assert "rallier" in repr(dist.group.WORLD._get_backend(torch.device("cpu")))
        super().run_test(*arguments)

    def test_get_backend(self):
        distributed_test.BACKEND = NAME
        super().test_get_backend()


def run(name):
    """The test's result, and all that its ranks printed."""
    result, streams = unittest.TestResult(), {number: os.dup(number) for number in (1, 2)}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        for number in streams:
            os.dup2(log.fileno(), number)
        Suite(name).run(result)
        sys.stdout.flush()
        for number, original in streams.items():
            os.dup2(original, number)
            os.close(original)
        for rank in multiprocessing.active_children():
            rank.kill()
        log.seek(0)
        return result, log.read()


def main(pattern=""):
    passed = failed = 0
    for name in unittest.TestLoader().getTestCaseNames(Suite):
        if re.search(pattern, name) and name not in LEFT_OUT:
            result, output = run(name)
            for _, trace in result.errors + result.failures:
                print(f"FAILED {name}\n{output}{trace}", flush=True)
            failed += not result.wasSuccessful()
            passed += result.wasSuccessful() and not result.skipped
    print(f"{passed} passed, {failed} failed")
    return failed > 0 or passed < (1 if pattern else LEAST_PASSED)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
