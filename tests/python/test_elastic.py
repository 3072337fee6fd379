"""Jobs whose members change: `rallier.elastic`, and c10d's `reconfigure` and `shrink_group`."""

import collections
import multiprocessing
import os
import random
import time
import types
from datetime import timedelta

import numpy as np
import pytest
import rallier
import torch
import torch._dynamo  # DDP imports it, which the ranks would each do again.
import torch.distributed as dist
from jobs import die, group_of, run
from rallier import elastic
from torch.nn.parallel import DistributedDataParallel

newest = pytest.mark.skipif(torch.__version__ < "2.16", reason="it is tested on the newest")


def job_rank(state):
    return state.gang.job_ranks[state.gang.rank]


def fork_newcomer(body):
    """Starts `body` as a newcomer once the event is set. It must be forked before any gang is made."""
    fork = multiprocessing.get_context("fork")
    event = fork.Event()

    def newcomer():
        assert event.wait(100)
        os.environ.update(RALLIER_JOIN="1", RALLIER_TIMEOUT="60")
        body()

    process = fork.Process(target=newcomer, daemon=True)
    process.start()
    return event, process


def model_state(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 1))
    optimizer = torch.optim.Adam(model.double().parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)
    rng = torch.Generator().manual_seed(seed)
    return elastic.State(model=model, optimizer=optimizer, scheduler=scheduler, rng=rng, step=0)


def take_step(state, model, rank, size):
    batch = torch.randn(12, 5, generator=state.rng, dtype=torch.float64)[rank::size]
    ((model(batch) - 1).square().sum() * size).backward()
    state.optimizer.step()
    state.optimizer.zero_grad()
    state.scheduler.step()
    state.step += 1


@pytest.mark.parametrize("backend", ["rallier", "cpu:gloo"])
def test_ddp_loses_rank_0_takes_a_newcomer_and_ends_as_an_unbroken_run(backend):
    def body(event=None):
        state = model_state(
            seed=os.getpid() if os.getenv("RALLIER_JOIN") else int(os.environ["RANK"])
        )
        parameters, kept = list(state.model.parameters()), []

        @elastic.run(backend)
        def train(state, last):
            model = DistributedDataParallel(state.model)
            kept.append((state.gang.job_ranks, state.step, model))
            while state.step < last:
                if state.step == 3 and job_rank(state) == 0:
                    model(torch.zeros(1, 5).double())
                    die()
                while state.step == 6 and state.gang.size == 2:
                    event and event.set()
                    state.commit()
                take_step(state, model, dist.get_rank(), dist.get_world_size())
                state.commit()
            return "done"

        assert train(state, 9) == "done" and not dist.is_initialized()
        calls = [([0, 1, 2], 0), ([1, 2], 3), ([1, 2, 3], 6)]
        assert [each[:2] for each in kept] == calls[-1 if os.getenv("RALLIER_JOIN") else 0 :]
        unbroken = model_state(seed=0)
        while unbroken.step < 9:
            take_step(unbroken, unbroken.model, 0, 1)
        torch.testing.assert_close(parameters, list(unbroken.model.parameters()))

    def member():
        event, newcomer = fork_newcomer(body) if os.environ["RANK"] == "1" else (None, None)
        body(event)
        if newcomer:
            newcomer.join()
            assert newcomer.exitcode == 0

    run(member, 3, victims=[0])


