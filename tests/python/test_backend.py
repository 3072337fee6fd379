"""Every call of torch.distributed, with its result checked."""

import resource
import time
from datetime import timedelta

import pytest
import rallier
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from jobs import group_of
from torch.distributed import ReduceOp
from torch.distributed.distributed_c10d import _coalescing_manager

INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
OTHERS = [torch.bool, torch.complex64, torch.complex128, torch.float8_e4m3fn, torch.uint16]


def data(rank, *shape, dtype=torch.float32):
    values = torch.randint(1, 5, shape, generator=torch.Generator().manual_seed(rank))
    if dtype.is_complex:
        return (values + 1j * values.flip(0)).to(dtype)
    return values > 2 if dtype == torch.bool else values.to(dtype)


def everyone(*shape, dtype=torch.float32):
    return torch.stack([data(rank, *shape, dtype=dtype) for rank in range(3)])


def same(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


def both_ways(call, *arguments, **keywords):
    """Yields after a synchronous call, and after an asynchronous one, on fresh copies."""
    for async_op in (False, True):
        fresh = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, arguments)
        work = call(*fresh, async_op=async_op, **keywords)
        assert not async_op or (work.wait() and work.is_completed())
        yield fresh


@group_of(3)
def test_every_reduction_on_every_type(rank):
    for dtype in INTEGERS + FLOATS:
        a, b, c = stack = everyone(50, dtype=dtype)
        wanted = {ReduceOp.SUM: a + b + c, ReduceOp.PRODUCT: a * b * c}
        wanted |= {ReduceOp.MIN: stack.amin(0), ReduceOp.MAX: stack.amax(0)}
        wanted[ReduceOp.AVG] = (stack.double().sum(0) / 3).to(dtype)
        if dtype in INTEGERS:
            wanted |= {ReduceOp.BAND: a & b & c, ReduceOp.BOR: a | b | c, ReduceOp.BXOR: a ^ b ^ c}
        for op, result in wanted.items():
            for (got,) in both_ways(dist.all_reduce, stack[rank], op=op):
                torch.testing.assert_close(got, result)
    flags = everyone(50, dtype=torch.bool)
    for op, result in {ReduceOp.SUM: flags.any(0), ReduceOp.MIN: flags.all(0)}.items():
        for (got,) in both_ways(dist.all_reduce, flags[rank], op=op):
            same(got.view(torch.uint8), result.view(torch.uint8))
    for dtype in (torch.complex64, torch.float8_e4m3fn):
        for (got,) in both_ways(dist.all_reduce, data(rank, 9, dtype=dtype)):
            wide = torch.complex64 if dtype.is_complex else torch.float32
            same(got.to(wide), everyone(9, dtype=dtype).to(wide).sum(0))


@group_of(3)
def test_every_type_is_moved(rank):
    for dtype in INTEGERS + FLOATS + OTHERS:
        stack = everyone(3, 4, dtype=dtype)
        own, blank = stack[rank], torch.zeros_like(stack)
        for (got,) in both_ways(dist.broadcast, own, src=1):
            same(got, stack[1])
        for output in (blank, blank.view(9, 4)):
            for got, _ in both_ways(dist.all_gather_into_tensor, output, own):
                same(got.view(stack.shape), stack)
        for got, _ in both_ways(dist.all_gather, list(blank), own):
            same(got, list(stack))
        for got, _ in both_ways(dist.all_to_all_single, blank[0], own):
            same(got, stack[:, rank])
        for got, _ in both_ways(dist.all_to_all, list(blank[0]), list(own)):
            same(got, list(stack[:, rank]))
        for _, got in both_ways(dist.gather, own, list(blank) if rank == 2 else None, dst=2):
            same(got, list(stack) if rank == 2 else None)
        for got, _ in both_ways(dist.scatter, blank[0], list(stack) if rank == 1 else None, src=1):
            same(got, own)


