"""One rank of a job that has a host for each: PyTorch's groups take the option compression."""

import pytest
import rallier
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

torch.set_num_threads(1)


def gradient(wrap):
    torch.manual_seed(0)
    layer = torch.nn.Linear(256, 300, bias=False)
    torch.manual_seed(1 + dist.get_rank())
    model = wrap(layer)
    model(torch.randn(8, 256)).pow(4).mean().backward()
    found = layer.weight.grad
    return found.full_tensor() if hasattr(found, "full_tensor") else found


def replicated(group):
    return gradient(lambda layer: DistributedDataParallel(layer, process_group=group))


def sharded(group):
    return gradient(lambda layer: fully_shard(layer, mesh=DeviceMesh.from_group(group, "cpu")))


dist.init_process_group("rallier", pg_options=rallier.Options(compression="int8"))
exact = replicated(dist.new_group())
halved = dist.new_group(pg_options=rallier.Options(compression="bf16"))
for group, least, most in [(dist.group.WORLD, 0.003, 0.03), (halved, 0.0005, 0.005)]:
    for found in replicated(group), sharded(group):
        assert least < (found - exact).norm() / exact.norm() < most
        everybody = [torch.empty_like(found) for _ in range(dist.get_world_size())]
        dist.all_gather(everybody, found, group)
        assert all(torch.equal(each, found) for each in everybody)

    scaled = torch.ones(100_000)
    scaled[dist.get_rank()] = [torch.inf, torch.nan, 1][dist.get_rank()]
    dist.all_reduce(scaled, group=group, async_op=True).wait()
    assert scaled[0] == torch.inf and scaled[1].isnan() and scaled[2:].isfinite().all()

# Short tensors stay exact though they pass the threshold together, and a long one is rounded.
tensors = [torch.full((10_000,), 1000.0), torch.full((10_000,), 1000.0), torch.tensor([0.5, 1, 3])]
long = torch.tensor([1000.0, 1]).repeat(10_000)
dist.all_reduce_coalesced([*tensors, long])
assert tensors[2].tolist() == [1.5, 3, 9] and (tensors[0] == 3000).all() and long[1] == 0

numbers = torch.full((20_000,), 1000 + 1j)
rallier.Gang.from_process_group().all_reduce(numbers)
assert (numbers == 3000 + 3j).all()

with pytest.raises(ValueError, match="reproducible"):
    dist.new_group(pg_options=rallier.Options(compression="bf16", reproducible=True))
with pytest.raises(ValueError, match="bf16"):
    dist.new_group(pg_options=rallier.Options(compression="zip"))
dist.destroy_process_group()
