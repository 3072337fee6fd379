"""The backend inside PyTorch's own process group: the dispatcher, new groups, and Gloo's place."""

import json
import os
import subprocess
import sys
import time
from datetime import timedelta

import pytest
import rallier
import torch
import torch.distributed as dist
from jobs import LIMIT, group_of, launch, run
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.parallel import DistributedDataParallel

CPU = torch.device("cpu")


def total(group, value):
    dist.all_reduce(tensor := torch.tensor(value), group=group)
    return tensor.item()


def is_ours(group):
    return type(group._get_backend(CPU)).__module__.startswith("rallier")


@group_of(2)
def test_calls_go_through_the_dispatcher(rank):
    def doubled(x):
        dist.all_reduce(y := x * 1)
        return y + 0

    assert make_fx(doubled)(torch.ones(2))(torch.full((2,), 3.0)).tolist() == [6, 6]
    value = torch.tensor([rank])
    torch.ops.c10d.broadcast_([value], dist.group.WORLD.boxed(), 1, 0, True, -1)[1].wait()
    assert value.item() == 1
    # These move nothing, so one rank may make them alone.
    if rank == 0:
        dist.all_reduce(torch.ones(4, device="meta"))
        with FakeTensorMode():
            dist.all_reduce(torch.ones(4))
    with torch.profiler.profile() as profile:
        assert total(None, 1) == 2
    assert "c10d::allreduce_" in {event.name for event in profile.events()}


@group_of(2)
def test_a_work_answers_for_its_call(rank):
    got = torch.zeros(1)
    work = dist.irecv(got)
    assert not work.is_completed()
    dist.barrier()
    dist.send(torch.ones(1), 1 - rank)
    while not work.is_completed():
        time.sleep(0.01)
    assert (work._source_rank(), work.result(), work.is_success()) == (1 - rank, [got], True)
    gloo = dist.all_reduce(got, group=dist.new_group(backend="gloo"), async_op=True)
    assert gloo.wait() and gloo.is_completed() and gloo.result()[0].item() == 2


@group_of(2)
def test_the_group_has_a_store_and_true_answers(rank):
    group, backend = dist.group.WORLD, dist.group.WORLD._get_backend(CPU)
    group.get_group_store().set(f"from{rank}", "here")
    assert group.get_group_store().get(f"from{1 - rank}") == b"here"
    dist.all_reduce(ones := torch.ones(1 << 20), async_op=True)
    group._wait_for_pending_works()
    assert (ones[-1], group._get_sequence_number_for_group(), group.name()) == (2, 1, "rallier")
    assert backend.name() == "rallier"
    assert not (group.supports_window or group.supports_reconfigure)
    with pytest.raises(RuntimeError, match="rallier does not implement startCoalescing"):
        group._start_coalescing(CPU)


@pytest.mark.skipif(torch.__version__ < "2.16", reason="no Python backend can have it before")
@group_of(2)
def test_gather_into_one_tensor(rank):
    dist.gather_single(torch.tensor([rank, 5]), whole := torch.zeros(2, 2).long(), dst=1)
    assert whole.tolist() == [[[0, 0], [0, 0]], [[0, 5], [1, 5]]][rank]


@pytest.mark.skipif(torch.__version__ < "2.16", reason="PyTorch records only its own backends")
@group_of(2, TORCH_FR_BUFFER_SIZE="10")
def test_the_flight_recorder_runs_when_it_is_asked_for(rank):
    total(None, 1)
    trace = json.loads(torch._C._distributed_c10d._dump_fr_trace_json(backend="rallier"))
    assert [entry["profiling_name"] for entry in trace["entries"]] == ["rallier:all_reduce"]


@group_of(3)
def test_groups_are_split_and_merged(rank):
    world = dist.group.WORLD
    for _ in range(2):
        part = world.split_group([2, 0] if rank != 1 else [1], timedelta(seconds=50))
        assert (part.rank(), total(part, rank + 1)) == [(1, 4), (0, 2), (0, 4)][rank]
    store = dist.PrefixStore("merged", world.get_group_store())
    assert total(part.merge_remote_group(store, 3, timedelta(seconds=50)), 1) == 3
    if torch.__version__ >= "2.16":
        part = dist.split_group(split_ranks=[[0, 1]])
        assert part == dist.GroupMember.NON_GROUP_MEMBER if rank == 2 else total(part, 1) == 2


@group_of(2, backend="cpu:rallier,cuda:gloo")
def test_another_backend_serves_the_other_device(rank):
    other = dist.group.WORLD._get_backend(torch.device("cuda"))
    assert is_ours(dist.group.WORLD) and type(other) is dist.ProcessGroupGloo
    assert total(None, 1) == 2


@group_of(2)
def test_shapes_are_compared_in_the_debug_mode(rank):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    group = dist.new_group()
    assert total(group, 1) == 2
    with pytest.raises(RuntimeError, match="mismatch between collectives"):
        dist.all_reduce(torch.ones(2 + rank, 3 - rank), group=group)


@group_of(2, backend="cpu:gloo")
def test_gloo_stays_gloo_unless_it_is_replaced(rank):
    assert not is_ours(dist.group.WORLD) and dist.group.WORLD.name() == "gloo"
    dist.barrier()


@pytest.mark.parametrize("backend", ["gloo", None, "cpu:gloo"])
def test_every_gloo_group_is_replaced(backend):
    def body():
        rallier.replace_gloo()
        dist.init_process_group(backend)
        for group in (dist.group.WORLD, dist.new_group(), dist.new_group(backend="gloo")):
            assert is_ours(group) and group.name() == "gloo" and total(group, 1) == 2
            dist.monitored_barrier(group)
            DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)

    run(body, 2)


def test_the_launcher_replaces_gloo_in_an_unchanged_script():
    script = """if True:
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        print(dist.group.WORLD._get_backend(torch.device("cpu")))
    """
    done = launch("-n 2 --replace-gloo", "-c", script)
    assert (done.returncode, done.stdout.count("<rallier backend")) == (0, 2), done.stderr


def test_an_older_pytorch_is_refused_and_keeps_its_gloo():
    script = """if True:
        import pytest, torch, torch.distributed as dist, rallier._torch
        torch.__version__ = torch.torch_version.TorchVersion("2.13.0")
        rallier._torch.on_import()
        def start(backend):
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        for asked in (lambda: start("rallier"), lambda: start("cpu:rallier"), rallier.replace_gloo):
            with pytest.raises(RuntimeError, match="needs PyTorch 2.14.1 or later, but this is 2.13"):
                asked()
        start("cpu:gloo")
    """
    variables = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    subprocess.run([sys.executable, "-c", script], env=variables, check=True, timeout=LIMIT)


@group_of(2)
def test_coalesced_tensors_that_overlap_are_reduced_once_or_refused(rank):
    tied, chain = torch.ones(4), torch.ones(4)
    dist.all_reduce_coalesced([tied, tied, chain[:3], chain[1:]])
    assert tied.tolist() == chain.tolist() == [2] * 4
    with pytest.raises(ValueError, match="overlap"), dist._coalescing_manager():
        for _ in range(2):
            dist.all_gather_into_tensor(tied, torch.ones(2))


@group_of(2)
def test_autograd_notices_an_output_that_it_had_saved(rank):
    for call in (
        lambda out: dist.all_gather_into_tensor(out, torch.ones(1)),
        lambda out: dist.reduce_scatter_tensor(out, torch.ones(4)),
        lambda out: dist.all_gather([out, torch.ones(2)], torch.ones(2)),
    ):
        loss = (torch.ones(2, requires_grad=True) * (saved := torch.ones(2))).sum()
        call(saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