def test_arrays_go_back_in_place_to_the_last_commit_that_all_reached():
    def body():
        total, rng, history = np.zeros(3), np.random.default_rng(0), []
        state = elastic.State(sums={"all": total}, rng=rng, other=random.Random(0), history=history)

        @elastic.run
        def train(state):
            assert not hasattr(state, "uncommitted")
            # Rank 1 waits here for a rank that is alive, and has gone to recover.
            pair = state.gang.create_gang([0, 1])
            while len(history) < 5:
                drawn = rng.random(3) + state.other.random()
                total[:] += drawn
                history.append(state.gang.size)
                if len(history) == 3 and state.gang.size == 3:
                    state.uncommitted = True
                    [state.commit, lambda: pair.barrier(), die][state.gang.rank]()
                state.commit()

        train(state)
        again, other = np.random.default_rng(0), random.Random(0)
        assert history == [3, 3, 2, 2, 2] and state.sums["all"] is total
        assert np.array_equal(total, sum(again.random(3) + other.random() for _ in range(5)))
        with pytest.raises(RuntimeError, match="members have changed"):
            train(state)

    run(body, 3, victims=[2])


def test_names_go_back_to_their_objects_and_what_was_shared_stays_so():
    def make():
        data, ordered = np.arange(8.0).reshape(8, 1), collections.OrderedDict(sum=np.zeros(1))
        model, zero = torch.nn.Linear(1, 1, bias=False), np.zeros(1)
        torch.nn.init.ones_(model.weight)
        own = types.SimpleNamespace(sum=ordered["sum"], weights=[*model.parameters()])
        state = elastic.State(own=own, ordered=ordered, model=model, last=data[0], step=0)
        state.new = state.best = zero
        return state, data, ordered

    def advance(state, data, ordered):
        state.last, state.new = data[state.step], state.new + 1
        state.best = state.new if state.step in (0, 5) else state.best
        ordered["sum"] += state.last + state.best
        state.own.sum *= 2
        state.own.weights[0].data += 1
        state.step += 1

    def result(state, data, ordered):
        arrays = data, ordered["sum"], state.new, state.best, state.model.weight
        return [each.tolist() for each in arrays]

    def body(event=None):
        made = make()

        @elastic.run
        def train(state):
            while state.step < 8:
                advance(*made)
                if state.step == 6 and job_rank(state) == 1:
                    die()
                state.gang.barrier()
                if state.step % 2 == 0:
                    state.commit()
                while state.step == 6 and state.gang.size == 1:
                    event.set()
                    state.commit()

        train(made[0])
        unbroken = make()
        for _ in range(8):
            advance(*unbroken)
        assert result(*made) == result(*unbroken)

    def member():
        if os.environ["RANK"] == "1":
            return body()
        event, newcomer = fork_newcomer(body)
        body(event)
        newcomer.join(60)
        assert newcomer.exitcode == 0

    run(member, 2, victims=[1])


def test_a_ranks_own_error_ends_only_its_part_and_a_lasting_mismatch_ends_all():
    def body():
        calls = []

        @elastic.run
        def train(state):
            calls.append(state.gang.size)
            if job_rank(state) == 1:
                raise RuntimeError("its own")
            state.gang.barrier()
            state.gang.all_reduce(np.ones(1 + state.gang.rank))

        is_culprit = os.environ["RANK"] == "1"
        with pytest.raises(RuntimeError, match="its own" if is_culprit else "the ranks differ"):
            train(elastic.State())
        assert is_culprit or calls[-4:] == [2] * 4

    run(body, 3)


def test_what_cannot_be_kept_is_refused():
    def body():
        with pytest.raises(ValueError, match="its own 'commit'"):
            elastic.State(commit=1)
        with pytest.raises(RuntimeError, match="only inside"):
            elastic.State().commit()
        with pytest.raises(TypeError, match="cannot pickle"):
            elastic.run(print)(elastic.State(items=(each for each in "ab")))
        assert elastic.run(lambda state: dist.get_world_size())(elastic.State()) == 1

    run(body, 1)


def assert_sums(size):
    dist.all_reduce(total := torch.tensor([dist.get_rank() + 1]))
    assert (dist.get_world_size(), total.item()) == (size, sum(range(size + 1)))
    model = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    model(torch.tensor([2.0 * dist.get_rank()])).backward()
    assert model.module.weight.grad.item() == pytest.approx(size - 1)


