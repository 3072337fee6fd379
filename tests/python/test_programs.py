"""What whole programs need of rallier.Gang: scans, objects, asyncio, time limits and spawn."""

import asyncio
import contextlib
import itertools
import os
import subprocess
import sys
import time
from concurrent.futures import CancelledError

import numpy as np
import pytest
import rallier
from jobs import LIMIT, gang_of
from numpy.testing import assert_array_equal as same


@gang_of(3)
def test_scans_uneven_blocks_and_many_arrays(gang):
    rank = gang.rank
    gang.scan(inclusive := np.array([rank + 1]))
    gang.exclusive_scan(exclusive := np.array([rank + 1.0]), async_op=True).wait()
    gang.exclusive_scan(flags := np.array([rank != 1]), "min")
    assert (inclusive, exclusive) == ([1, 3, 6][rank], [0, 1, 3][rank])
    assert flags.view("u1") == [1, 1, 0][rank]
    whole = np.zeros(3, "c8") if rank == 1 else None
    gang.gather(whole, np.full(rank, 1j * rank, "c8"), 1, counts=[0, 1, 2])
    gang.scatter(part := np.zeros(2 - rank, "c8"), whole, 1, counts=[2, 1, 0])
    same(part, [[1j, 2j], [2j], []][rank])
    arrays = [np.full(shape, rank + 1.0) for shape in (3, 0, (2, 5), 100_000)]
    gang.all_reduce_many([*arrays[:2], arrays[2].T, arrays[3]])
    assert all((each == 6).all() for each in arrays)
    with pytest.raises(ValueError, match="overlap"):
        gang.all_reduce_many([arrays[3][:9], arrays[0], arrays[3][8:]])


@gang_of(3)
def test_objects_are_gathered_scattered_and_sent(gang):
    rank = gang.rank
    everyone = gang.gather_objects({"rank": rank}, 2)
    assert everyone == [{"rank": each} for each in range(3) if rank == 2]
    assert gang.scatter_objects(everyone, 2) == {"rank": rank}
    with pytest.raises(ValueError, match="cannot be pickled"):
        gang.scatter_objects([0, lambda: 1, 2])
    if rank:
        with pytest.raises(ValueError, match="cannot be pickled"):
            gang.send_object(lambda: 0, 0)
        gang.send_object("x" * 10 ** (3 * rank), 0)
        gang.send(b"plain", 0, 1)
    else:
        pending = gang.recv_object(async_op=True)
        got = [gang.recv_object(), pending.wait()]
        assert pending.wait() == got[1]
        assert sorted((received.source, len(text)) for text, received in got) == [
            (1, 10**3),
            (2, 10**6),
        ]
        with pytest.raises(ValueError, match="stays queued"):
            gang.recv_object(1, 1)
        assert [gang.recv(bytearray(5), each, 1).len for each in (1, 2)] == [5, 5]
    gang.close()


@gang_of(2)
def test_a_cancelled_receive_leaves_its_message_to_the_next(gang):
    other, first, second = 1 - gang.rank, np.zeros(100_000), np.zeros(100_000)
    for pending in (gang.recv(first, async_op=True), gang.recv_object(async_op=True)):
        assert pending.cancel() and pending.done() and pending.cancel()
        with pytest.raises(CancelledError):
            pending.wait()
        with pytest.raises(asyncio.CancelledError):
            asyncio.run(pending)
    barrier = gang.barrier(async_op=True)
    assert not barrier.cancel() and barrier.wait() is None
    sending, receiving = (
        gang.send(second + 1, other, async_op=True),
        gang.recv(second, async_op=True),
    )
    assert not sending.cancel()
    assert (receiving.wait().source, receiving.cancel(), sending.wait()) == (other, False, None)
    assert second.all() and not first.any()
    gang.close()


@gang_of(2)
def test_calls_are_awaited_while_the_loop_goes_on(gang):
    async def release():
        await asyncio.sleep(0.05)
        await gang.send_object("go", 1, async_op=True)

    async def main():
        for _ in range(2):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(gang.recv_object(tag=1, async_op=True), 0.01)
            if gang.rank == 1:
                assert (await gang.recv_object(async_op=True))[0] == "go"
            arrays = [np.full(2, number) for number in range(500)]
            calls = [gang.all_reduce(each, async_op=True) for each in arrays]
            # Rank 1 comes only if rank 0's loop still runs.
            await asyncio.gather(*calls, *[release()] if gang.rank == 0 else [])
            same(arrays, np.arange(500).repeat(2).reshape(-1, 2) * 2)
        gang.send_object("kept", 1 - gang.rank, 1)
        assert gang.recv_object(tag=1)[0] == "kept"
        with pytest.raises(rallier.GangError, match="did not send"):
            await gang.create_gang([0, 1], timeout=0.3).recv(bytearray(1), gang.rank, async_op=True)
        with pytest.raises(ValueError, match="out of range"):
            await gang.broadcast(arrays[0], 2, async_op=True)

    asyncio.run(main())
    assert not rallier._pending._Watcher.of_loop
    gang.close()


