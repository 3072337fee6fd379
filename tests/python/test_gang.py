"""rallier.Gang."""

import array
import os
import pickle

import numpy as np
import pytest
import rallier
import torch
import torch.distributed as dist
from jobs import die, gang_of, group_of, run
from numpy.testing import assert_array_equal as same


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__


@gang_of(3)
def test_every_operation(gang):
    rank, blocks = gang.rank, np.arange(6.0).reshape(3, 2)
    own, out, block = blocks * (rank + 1), np.zeros((3, 2)), np.zeros(2)
    gang.reduce_scatter(block, own, rallier.ReduceOp.MEAN)
    same(block, 2 * blocks[rank])
    gang.all_gather(out, block, algorithm="ring", async_op=True).wait()
    same(out, 2 * blocks)
    gang.all_to_all(out, own)
    same(out, [blocks[rank] * each for each in (1, 2, 3)])
    gang.scatter(block, own if rank == 2 else None, 2)
    gang.gather(None if rank else out, block)
    gang.broadcast(out)
    same(out, 3 * blocks)
    gang.reduce(own, "Max", 1)
    same(own, blocks * [1, 3, 3][rank])
    uneven = np.zeros(3, np.complex64)
    gang.all_gather(uneven, np.full(rank, 1j * rank, np.complex64), counts=[0, 1, 2])
    same(uneven, [1j, 2j, 2j])
    gang.reduce_scatter(out)
    gang.all_gather(out)
    same(out, 9 * blocks)
    outputs = [np.zeros(each, np.int8) for each in range(3)]
    gang.all_gather_to_list(outputs, np.full(rank, rank, np.int8))
    assert [each.tolist() for each in outputs] == [[], [1], [2, 2]]
    assert (gang.all_sum(2**60), gang.all_sum(0.5), gang.broadcast_flag(rank == 1, 1)) == (
        3 * 2**60,
        1.5,
        True,
    )
    assert gang.broadcast_objects({"from": rank}, 2) == {"from": 2}
    assert gang.all_gather_objects("é" * rank) == ["", "é", "éé"]
    with pytest.raises(ValueError, match="rank 1 cannot be pickled"):
        gang.all_gather_objects((lambda: 0) if rank == 1 else 0)
    assert gang.send_recv(
        own, (rank + 1) % 3, out, before := (rank - 1) % 3, 4
    ) == rallier.Received(before, 4, 6)
    pending = gang.recv(buffer := bytearray(9), tag=5, async_op=True)
    gang.send(b"hello", (rank + 1) % 3, 5)
    assert (pending.wait(), pending.done(), buffer[:5]) == (
        rallier.Received(before, 5, 5),
        True,
        b"hello",
    )
    gang.close()


@gang_of(2)
def test_any_array_is_used_where_it_lies(gang):
    unaligned = np.frombuffer(bytearray(17), np.float64, offset=1)
    arrays = [np.ones((3, 4)).T, np.ones(8, np.float16)[::-2], np.array(1, np.int32), unaligned]
    arrays += [torch.ones(3, dtype=torch.bfloat16), torch.ones(2, 3).t()]
    for each in arrays:
        for wrap in (lambda x: x, OnlyDlpack):
            each[...] = 1
            gang.all_reduce(wrap(each))
            assert (each == 2).all()
    parameter, integers = torch.nn.Parameter(torch.ones(2)), array.array("i", [1, 2])
    gang.all_reduce(parameter)
    gang.all_reduce(integers)
    assert (parameter.tolist(), integers.tolist()) == ([2, 2], [2, 4])
    words = np.array(["one", "two"] if gang.rank else ["   ", "   "])
    gang.broadcast(words, 1)
    same(words, ["one", "two"])


