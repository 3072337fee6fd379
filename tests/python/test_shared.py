"""Shared buffers, and the arrays that native code takes by itself."""

import gc
import os
import warnings

import numpy as np
import pytest
import rallier
import torch
import torch.distributed as dist
from jobs import die, gang_of, group_of
from numpy.testing import assert_array_equal as same
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

newest = pytest.mark.skipif(torch.__version__ < "2.16", reason="it cannot allocate through Python")


def shared_ranges():
    """Those of this process's own buffers, and of its peers' that it has mapped."""
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "rallier-buffers" in line]
    return [range(int(start, 16), int(end, 16)) for start, end in spans]


def is_shared(tensor):
    return any(tensor.data_ptr() in each for each in shared_ranges())


@gang_of(1)
def test_zeros_are_ordinary_arrays_and_tensors(gang):
    for shape in (5000, (), (0, 3), [70, 90], np.int64(3), np.array(4)):
        for dtype in (float, "int8", np.complex64, [("a", "i2"), ("b", "f8")]):
            array, plain = rallier.zeros(shape, dtype), np.zeros(shape, dtype)
            same(array, plain, strict=True)
            assert type(array) is np.ndarray and array.flags.writeable
        for dtype in (torch.bfloat16, torch.bool, torch.complex128):
            tensor = rallier.zeros(shape, dtype)
            assert tensor.shape == plain.shape and tensor.dtype == dtype and not tensor.any()
            assert tensor._base is None and tensor.is_contiguous()
    with pytest.raises(MemoryError, match="available"):
        rallier.zeros(1 << 42, np.float32)
    with pytest.raises(MemoryError):
        rallier.zeros((1 << 62, 1 << 62), torch.float32)
    with pytest.raises(ValueError, match="a length"):
        rallier.zeros(-1)
    with pytest.raises(ValueError, match="objects"):
        rallier.zeros(3, object)


@gang_of(1)
def test_memory_lasts_as_long_as_a_view_and_a_child_has_its_own(gang):
    torch.set_num_threads(1)  # OpenMP hangs in a child once its threads have run
    view = rallier.zeros(100_000, torch.float32)[50_000:]
    gc.collect()
    view += 1
    if (child := os.fork()) == 0:
        view += 1
        os._exit(int(view[0]))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
    assert is_shared(view) and view.sum() == 50_000
    del view
    assert shared_ranges() == []


@gang_of(3)
def test_any_part_works_beside_ordinary_arrays(gang):
    make = np.zeros if gang.rank == 1 else rallier.zeros
    whole, ramp = make(200_000, np.int32), np.arange(90_000, dtype=np.int32)
    part = whole[1001 * gang.rank + 1 :][:90_000]
    part[:] = ramp * (gang.rank + 1)
    gang.all_reduce(part)
    same(part, 6 * ramp)
    gang.all_gather(part, np.full(30_000, gang.rank, np.int32), async_op=True).wait()
    same(part, ramp // 30_000)
    part += gang.rank
    gang.broadcast(part, 2)
    same(part, ramp // 30_000 + 2)
    assert np.count_nonzero(whole) == 90_000
    # Even the rank with no shared buffer has used its peers'.
    assert len(shared_ranges()) >= 2


@gang_of(2, victims=[1])
def test_an_array_outlives_a_failed_call(gang):
    array = rallier.zeros(1 << 18, np.float32)
    gang.all_reduce(array)
    if gang.rank == 1:
        die()
    array += 3
    with pytest.raises(rallier.GangError):
        gang.all_reduce(array)
    gang.shrink().all_reduce(array)
    same(array, 3)


@newest
@group_of(2)
def test_ddp_and_fsdp_allocate_through_the_backend(rank):
    layer = nn.Linear(200, 200, bias=False)
    address, model = (
        layer.weight.data_ptr(),
        DistributedDataParallel(layer, gradient_as_bucket_view=True),
    )
    for _ in range(3):
        model.zero_grad()
        model(torch.full((200,), 2.0 * rank)).sum().backward()
        assert is_shared(layer.weight.grad) and (layer.weight.grad == 1).all()
    assert layer.weight.data_ptr() == address

    seen, backend = [], type(dist.group.WORLD._get_backend(torch.device("cpu")))
    allocate = backend.allocate_tensor
    backend.allocate_tensor = lambda *given, **named: (
        seen.append(allocate(*given, **named)) or seen[-1]
    )
    sharded = fully_shard(nn.Linear(200, 200, bias=False))
    sharded.set_allocate_memory_from_process_group_for_comm(True)
    sharded(torch.full((200,), 2.0 * rank)).sum().backward()
    assert (sharded.weight.grad.full_tensor() == 1).all()
    assert seen and all(map(is_shared, seen))


@gang_of(2)
def test_a_known_class_and_dtype_skip_no_check(gang):
    for known in (torch.ones(4), torch.ones(4), np.ones(4), np.ones(4)):
        gang.all_reduce(known)
        assert known.tolist() == [2] * 4
    for matrix in (torch.ones(3, 4), np.ones((3, 4))):
        gang.all_reduce(matrix[:, 1])
        gang.all_reduce(matrix[2:].T)
        assert matrix.tolist() == [[1, 2, 1, 1], [1, 2, 1, 1], [2, 4, 2, 2]]
    # The same bytes in another order are not the same array.
    for matrix in (torch.arange(4.0).view(2, 2), np.arange(4.0).reshape(2, 2)):
        gang.broadcast(matrix.T if gang.rank else matrix)
        assert matrix.tolist() == ([[0, 2], [1, 3]] if gang.rank else [[0, 1], [2, 3]])
    original = torch.ones(4)
    gang.all_reduce(original._lazy_clone())
    assert original.tolist() == [1] * 4

    freed, shortened, frozen = torch.ones(4), torch.ones(4), np.ones(4)
    freed.untyped_storage().resize_(0)
    shortened.untyped_storage().resize_(15)
    frozen.flags.writeable = False
    warnings.simplefilter("ignore")
    for array, cause in [
        (freed, "storage"),
        (shortened, "storage"),
        (torch.ones(4)._neg_view(), "lazy view"),
        (torch.ones(4, device="meta"), "CPU"),
        (torch.ones(4).to_sparse(), "dense"),
        (torch.nested.nested_tensor([torch.ones(2), torch.ones(2)]), "dense"),
        (torch._efficientzerotensor(4), "storage"),
        (torch.ones(1).expand(4), "overlaps"),
        (frozen, "read-only"),
        (np.ma.ones(4), "mask"),
        (np.ones(4, ">f8"), "not reduced"),
    ]:
        with pytest.raises(ValueError, match=cause):
            gang.all_reduce(array)
    gang.barrier()