@pytest.mark.parametrize("unit", [1, 200_000])
@group_of(3)
def test_uneven_forms(rank, unit):
    sizes = [0, 2 * unit, 3 * unit]
    parts = [data(each, size) for each, size in enumerate(sizes)]
    blanks = [torch.zeros(size) for size in sizes]
    for got, _ in both_ways(dist.all_gather, blanks, parts[rank]):
        same(got, parts)
    for got, given in both_ways(dist.reduce_scatter, blanks[rank], [p * rank for p in parts]):
        same((got, given), (3 * parts[rank], [p * rank for p in parts]))
    for got, _ in both_ways(dist.all_to_all, [blanks[rank]] * 3, [p + rank for p in parts]):
        same(got, [parts[rank] + each for each in range(3)])
    splits = {"output_split_sizes": [sizes[rank]] * 3, "input_split_sizes": sizes}
    output, given = torch.zeros(3 * sizes[rank]), torch.cat(parts) + rank
    for got, _ in both_ways(dist.all_to_all_single, output, given, **splits):
        same(got, torch.cat([parts[rank] + each for each in range(3)]))


@group_of(3)
def test_reduce_and_reduce_scatter(rank):
    stack = everyone(6, 5)
    for (got,) in both_ways(dist.reduce, stack[rank], dst=1):
        same(got, stack.sum(0) if rank == 1 else stack[rank])
    for got, _ in both_ways(
        dist.reduce_scatter_tensor, torch.zeros(2, 5), stack[rank], op=ReduceOp.MAX
    ):
        same(got, stack.amax(0).chunk(3)[rank])


@group_of(3)
def test_coalesced_and_functional_forms(rank):
    tensors, totals = [data(rank, 3), data(rank, 6, 2)], [everyone(3).sum(0), everyone(6, 2).sum(0)]
    for async_ops in (False, True):
        sums = [tensor.clone() for tensor in tensors]
        gathered, scattered = (
            [torch.zeros(3, 3), torch.zeros(3, 6, 2)],
            [torch.zeros(1), torch.zeros(2, 2)],
        )
        for call, pairs in [
            (dist.all_reduce, zip(sums)),
            (dist.all_gather_into_tensor, zip(gathered, tensors, strict=True)),
            (dist.reduce_scatter_tensor, zip(scattered, tensors, strict=True)),
        ]:
            with _coalescing_manager(async_ops=async_ops) as manager:
                for pair in pairs:
                    call(*pair)
            manager.wait()
        same((sums, gathered), (totals, [everyone(3), everyone(6, 2)]))
        same(scattered, [total.chunk(3)[rank] for total in totals])
    lists = [[torch.zeros(3), torch.zeros(6, 2)] for _ in range(3)]
    dist.all_gather_coalesced(lists, tensors)
    same(lists, [[data(each, 3), data(each, 6, 2)] for each in range(3)])
    world = dist.group.WORLD
    dist.all_reduce(wrapped := functional.all_reduce(tensors[0], "sum", world))
    same(wrapped.wait(), 3 * totals[0])
    same(functional.all_reduce(tensors[0], "sum", world).wait(), totals[0])
    same(functional.all_to_all_single(tensors[0], None, None, world).wait(), everyone(3)[:, rank])


@group_of(3)
def test_any_strides_give_the_logical_result(rank):
    views = [
        lambda x: x.permute(2, 0, 1),
        lambda x: x[:, ::2, 1],
        lambda x: x[1:, :, :3],
        lambda x: x[2, 1, 0],
    ]
    for view in views:
        for async_op in (False, True):
            base, wanted = data(rank, 3, 4, 5), data(rank, 3, 4, 5)
            view(wanted).copy_(view(everyone(3, 4, 5).sum(0)))
            # One rank's tensor is laid out differently from the others'.
            tensor = view(base) if rank else view(base).contiguous()
            with torch.inference_mode():
                work = dist.all_reduce(tensor, async_op=async_op)
            assert work is None or work.get_future().wait()[0] is tensor
            same(*((base, wanted) if rank else (tensor, view(wanted))))
    output = torch.zeros(4, 3).t()
    dist.all_gather_into_tensor(output, torch.tensor(float(rank)).expand(4))
    same(output, torch.arange(3.0).expand(4, 3).t())
    negated = data(rank, 4, dtype=torch.complex64).conj().imag
    dist.all_gather_into_tensor(output, negated)
    same(output, -everyone(4, dtype=torch.complex64).imag)


