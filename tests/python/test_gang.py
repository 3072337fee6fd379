"""rallier.Gang."""

import array
import ctypes
import os
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import rallier
import torch
import torch.distributed as dist
from jobs import die, gang_of, group_of, run
from numpy.testing import assert_array_equal as same
from torch.testing._internal.two_tensor import TwoTensor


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


class Immutable:
    """Lends its memory as Arrow does, through the DLPack that has no flags."""

    def __init__(self, array):
        self.__dlpack__ = lambda **_: array.__dlpack__()


class Column:
    """Lends no memory, as a pandas Series."""

    def __init__(self, array):
        self.__array__ = lambda dtype=None, copy=None: array


@gang_of(2)
def test_a_rank_that_only_reads_takes_read_only_arrays(gang):
    rank, values = gang.rank, np.array([3, 4], np.uint8)
    for frozen in (values.tobytes(), Immutable(values), Column(values)):
        got, both = np.ones(2, np.uint8), np.zeros(4, np.uint8)
        gang.reduce(frozen if rank else got)
        gang.all_gather(both, frozen)
        assert (got.tolist(), both.tolist()) == ([1, 1] if rank else [4, 5], [3, 4, 3, 4])
        gang.broadcast(frozen if rank else got, 1)
        same(got, [1, 1] if rank else values)
        with pytest.raises(ValueError, match="read-only"):
            gang.all_reduce(frozen)
    assert values.tolist() == [3, 4] and values.flags.writeable


@gang_of(2)
def test_dates_are_moved_and_their_units_compared(gang):
    for dtype in ("M8[D]", "m8[ms]", ">M8[s]", [("at", "M8[ns]"), ("value", "f4")]):
        values, got = np.arange(1, 3).astype(dtype), np.zeros(4, dtype)
        gang.all_gather(got[::2], values[gang.rank :][:1])
        gang.all_gather(got[1::2], Column(values[:1]))
        same(got, values[[0, 0, 1, 0]])
        with pytest.raises(ValueError, match="not reduced"):
            gang.all_reduce(got)
    gang.all_gather(days := np.zeros(2, "M8[D]"), np.datetime64(gang.rank, "D"))
    assert days.astype(str).tolist() == ["1970-01-01", "1970-01-02"]
    with pytest.raises(rallier.GangError, match="element types"):
        gang.all_gather(np.zeros(2, f"M8[{'Ds'[gang.rank]}]"))


@gang_of(3)
def test_all_sum_takes_an_int_here_and_a_float_there(gang):
    assert repr(gang.all_sum([sum([]), 0.25, np.int8(-2)][gang.rank])) == "-1.75"
    assert repr(gang.all_sum([2**64 - 1, 2**63, -3][gang.rank])) == repr(2**64 + 2**63 - 4)
    with pytest.raises(ValueError, match="below 2"):
        gang.all_sum(2**64)
    assert repr(gang.all_sum(np.array(2**53 + 1))) == repr(3 * (2**53 + 1))
    assert repr(gang.all_sum(np.array(0.5, "f4"))) == "1.5"
    for other in ["12", b"12", np.str_("12"), np.complex64(1j), np.array(1j), np.timedelta64(1)]:
        with pytest.raises(TypeError, match="real number"):
            gang.all_sum(other)


@gang_of(2)
def test_counts_and_lengths_are_in_the_arrays_own_elements(gang):
    for dtype in ("c8", "U3", ">i2", [("key", "u8"), ("value", "f4")]):
        values, got = np.arange(3).astype(dtype), np.zeros(3, dtype)
        gang.all_gather(got, values[gang.rank :][: 1 + gang.rank], counts=[1, 2])
        same(got, values)
        assert gang.send_recv(values[:2], 1 - gang.rank, got, 1 - gang.rank).len == 2


@gang_of(2)
def test_ranks_must_agree_on_the_true_type(gang):
    e4m3, e5m2 = (torch.ones(2).to(each) for each in (torch.float8_e4m3fn, torch.float8_e5m2))
    unaligned = np.frombuffer(bytearray(25), "u8,f4", offset=1)
    alike = [(np.ones(2, bool), torch.ones(2).bool()), (e4m3, OnlyDlpack(e4m3))]
    alike += [(np.ones(2, "c8"), torch.ones(2).cfloat()), (np.ones(2, "u8,f4"), unaligned)]
    for pair in alike:
        gang.broadcast(pair[gang.rank])
        gang.recv(pair[1], 0) if gang.rank else gang.send(pair[0], 1)
    assert pair[gang.rank].tolist() == [(1, 1), (1, 1)]
    records = [[("a", "u2"), ("b", "u2")], [("b", "u2"), ("a", "u2")]]
    dtypes = [("?", "u1"), ("c8", "f4"), (">f4", ">i4"), (">u4", "u1"), ("U1", "U2"), records]
    unlike = [[np.zeros(8, "u1").view(each) for each in pair] for pair in dtypes]
    for pair in [*unlike, (e4m3, e5m2)]:
        own = pair[gang.rank]
        with pytest.raises(ValueError, match="stays queued"):
            gang.create_gang([0, 1]).send_recv(own, 1 - gang.rank, own, 1 - gang.rank)
        with pytest.raises(rallier.GangError) as raised:
            gang.create_gang([0, 1]).all_gather_to_list([own[:0], own[:0]], own[:0])
        assert raised.value.kind == "Mismatch"
        with pytest.raises(rallier.GangError) as raised:
            (other := gang.create_gang([0, 1])).broadcast(own)
            other.barrier()
        assert raised.value.kind == "Mismatch"