@newest
def test_reconfigure_splits_merges_reorders_and_outlives_a_death():
    def body():
        rank, store = int(os.environ["RANK"]), dist.FileStore(f"{os.environ['JOB_FOLDER']}/store")
        dist.init_process_group(
            "rallier", store=store, rank=rank, world_size=3, enable_reconfigure=True
        )
        backend = dist.group.WORLD._get_backend(torch.device("cpu"))
        assert dist._supports_reconfigure() and backend.supports_reconfigure
        with pytest.raises(RuntimeError, match="call reconfigure first"):
            dist.barrier()
        store.set(str(rank), dist._get_reconfigure_handle())
        handles = [store.get(str(each)).decode() for each in range(3)]

        def change(uuid, ranks):
            chosen = [handles[each] for each in ranks]
            dist._reconfigure(uuid, chosen, timeout=timedelta(seconds=60)).wait()
            assert dist.get_rank() == backend.rank() == ranks.index(rank)
            assert_sums(len(ranks))

        change(*((1, [0]) if rank == 0 else (2, [1, 2])))
        change(3, [2, 0, 1])
        with pytest.raises(RuntimeError, match="already used"):
            change(3, [2, 0, 1])
        with pytest.raises(RuntimeError, match="include this rank's"):
            change(4, [(rank + 1) % 3])
        dist._reconfigure(4, set(handles)).wait()
        assert_sums(3)
        backend.abort()
        change(6, [0, 1, 2])
        if rank == 1:
            backend.set_timeout(timedelta(milliseconds=50))
            with pytest.raises(RuntimeError, match="timed out"):
                dist.barrier()
            backend.set_timeout(timedelta(seconds=60))
            store.set("timed out", "")
        store.get("timed out")
        change(7, [0, 1, 2])
        store.add("through", 1)
        while rank == 0:
            store.add("through", 0) == 3 and die()
        with pytest.raises(rallier.GangError, match="died"):
            dist.barrier()
        change(8, [1, 2])
        dist.destroy_process_group()

    run(body, 3, victims=[0])


@newest
def test_shrink_group_needs_no_excluded_rank_and_no_store():
    def body():
        dist.init_process_group("rallier")
        rank, group = dist.get_rank(), dist.new_group([0, 1, 2])
        if rank in (0, 2):
            pair = dist.shrink_group([1], group)
            dist.all_reduce(total := torch.tensor([rank]), group=pair)
            assert (pair.size(), pair.rank(), total.item()) == (2, rank // 2, 2)
        dist.all_reduce(torch.ones(1))
        if rank == 0:
            time.sleep(0.5)
            die()
        with pytest.raises(rallier.GangError, match="died"):
            dist.barrier()
        shrunk = dist.shrink_group([0], shrink_flags=dist.distributed_c10d.SHRINK_ABORT)
        assert shrunk is dist.group.WORLD and dist.get_rank() == rank - 1
        assert_sums(3)
        dist.barrier(dist.new_group())
        dist.destroy_process_group()

    run(body, 4, victims=[0])


def listening_ports():
    own = set()
    for descriptor in os.scandir("/proc/self/fd"):
        own |= {os.readlink(descriptor)} if os.path.exists(descriptor) else set()
    with open("/proc/net/tcp") as v4, open("/proc/net/tcp6") as v6:
        rows = [line.split() for line in [*v4, *v6]]
    return {row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}


@group_of(3)
def test_sub_groups_open_no_port_and_can_be_made_after_a_failure(rank):
    before = listening_ports()
    groups = [dist.new_group(ranks) for ranks in ([0, 1], [1, 2], [0, 1, 2])]
    assert before and listening_ports() == before
    with pytest.raises(rallier.GangError, match="differ"):
        dist.all_reduce(torch.ones(1 + rank))
    for group in [groups[-1], dist.new_group()]:
        dist.all_reduce(total := torch.ones(1), group=group)
        assert total.item() == 3