@group_of(2)
def test_calls_in_a_row_see_each_others_results(rank):
    for layout in (lambda x: x, torch.t):
        x, gathered, part = (
            layout(torch.full((4, 6), rank + 1.0)),
            torch.zeros(2, 24),
            torch.zeros(24),
        )
        parts = [layout(each.view(4, 6)) for each in gathered]
        narrow = (
            torch.zeros(2, dtype=torch.float8_e5m2) if rank else torch.ones(2).to(torch.float8_e5m2)
        )
        time.sleep(0.2 * rank)
        works = [
            dist.reduce(x, 0, async_op=True),
            dist.broadcast(x, 0, async_op=True),
            dist.all_to_all(parts, [x, x], async_op=True),
            dist.reduce_scatter(part, list(gathered), async_op=True),
            dist.broadcast(narrow, 0, async_op=True),
            dist.all_reduce(narrow, async_op=True),
        ]
        assert works[-1].wait() and all(work.is_completed() for work in works)
        assert [each.float().unique().tolist() for each in (x, part, narrow)] == [[3], [6], [2]]


@group_of(3)
def test_inputs_may_be_views_of_outputs(rank):
    for count in (2, 100_000):
        whole = everyone(count) * (torch.arange(3) == rank)[:, None]
        dist.all_gather_into_tensor(whole, whole[rank] if rank else whole[rank].clone())
        same(whole, everyone(count))
        dist.reduce_scatter_tensor(whole[rank if rank else 2], whole)
        same(whole[rank if rank else 2], 3 * data(rank, count))
        whole = data(rank, 3, count)
        dist.all_to_all_single(whole, whole)
        same(whole, everyone(3, count)[:, rank])
        parts = list(data(rank, 3, count))
        dist.all_to_all(parts, parts)
        same(parts, list(everyone(3, count)[:, rank]))
        parts = list(data(rank, 3, count))
        dist.reduce_scatter(parts[0], parts)
        same(parts[0], everyone(3, count).sum(0)[rank])