@gang_of(2)
def test_bad_arguments_are_refused_and_the_gang_goes_on(gang):
    ones, frozen = np.ones(2), np.ones(2)
    frozen.flags.writeable = False
    for said, call in [
        ("read-only", lambda: gang.all_reduce(frozen)),
        ("read-only", lambda: gang.all_reduce(OnlyDlpack(frozen))),
        ("read-only", lambda: gang.all_reduce(np.float32(1))),
        ("read-only", lambda: gang.recv(b"bytes")),
        ("but needs 4", lambda: gang.all_gather(np.ones(3), ones)),
        ("but needs 4", lambda: gang.all_gather(np.ones(3), ones, async_op=True).wait()),
        ("one type", lambda: gang.all_gather(np.ones(4, np.float32), ones)),
        ("no reduction", lambda: gang.all_reduce(ones, "median")),
        ("expected one of", lambda: gang.all_reduce(ones, algorithm="magic")),
        ("not reduced", lambda: gang.all_reduce(ones.astype(">f8"))),
        ("Python objects", lambda: gang.broadcast(np.array([{}]))),
        ("from 0", lambda: gang.broadcast(ones, -1)),
        ("out of range", lambda: gang.send(ones, 2)),
        ("twice", lambda: gang.create_gang([0, 0])),
        ("does not divide", lambda: rallier.setup_parallel_gangs(gang, tp=3)),
        ("0 seconds or more", lambda: gang.monitored_barrier(float("nan"))),
    ]:
        with pytest.raises(ValueError, match=said):
            call()
    with pytest.raises(TypeError, match="buffer protocol"):
        gang.all_reduce([1, 2])
    assert gang.all_sum(1) == 2


@gang_of(4)
def test_meshes_become_process_groups_and_come_back(gang):
    mesh = rallier.setup_parallel_gangs(gang, tp=2)
    assert (mesh.tp.job_ranks, mesh.dp.job_ranks) == (
        [gang.rank & 2, gang.rank | 1],
        [gang.rank & 1, gang.rank | 2],
    )
    assert (mesh.hybrid(1).replicated.size, gang.split(gang.rank % 2, -gang.rank).job_ranks[0]) == (
        2,
        gang.rank | 2,
    )
    group, total = mesh.dp.as_process_group(), torch.tensor([gang.rank])
    assert mesh.dp.as_process_group() is group and gang.as_process_group() is dist.group.WORLD
    dist.broadcast(total, gang.rank | 2, group)
    dist.all_reduce(total, group=dist.new_group([0, 1, 2, 3]))
    assert total.item() == 10
    assert rallier.Gang.from_process_group(group).all_sum(gang.rank) == 2 + 2 * (gang.rank & 1)
    dist.destroy_process_group()
    gang.close()


@group_of(2)
def test_another_backends_group_gives_a_gang(rank):
    gang = rallier.Gang.from_process_group(dist.new_group(backend="gloo"))
    backwards = gang.create_gang([1, 0]).as_process_group()
    assert (gang.all_sum(rank + 1), dist.get_rank(backwards)) == (3, 1 - rank)
    dist.barrier(backwards)


@gang_of(3, victims=[0])
def test_an_error_has_the_culprit_and_the_survivors_shrink(gang):
    if gang.rank == 0:
        die()
    with pytest.raises(rallier.GangError) as raised:
        gang.barrier()
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.rank, error.kind, error.operation) == (0, "Died", "barrier")
    with gang.shrink() as shrunk:
        assert (shrunk.origin, shrunk.all_sum(1)) == (rallier.Origin([1, 2], 0), 2)


def test_fake_gangs():
    def body():
        ones = np.ones(2)
        rallier.Gang.fake(1, 8).all_reduce(ones)
        assert (ones.tolist(), rallier.fake_gangs().tp.size) == ([8, 8], 1)

    run(body, 1)


@pytest.mark.parametrize(("variable", "given"), [("", None), ("3", None), ("3", 5)])
def test_compute_threads(variable, given):
    def body():
        torch.set_num_threads(7)
        with rallier.Gang.from_env(num_threads=given):
            share = max(len(os.sched_getaffinity(0)) // 2, 1)
            assert torch.get_num_threads() == (given or (7 if variable else share))

    run(body, 2, OMP_NUM_THREADS=variable)
