"""Failures are exceptions, waits can be interrupted, and processes end cleanly."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import rallier
import torch
import torch.distributed as dist
from jobs import LIMIT, die, group_of, launch, run
from torch.nn.parallel import DistributedDataParallel


@pytest.mark.parametrize("how", ["call", "wait", "future", "recv", "backward"])
@group_of(3, victims=[1])
def test_a_death_is_named(rank, how):
    model = DistributedDataParallel(torch.nn.Linear(4, 4))
    loss, ones = model(torch.ones(4)).sum(), torch.ones(4)
    if rank == 1:
        time.sleep(0.2)
        die()
    with pytest.raises(RuntimeError, match=r"rank 1 \(pid \d+ on .*\) died") as raised:
        {
            "call": lambda: dist.all_reduce(ones),
            "wait": lambda: dist.all_reduce(ones, async_op=True).wait(),
            "future": lambda: dist.all_reduce(ones, async_op=True).get_future().wait(),
            "recv": lambda: dist.recv(ones, 1),
            "backward": loss.backward,
        }[how]()
    if how in ("call", "wait", "recv"):
        assert (type(raised.value), raised.value.rank, raised.value.kind) == (
            rallier.GangError,
            1,
            "Died",
        )


@group_of(3)
def test_a_mismatch_shows_both_calls(rank):
    with pytest.raises(rallier.GangError, match=r"rank 2 .* 4 i32, but .* 4 f32"):
        dist.all_reduce(torch.ones(4, dtype=torch.int32 if rank == 2 else torch.float32))


@group_of(2)
def test_a_list_whose_sizes_differ_fails_on_both_ranks(rank):
    with pytest.raises(rallier.GangError, match="sent 3 elements where 4") as raised:
        dist.gather(torch.ones(4 - rank), None if rank else [torch.ones(4), torch.ones(4)])
        dist.barrier()
    if rank == 0:
        assert str(raised.value).startswith("gather: ") and raised.value.rank == 1


@group_of(2)
def test_a_message_that_does_not_fill_its_tensor_fails_on_both_ranks(rank):
    with pytest.raises(rallier.GangError, match="sent 4 elements where 6 f32"):
        dist.recv(torch.ones(2, 3), 0) if rank else dist.send(torch.ones(2, 2), 1)
        dist.barrier()


@group_of(3, victims=[2])
def test_the_first_cause_is_named_across_groups(rank):
    near, far = dist.new_group([1, 2]), dist.new_group([0, 1])
    if rank == 2:
        time.sleep(0.2)
        die()
    with pytest.raises(rallier.GangError, match=r"rank 2 of the job, .* died"):
        dist.barrier(near if rank else far)
    if rank == 1:
        dist.destroy_process_group(far)


@group_of(2)
def test_timeouts(rank):
    group = dist.new_group(timeout=timedelta(seconds=60))
    work = dist.irecv(torch.ones(1), 1 - rank)
    with pytest.raises(rallier.GangError, match="goes on"):
        work.wait(timedelta(seconds=0.1))
    if rank == 0:
        with pytest.raises(rallier.GangError, match="rank 1 .* last call was #1 create_gang"):
            dist.barrier(group, timeout=timedelta(seconds=0.3))
    dist.barrier()
    dist.send(torch.ones(1), 1 - rank)
    assert work.wait()


@group_of(2)
def test_a_receives_timeout_counts_from_its_wait(rank):
    group = dist.new_group(timeout=timedelta(seconds=1.5))
    work = dist.irecv(got := torch.zeros(1), 1 - rank, group)
    time.sleep(0.5)
    with pytest.raises(rallier.GangError, match=f"rank {1 - rank} did not send"):
        work.wait()
    dist.barrier()
    dist.isend(torch.ones(1), 1 - rank, group)
    assert work.wait(timedelta(seconds=60)) and got.item() == 1
    dist.barrier()


@group_of(2)
def test_a_blocking_message_that_timed_out_never_acts_later(rank):
    group, got = dist.new_group(), torch.zeros(100_000)
    group.set_timeout(timedelta(seconds=0.3))
    with pytest.raises(rallier.GangError, match="did not send") as raised:
        dist.recv(stale := torch.zeros(100_000), 1 - rank, group)
    group.set_timeout(timedelta(seconds=60))
    dist.barrier()
    work = dist.isend(torch.ones(100_000), 1 - rank, group)
    dist.recv(got, 1 - rank, group)
    assert work.wait() and got.all() and not stale.any() and raised.value.kind == "Timeout"
    dist.barrier()
    if rank == 0:
        group.set_timeout(timedelta(seconds=0.3))
        with pytest.raises(rallier.GangError, match="did not receive"):
            dist.send(got, 1, group)
    dist.barrier()
    if rank == 1:
        with pytest.raises(rallier.GangError, match="rank 0 .* dropped its send"):
            dist.recv(got, 0, group)


@pytest.mark.parametrize("call", ["all_reduce", "all_gather"])
@group_of(2)
def test_a_new_timeout_applies_to_later_calls(rank, call):
    group = dist.new_group()
    group.set_timeout(timedelta(seconds=0.3))
    if rank == 0:
        outputs = [list(torch.ones(2, 1))] if call == "all_gather" else []
        work = getattr(dist, call)(*outputs, torch.ones(1), group=group, async_op=True)
        with pytest.raises(rallier.GangError, match="rank 1 .* last call was #1 create_gang"):
            work.wait()
        assert not work.is_success()
        assert group._get_backend(torch.device("cpu")).get_error().name == "TIMEOUT"
    dist.barrier()


@group_of(3)
def test_a_monitored_barrier_names_the_absent(rank):
    group = dist.new_group()
    if rank == 0:
        with pytest.raises(rallier.GangError, match="Ranks 1, 2 failed to pass monitoredBarrier"):
            dist.monitored_barrier(group, timedelta(seconds=0.3))
    dist.barrier()


@pytest.mark.parametrize("destroys", [False, True])
@group_of(2)
def test_a_signal_handler_may_use_the_group_that_the_main_thread_waits_in(rank, destroys):
    group, total, flag = dist.new_group(), torch.ones(3), torch.tensor(1 - rank)

    def handler(*_):
        dist.send(torch.ones(1), 1) if rank == 0 else None
        dist.destroy_process_group(group) if destroys else dist.broadcast(flag, 0, group)

    if rank == 0:
        signal.signal(signal.SIGTERM, handler)
        threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGTERM]).start()
    else:
        dist.recv(torch.ones(1), 0)
    dist.all_reduce(total, group=group)
    if rank == 1:
        handler()
    assert total.tolist() == [2, 2, 2] and (destroys or flag.item() == 1)


@pytest.mark.parametrize("async_op", [False, True])
@group_of(2)
def test_threads_that_race_in_calls_of_one_shape_fail_the_group(rank, async_op):
    group = dist.new_group()

    def reduce(tensor):
        with pytest.raises(rallier.GangError, match="two threads of rank 0 .* label="):
            work = dist.all_reduce(tensor, group=group, async_op=async_op)
            work and work.wait()

    if rank == 0:
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(reduce, torch.ones(2, 5)))
    dist.barrier()
    if rank == 1:
        with pytest.raises(rallier.GangError, match="label="):
            dist.barrier(group)


@group_of(2)
def test_asynchronous_calls_of_one_shape_from_two_threads_fail_the_group_with_nobody_waiting(rank):
    group = dist.new_group()
    if rank == 0:
        first = dist.all_reduce(torch.ones(5), group=group, async_op=True)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(dist.all_reduce, torch.ones(6), group=group, async_op=True).result()
            with pytest.raises(rallier.GangError, match="two threads of rank 0 .* label="):
                pool.submit(dist.all_reduce, torch.ones(5), group=group, async_op=True).result()
        with pytest.raises(rallier.GangError, match="label="):
            first.wait()
    dist.barrier()


@pytest.mark.parametrize("call", ["all_reduce", "reduce_scatter"])
@pytest.mark.parametrize("other", [torch.float8_e5m2, torch.float32])
@group_of(2)
def test_reductions_of_other_narrow_floats_are_a_mismatch(rank, call, other):
    ones = torch.ones(2, 4).to([torch.float8_e4m3fn, other][rank])
    with pytest.raises(rallier.GangError, match="element types") as raised:
        if call == "all_reduce":
            dist.all_reduce(ones)
        else:
            dist.reduce_scatter(ones[0].clone(), list(ones))
    assert raised.value.kind == "Mismatch"


@pytest.mark.parametrize("how", ["call", "wait", "backward", "rendezvous"])
@group_of(2)
def test_ctrl_c_ends_any_wait(rank, how):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    group = dist.new_group()
    model = DistributedDataParallel(torch.nn.Linear(4, 4), process_group=group)
    loss = model(torch.ones(4)).sum()
    if rank == 0:
        threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            try:
                {
                    "call": lambda: dist.barrier(group),
                    "wait": lambda: dist.irecv(torch.ones(1), 1, group).wait(),
                    "backward": loss.backward,
                    "rendezvous": lambda: dist.new_group(),
                }[how]()
            finally:
                time.sleep(0)
    dist.barrier()
    if how == "wait":
        # The interrupted receive does not take it.
        dist.send(torch.ones(1), 0, group) if rank else dist.recv(torch.ones(1), 1, group)


@group_of(2)
def test_data_loader_workers_may_fork(rank):
    model = DistributedDataParallel(torch.nn.Linear(1, 1))
    rows = torch.utils.data.DataLoader(
        torch.ones(8, 1) + rank, 2, num_workers=2, multiprocessing_context="fork"
    )
    for row in [*rows, *rows]:
        model(row).sum().backward()
    assert model.module.weight.grad.item() == 8 * 3


@pytest.mark.parametrize("ending", ["", "dist.irecv(torch.ones(1)).get_future()"])
def test_exiting_without_destroying_the_group_is_clean(tmp_path, ending):
    script = f"""if True:
        import os, torch, torch.distributed as dist
        rank = int(os.environ["RANK"])
        dist.init_process_group("rallier", "file://{tmp_path}/store", rank=rank, world_size=2)
        torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))(torch.ones(4)).sum().backward()
        {ending}
    """
    done = launch("-n 2", "-c", script)
    assert (done.returncode, done.stderr) == (0, "")


def test_importing_torch_loads_no_native_code_and_importing_rallier_no_torch():
    for script in (
        "import torch; assert torch.distributed.Backend.RALLIER and 'rallier._native' not in sys.modules",
        "import rallier; rallier.Gang.from_env().barrier(); assert 'torch' not in sys.modules",
    ):
        subprocess.run([sys.executable, "-c", f"import sys; {script}"], check=True, timeout=LIMIT)


def test_a_slow_rank_is_named_in_a_warning(capfd):
    def body():
        gang = rallier.Gang.from_env()
        gang.barrier()
        time.sleep(4.5 * gang.rank)
        gang.barrier()

    run(body, 2, RALLIER_TIMEOUT="7")
    assert re.search(r"rank 1 \(pid \d+.*barrier", capfd.readouterr().err)


def test_hosts_that_share_no_secret_are_told_how_to_mend_it():
    def body():
        rank, folder = int(os.environ["RANK"]), os.environ["JOB_FOLDER"]
        del os.environ["RALLIER_SECRET"]
        os.environ["HOME"] = os.environ["XDG_CONFIG_HOME"] = f"{folder}/{rank}"
        os.mkdir(os.environ["HOME"])
        with pytest.raises(RuntimeError, match="set RALLIER_SECRET to the same value"):
            dist.init_process_group("rallier", f"file://{folder}/store", rank=rank, world_size=2)

    run(body, 2, RALLIER_TIMEOUT="5")


def test_leaving_a_with_block_with_status_zero_closes_the_gang():
    program = """