@group_of(2)
def test_contiguous_tensors_are_never_copied(rank):
    whole, half = torch.ones(2, 16 << 20), torch.ones(16 << 20)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    dist.all_gather(list(whole), half)
    dist.all_gather_into_tensor(whole, whole[rank])
    dist.reduce_scatter(half, list(whole))
    dist.gather(half, list(whole) if rank == 0 else None)
    dist.broadcast(whole, 0, async_op=True).wait()
    assert (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 < half.nbytes / 2


@group_of(3)
def test_sparse_tensors_are_summed(rank):
    dense = everyone(8, 2) * (everyone(8, 1) > 2)
    dense[0] = 0
    for (got,) in both_ways(dist.all_reduce, dense[rank].to_sparse(1)):
        same(got.to_dense(), dense.sum(0))


@group_of(3)
def test_messages_and_objects(rank):
    after, before = (rank + 1) % 3, (rank - 1) % 3
    for count in (1, 1 << 20):
        got = torch.zeros(count, 2)[:, 0]
        both = [
            dist.P2POp(dist.isend, data(rank, count), after),
            dist.P2POp(dist.irecv, got, before),
        ]
        assert all(work.wait() for work in dist.batch_isend_irecv(both))
        same(got, data(before, count))
    if rank:
        dist.send(torch.tensor([rank]), 0, tag=7)
    else:
        got = torch.tensor([0])
        assert sorted((dist.recv(got, tag=7), got.item()) for _ in range(2)) == [(1, 1), (2, 2)]
    objects = [None] * 3
    dist.all_gather_object(objects, {"é" * rank})
    assert objects == [{""}, {"é"}, {"éé"}]
    dist.gather_object(rank, objects if rank == 0 else None)
    dist.broadcast_object_list(objects)
    own = [None]
    dist.scatter_object_list(own, objects)
    assert (objects, own) == ([0, 1, 2], [rank])


@group_of(3)
def test_new_groups(rank):
    options = rallier.Options(high_priority=True, reproducible=True)
    for ranks in ([0, 2], [0, 1, 2], [1]):
        group = dist.new_group(ranks, pg_options=options, use_local_synchronization=len(ranks) < 2)
        if rank in ranks:
            tensor = torch.tensor([rank])
            dist.broadcast(tensor, ranks[-1], group)
            dist.all_reduce(tensor, group=group)
            assert (tensor.item(), dist.get_backend(group)) == (ranks[-1] * len(ranks), "rallier")
            dist.monitored_barrier(group, timedelta(seconds=60))
            dist.destroy_process_group(group)


@group_of(2)
def test_asynchronous_calls_keep_their_order_their_tensors_and_go_on_unattended(rank):
    tensors = [torch.full((300_000,), float(number)) for number in range(20)]
    dist.all_reduce(replaced := torch.ones(5_000_000), async_op=True)
    replaced.data = torch.ones(1)
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    while rank == 0 and not works[-1].is_completed():
        time.sleep(0.01)
    assert all(work.wait() for work in reversed(works))
    same(tensors, [torch.full((300_000,), 2.0 * number) for number in range(20)])


@group_of(2)
def test_callbacks_may_wait_for_other_futures(rank):
    time.sleep(0.2 * rank)
    first, second, third = (torch.ones(3) for _ in range(3))
    futures = [dist.all_reduce(tensor, async_op=True).get_future() for tensor in (first, second)]

    def callback(_):
        return futures[1].wait()[0] + dist.all_reduce(third, async_op=True).get_future().wait()[0]

    same(futures[0].then(callback).wait(), torch.full((3,), 4.0))


@group_of(2)
def test_a_callback_may_start_calls_in_any_order_of_groups(rank):
    groups = [dist.new_group(), dist.new_group()][:: 1 - 2 * rank]
    time.sleep(0.2 * (1 - rank))

    def callback(_):
        works = [dist.all_reduce(torch.ones(1), group=g, async_op=True) for g in groups[:1]]
        futures = [works[0].get_future()]
        futures.append(dist.all_reduce(torch.ones(1), group=groups[1], async_op=True).get_future())
        return sum(future.wait()[0] for future in futures)

    first = dist.all_reduce(torch.ones(1 << 22), async_op=True)
    assert first.get_future().then(callback).wait().item() == 4


@group_of(2)
def test_a_high_priority_call_overtakes_bulk_work(rank):
    urgent = dist.new_group(pg_options=rallier.Options(high_priority=True))
    bulk, order = torch.ones(8 << 20), []
    dist.barrier(urgent)
    works = [dist.all_reduce(bulk, ReduceOp.MAX, async_op=True) for _ in range(40)]
    works.append(dist.all_reduce(torch.ones(24 << 20), group=urgent, async_op=True))
    before = sum(work.is_completed() for work in works)
    futures = [
        work.get_future().then(lambda _, n=n: order.append(n)) for n, work in enumerate(works)
    ]
    torch.futures.wait_all(futures)
    assert order.index(40) < 40 or before > 30, order


@group_of(2)
def test_bad_arguments_are_refused_and_the_group_goes_on(rank):
    ones, shrunk = torch.ones(4), torch.ones(4)
    shrunk.untyped_storage().resize_(8)
    for said, call in {
        "lazy view": lambda: dist.all_reduce((ones * 1j).conj().imag),
        "stacked or joined": lambda: dist.all_gather_into_tensor(torch.ones(2, 4), ones.view(2, 2)),
        "shapes differ": lambda: dist.all_gather(list(torch.ones(2, 2, 2)), ones),
        "overlaps itself": lambda: dist.all_reduce(ones[:1].expand(4)),
        "outputs overlap": lambda: dist.all_gather([torch.ones(4)] * 2, ones),
        "needs 16 bytes of storage, but has 8": lambda: dist.all_reduce(shrunk),
        "needs integers": lambda: dist.all_reduce(ones, ReduceOp.BAND),
        "no mean": lambda: dist.all_reduce(ones > 0, ReduceOp.AVG),
        "PREMUL_SUM": lambda: dist.all_reduce(ones, dist._make_nccl_premul_sum(2.0)),
        "but needs 8": lambda: dist.all_gather_into_tensor(torch.ones(7), ones),
        "one type": lambda: dist.all_gather_into_tensor(torch.ones(8).int(), ones),
        "root 2": lambda: dist.broadcast(ones, 2),
        "3 entries": lambda: dist.all_gather(list(torch.ones(3, 4)), ones),
        "do not divide": lambda: dist.all_to_all_single(ones[:3], ones[:3]),
        "SUM and AVG": lambda: dist.all_reduce(ones.to_sparse(), ReduceOp.MAX),
    }.items():
        with pytest.raises(ValueError, match=said):
            call()
    dist.all_reduce(ones)
    same(ones, torch.full((4,), 2.0))
