"""PyTorch's own parallelism on the backend, against one process."""

import copy
import subprocess
import sys
import textwrap

import pytest
import torch
from jobs import LIMIT, group_of
from torch import nn
from torch.distributed import checkpoint, pipelining
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 8))


def batch(step):
    return torch.randn(16, 8, generator=torch.Generator().manual_seed(step))


def trained(model, share=lambda x: x, batch=batch):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(4):
        optimizer.zero_grad()
        model(share(batch(step))).square().mean().backward()
        optimizer.step()
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]


@pytest.mark.parametrize("hook", [None, "allreduce", "bf16", "power", "ALLREDUCE", "FP16_COMPRESS"])
@group_of(2)
def test_ddp(rank, hook):
    model, tolerance = mlp(), {}
    nn.init.constant_(model[0].bias, 0.1 * rank)
    model = DistributedDataParallel(model, bucket_cap_mb=25 if hook == "power" else 0.001)
    if hook == "allreduce":
        model.register_comm_hook(None, default_hooks.allreduce_hook)
    elif hook == "bf16":
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        tolerance = {"atol": 1e-3, "rtol": 1e-3}
    elif hook == "power":
        # At full rank the compression loses nothing.
        state = powerSGD_hook.PowerSGDState(None, 8, start_powerSGD_iter=2, min_compression_rate=0)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        tolerance = {"atol": 1e-3, "rtol": 1e-3}
    elif hook:
        model._register_builtin_comm_hook(getattr(torch.distributed.BuiltinCommHookType, hook))
        tolerance = {"atol": 1e-3, "rtol": 1e-3}
    alone = mlp()
    nn.init.zeros_(alone[0].bias)
    assert_close(trained(model, lambda x: x.chunk(2)[rank]), trained(alone), **tolerance)


@group_of(2)
def test_compiled_ddp(rank):
    model = torch.compile(DistributedDataParallel(mlp()), backend="aot_eager")
    assert_close(trained(model, lambda x: x.chunk(2)[rank]), trained(mlp()))


@group_of(2)
def test_ddp_goes_on_when_a_rank_has_run_out_of_inputs(rank):
    model, alone = DistributedDataParallel(mlp()), mlp()
    with Join([model], divide_by_initial_world_size=False):
        for step in range(1 + 2 * rank):
            model.zero_grad()
            model(batch(step)).mean().backward()
    alone(batch(2 * rank)).mean().backward()
    if rank == 1:
        assert_close([p.grad for p in model.parameters()], [p.grad for p in alone.parameters()])


@group_of(2)
def test_ddp_with_no_sync_and_unused_parameters(rank):
    alone = mlp()
    alone.spare = nn.Parameter(torch.ones(3))
    model = DistributedDataParallel(copy.deepcopy(alone), find_unused_parameters=True)
    with model.no_sync():
        model(batch(0).chunk(2)[rank]).mean().backward()
    model(batch(1).chunk(2)[rank]).mean().backward()
    (alone(batch(0)).mean() + alone(batch(1)).mean()).backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in alone.parameters()])


@group_of(2)
def test_ddp_with_sparse_gradients(rank):
    torch.manual_seed(0)
    alone = nn.Sequential(nn.Embedding(100, 8, sparse=True), nn.Linear(8, 2))
    model = DistributedDataParallel(copy.deepcopy(alone))

    def ids(step):
        return (batch(step).abs() * 10).long()

    assert_close(trained(model, lambda x: x.chunk(2)[rank], ids), trained(alone, batch=ids))


@group_of(4)
def test_fsdp2_with_tensor_parallelism_and_checkpoints(rank, tmp_path):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = parallelize_module(mlp(), mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])
    wanted = trained(mlp())
    assert_close(trained(model, lambda x: x.chunk(2)[rank // 2]), wanted)
    checkpoint.save(model.state_dict(), checkpoint_id=tmp_path / "now")
    checkpoint.async_save(model.state_dict(), checkpoint_id=tmp_path / "later").result()
    for name in ("now", "later"):
        resharded = fully_shard(mlp(), mesh=init_device_mesh("cpu", (4,)))
        checkpoint.load(resharded.state_dict(), checkpoint_id=tmp_path / name)
        assert_close([p.full_tensor() for p in resharded.parameters()], wanted)


@group_of(4)
def test_hybrid_sharding(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    model = fully_shard(mlp(), mesh=mesh)
    assert_close(trained(model, lambda x: x.chunk(4)[rank]), trained(mlp()))


@pytest.mark.parametrize("schedule", [pipelining.ScheduleGPipe, pipelining.Schedule1F1B])
@group_of(2)
def test_pipelining(rank, schedule):
    part, alone = [mlp()[:2], mlp()[2:]][rank], mlp()
    stage = pipelining.PipelineStage(part, rank, 2, torch.device("cpu"))
    steps = schedule(stage, 4, loss_fn=nn.functional.mse_loss)
    steps.step(target=batch(1)) if rank else steps.step(batch(0))
    nn.functional.mse_loss(alone(batch(0)), batch(1)).backward()
    wanted = [p.grad for p in [alone[:2], alone[2:]][rank].parameters()]
    assert_close([p.grad for p in part.parameters()], wanted)


def test_torchrun_restarts_an_unchanged_script_which_ends_where_one_process_does(tmp_path):
    script = """
        import os, sys, torch, torch.distributed as dist
        dist.init_process_group("rallier")
        rank, path = dist.get_rank(), sys.argv[1]
        first, weight = torch.load(path) if os.path.exists(path) else (0, torch.zeros(1))
        for step in range(first, 6):
            if (step, rank, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (3, 1, "0"):
                os._exit(1)
            gradient = torch.tensor([step * (rank + 1.0)])
            dist.all_reduce(gradient)
            weight += gradient
            if rank == 0:
                torch.save((step + 1, weight), path)
            dist.barrier()
        print(f"ended at {weight.item()} from {first > 0}")
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    flags = ["--master-addr=127.0.0.1", "--nproc-per-node=2", "--max-restarts=1"]
    command = [sys.executable, "-m", "torch.distributed.run", *flags, "train.py", "state"]
    done = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, timeout=LIMIT, check=False
    )
    assert (done.returncode, done.stdout.count("ended at 45.0 from True")) == (0, 2), done.stderr