@gang_of(2)
def test_a_cancelled_task_loses_no_message(gang):
    own, strided, array = gang.rank, np.zeros(6)[::2], np.zeros(2)

    async def cancel(pending, message, has_stepped, has_arrived):
        task = asyncio.ensure_future(pending)
        if has_stepped:
            await asyncio.sleep(0)
        if has_arrived:
            message()
            while not pending.done():
                time.sleep(0.001)  # noqa: ASYNC251 - the loop must not see it finish
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
        if not has_arrived:
            message()

    async def main():
        for stage in itertools.product([False, True], repeat=2):
            pending = gang.recv_object(own, async_op=True)
            await cancel(pending, lambda: gang.send_object("m", own), *stage)
            assert gang.recv_object(own, timeout=10)[0] == "m"
            pending = gang.recv(strided, own, async_op=True)
            await cancel(pending, lambda: gang.send(np.array([1.0, 2]), own), *stage)
            assert gang.recv(array, own, timeout=10).len == 2
            same(array, [1, 2])
        for number in range(100):
            message = number, bytes(3_000_000 * (number % 10 == 0))
            if own == 1:
                gang.send_object(message, 0)
                await asyncio.sleep(0.001)
                continue
            for limit in (0, 1e-4, 1e-3, LIMIT):
                with contextlib.suppress(TimeoutError):
                    got, _ = await asyncio.wait_for(gang.recv_object(1, async_op=True), limit)
                    break
            assert got == message

    asyncio.run(main())
    gang.close()


@gang_of(2)
def test_a_call_takes_its_own_timeout(gang):
    ones = np.ones(100_000)
    for call in [
        lambda pair: pair.all_reduce(ones, timeout=0.1),
        lambda pair: pair.all_reduce_many([ones], async_op=True, timeout=0.1).wait(),
        lambda pair: pair.all_sum(1, timeout=0.1),
        lambda pair: pair.gather_objects(1, timeout=0.1),
        lambda pair: pair.send(ones, 1, timeout=0.1),
        lambda pair: pair.recv(ones, async_op=True, timeout=0.1).wait(),
        lambda pair: pair.recv_object(timeout=0.1),
        lambda pair: pair.send_recv(ones[:1], 1, ones, 1, timeout=0.1),
    ]:
        pair = gang.create_gang([0, 1])
        if gang.rank == 0:
            with pytest.raises(rallier.GangError) as raised:
                call(pair)
            assert raised.value.kind == "Timeout"
        gang.barrier()


def offset(gang):
    gang.exclusive_scan(start := np.array([gang.rank + 1]))
    return start.item(), os.getpid()


def test_spawn_returns_each_ranks_result():
    offsets, pids = zip(*rallier.spawn(offset, 3, timeout=LIMIT), strict=True)
    assert offsets == (0, 1, 3) and len({*pids, os.getpid()}) == 4

    async def recovers(gang):
        with pytest.raises(rallier.GangError, match="labels"):
            await gang.barrier(async_op=True, label=gang.rank)
        return offsets[gang.rank]

    assert rallier.spawn(recovers, 2, timeout=LIMIT) == [0, 1]


class Unpicklable(Exception):
    def __init__(self, one, other):
        super().__init__(one + other)


@pytest.mark.parametrize(
    ("fail", "kind", "said"),
    [
        (lambda: {}["key"], KeyError, "(?s)On rank 1:.*test_programs.py"),
        (lambda: (_ for _ in ()).throw(Unpicklable("a", "b")), RuntimeError, "Unpicklable: ab"),
        (lambda: sys.exit(3), rallier.GangError, "rank 1 called exit"),
        (lambda: os._exit(3), rallier.GangError, "rank 1"),
    ],
)
def test_spawn_raises_the_first_error(fail, kind, said):
    def body(gang):
        [gang.barrier, fail, lambda: time.sleep(LIMIT)][gang.rank]()

    with pytest.raises(kind, match=said):
        rallier.spawn(body, 3, timeout=LIMIT)


def test_spawn_needs_no_main_guard_and_no_file(tmp_path):
    plain = "import rallier; k = 5; print(rallier.spawn(lambda gang: gang.all_sum(k), 2))"
    (tmp_path / "again.py").write_text("import rallier\ndef f(gang): pass\nrallier.spawn(f, 1)")
    for code, said in [(plain, "[10, 10]"), ("import again", "calls spawn again")]:
        options = {"capture_output": True, "text": True, "timeout": LIMIT, "cwd": tmp_path}
        done = subprocess.run([sys.executable, "-c", code], check=False, **options)
        assert said in done.stdout + done.stderr