@gang_of(2)
def test_threads_may_wait_at_once_in_calls_that_cannot_be_confused(gang):
    def at_once(*calls):
        # Rank 0's threads all wait, in this order, until rank 1 makes the calls one by one.
        if gang.rank == 1:
            gang.recv(bytearray(1), 0)
            return [call() for call in calls]
        with ThreadPoolExecutor(len(calls)) as pool:
            futures, before = [], gang._native.started_calls()
            for call in calls:
                futures.append(pool.submit(call))
                while gang._native.started_calls() < before + len(futures):
                    time.sleep(0.01)
            gang.send(b"!", 1)
            return [future.result() for future in futures]

    a, b = np.ones(3), np.full(3, 10.0)
    at_once(lambda: gang.all_reduce(a, label=0), lambda: gang.all_reduce(b, label=1))
    at_once(gang.barrier, gang.barrier, *[lambda: gang.all_reduce(np.ones(0))] * 2)
    time.sleep(0.4 * gang.rank)
    pending = [gang.all_reduce(each, async_op=True) for each in (a, b)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(rallier.Pending.wait, pending))
    same([a, b], [[4] * 3, [40] * 3])
    with pytest.raises(rallier.GangError, match="label") as raised:
        gang.all_reduce(a, label=gang.rank)
    assert raised.value.kind == "Mismatch"


@gang_of(2)
def test_bad_arguments_are_refused_and_the_gang_goes_on(gang):
    ones, frozen = np.ones(2), np.ones(2)
    frozen.flags.writeable = False
    freed = torch.ones(4)[1:]
    freed.untyped_storage().resize_(0)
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
        ("pointers", lambda: gang.broadcast((ctypes.c_void_p * 2)())),
        ("mask", lambda: gang.all_reduce(np.ma.masked_equal([1, 2], 1))),
        (
            "quantized",
            lambda: gang.broadcast(torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.qint8)),
        ),
        (
            "TwoTensor computes",
            lambda: gang.all_reduce(TwoTensor(torch.ones(4), torch.ones(4))[1:]),
        ),
        ("has 0: its storage was freed", lambda: gang.all_reduce(freed)),
        ("dense", lambda: gang.broadcast(torch.ones(2).to_sparse())),
        ("on meta", lambda: gang.all_reduce(torch.ones(2, device="meta"))),
        ("overlaps itself", lambda: gang.all_reduce(torch.ones(4).unfold(0, 2, 1))),
        ("not <U1 and <U2", lambda: gang.all_gather(np.zeros(4, "U1"), np.zeros(1, "U2"))),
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


@pytest.mark.parametrize("debug", ["OFF", "DETAIL"])
@gang_of(4)
def test_meshes_become_process_groups_and_come_back(gang, debug):
    dist.set_debug_level(getattr(dist.DebugLevel, debug))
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
    some = dist.new_group([1, 3])
    if gang.rank % 2:
        dist.all_reduce(total, group=some)
        assert total.item() == 20
    assert rallier.Gang.from_process_group(group).all_sum(gang.rank) == 2 + 2 * (gang.rank & 1)
    dist.destroy_process_group()
    gang.close()


@gang_of(2)
def test_a_default_group_from_a_gang_refuses_a_gloo_group_and_goes_on(gang):
    gang.as_process_group()
    with pytest.raises(RuntimeError, match="share no store"):
        dist.new_group(backend="gloo")
    total = torch.ones(1)
    dist.all_reduce(total, group=dist.new_group())
    assert total.item() == 2
    dist.destroy_process_group()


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


@gang_of(2)
def test_a_view_of_some_fields_is_refused_and_padding_is_not(gang):
    fields = [("a", "u1"), ("b", "u1"), ("c", "u2")]
    for align in (False, True):
        records = np.full(3, gang.rank, np.dtype(fields, align=align))
        with pytest.raises(ValueError, match="some fields"):
            gang.broadcast(records[["a", "c"]])
        assert records["b"].tolist() == [gang.rank] * 3
    padded = np.full(3, gang.rank + 1, np.dtype([fields[0], fields[2]], align=True))
    gang.broadcast(padded[1:])
    assert padded["c"].tolist() == [gang.rank + 1, 1, 1]


@gang_of(2)
def test_objects_take_a_label(gang):
    assert gang.all_gather_objects(gang.rank, label=2**64 - 1) == [0, 1]
    with pytest.raises(rallier.GangError, match="their labels"):
        gang.all_gather_objects(gang.rank, label=gang.rank)