import sys, time, rallier
with rallier.Gang.from_env() as gang:
    if gang.rank == 0:
        sys.exit(0)
    time.sleep(0.3)
print("closed")"""
    done = launch("-n 2", "-c", program)
    assert (done.returncode, done.stdout) == (0, "closed\n"), done.stderr


def test_a_wait_outlasts_the_timeout_while_its_message_moves_and_the_sender_exits_at_once():
    program = """
import time, rallier
gang, sent = rallier.Gang.from_env(timeout=2), bytes(range(256)) * 16_000
got, began = bytearray(len(sent)), time.monotonic()
(gang.recv(got, 0, async_op=True) if gang.rank else gang.send(sent, 1, async_op=True)).wait()
if gang.rank:
    print(got == sent, time.monotonic() - began > 3)"""
    slow = (
        "ip link set lo up mtu 1500; tc qdisc add dev lo root tbf rate 8mbit burst 16k latency 50ms"
    )
    job = [sys.executable, "-m", "rallier", "run", "-n", "2", "--", sys.executable, "-c", program]
    done = subprocess.run(
        ["unshare", "--net", "sh", "-ec", f'{slow}; exec "$@"', "sh", *job],
        env=os.environ | {"RALLIER_BACKEND": "tcp"},
        capture_output=True,
        text=True,
        timeout=LIMIT,
        check=False,
    )
    assert (done.returncode, done.stdout) == (0, "True True\n"), done.stderr


def test_a_message_that_nobody_receives_is_reported():
    program = """
import rallier
with rallier.Gang.from_env() as gang:
    if gang.rank == 0:
        gang.send(b"lost", 1, tag=9)"""
    said = "rank 1 leaves without receiving 1 of its messages, such as one from rank 0 with tag 9"
    assert said in launch("-n 2", "-c", program).stderr


def test_a_collective_that_is_under_way_at_exit_is_finished():
    program = """
import array, time, rallier
gang, value = rallier.Gang.from_env(), array.array("f", [1])
time.sleep(0.5 * gang.rank)
pending = gang.all_reduce(value, async_op=True)
if gang.rank:
    pending.wait()
    print(value[0])"""
    done = launch("-n 2", "-c", program)
    assert (done.returncode, done.stdout) == (0, "2.0\n"), done.stderr
