"""rallier.params, under `rallier run --servers`. Each client runs this file as a program."""

import json
import sys

import numpy as np
import pytest
import rallier
from numpy.testing import assert_allclose as close
from rallier import params


def synchronous(client, rank):
    assert (
        client.init("w", np.array([1, 2], np.float32), optimizer=params.Sgd(lr=0.1, momentum=0.9))
        == 0
    )
    for wanted in ([0.8, 1.7], [0.42, 1.13]):
        client.push("w", np.array([[1, 1], [3, 5]], np.float32)[rank])
        close(client.pull("w"), wanted, rtol=1e-6)
    close(client.get("w", "momentum"), [3.8, 5.7], rtol=1e-6)
    assert client.status("w").round == 2
    client.gang.barrier()
    client.set("w", "learning_rate", 0.5)
    close(client.get("w", "learning_rate"), [0.5])


def optimizers(client, rank):
    import torch

    pairs = [
        (params.Sgd(0.1, 0.9, True, 0.01), lambda p: torch.optim.SGD(p, 0.1, 0.9, 0, 0.01, True)),
        (
            params.Adam(0.1, (0.8, 0.9), 1e-3, 0.1),
            lambda p: torch.optim.Adam(p, 0.1, (0.8, 0.9), 1e-3, 0.1),
        ),
        (params.AdamW(), torch.optim.AdamW),
        (params.Adagrad(0.1, 0.2, 0.3), lambda p: torch.optim.Adagrad(p, 0.1, 0.2, 0.3)),
    ]
    torch.manual_seed(0)
    for name, (ours, make) in zip("abcd", pairs, strict=True):
        weight = torch.nn.Parameter(torch.randn(300, 400).t())
        theirs, pulled = make([weight]), torch.zeros(300, 400).t()
        client.init(name, weight, ours)
        for _ in range(5):
            weight.grad = torch.randn(400, 300)
            theirs.step()
            client.push_pull({name: weight.grad}, {name: pulled})
        close(pulled, weight.detach(), atol=1e-5)
        assert client.pull(name).shape == (400, 300)


def tables_and_modes(client, rank):
    client.init_table("t", (100_000, 4), params.Sgd(1.0), dtype=np.float64)
    client.push_rows("t", [99_999, 0, 0], np.ones((3, 4)))
    close(client.pull_rows("t", [[0, 1], [99_999, 0]])[..., 0], [[-2, 0], [-1, -2]])
    client.init("model", np.zeros(1), mode=params.Federated(deadline=60))
    client.push("model", np.array([[1.0], [5.0]][rank]), samples=[1, 3][rank])
    close(client.pull("model"), [4])
    client.init("eager", np.zeros(1), params.Sgd(1.0), params.Asynchronous(max_lead=2))
    client.push("eager", np.ones(1))
    client.gang.barrier()
    close(client.pull("eager"), [-2])


def types_and_keys(client, rank):
    client.init("half", np.ones(2, np.float16), params.Sgd(1.0, momentum=0.5))
    client.push("half", np.full(2, 2.0**-13, np.float16))
    assert client.pull("half").tobytes() == np.ones(2, np.float16).tobytes()
    assert client.pull("half", np.empty(2, np.float32))[0] == 1 - 2.0**-13
    assert client.get("half", "momentum").dtype == np.float32
    client.init("count", np.zeros(1, np.int64), params.Average())
    assert client.push_pull({"count": np.array([2**62 + 2 * rank])})["count"][0] == 2**62 + 1

    client.init_table("keyed", (None, 2), params.Sgd(1.0), dtype="bfloat16")
    client.push_rows("keyed", [2**64 - 1, 2**53 + 1 + rank], np.full((2, 2), 2, np.float32))
    rows = client.pull_rows("keyed", np.array([-1, 2**53, 2**53 + 1, 2**53 + 2]))
    close(rows[:, 0], [-2, 0, -1, -1])
    client.gang.barrier()
    client.delete_rows("keyed", [-1, 7])
    assert (client.status("keyed").rows, client.pull_rows("keyed", [-1])[0, 0]) == (2, 0)
    for said, ids in [("64 bits", [2**64]), ("64 bits", [1.0])]:
        with pytest.raises(ValueError, match=said):
            client.pull_rows("keyed", ids)
    with pytest.raises(ValueError, match="by row"):
        client.pull("keyed")


def arrays_that_overlap(client, rank):
    for name in "abc":
        client.init(name, np.zeros(2), params.Sgd(1.0))
    memory = np.arange(1.0, 7.0)
    gradients = {"a": memory[1:3], "b": memory[4:], "c": memory[:2]}
    client.push_pull(gradients, {"c": memory[4:], "a": memory[:2], "b": memory[2:4]})
    close(memory, [-2, -3, -5, -6, -1, -2])


def refusals(client, rank):
    client.init("w", np.zeros(2), params.Sgd(1.0))
    for said, call in [
        ("nobody", lambda: client.pull("nobody")),
        ("3", lambda: client.push("w", np.ones(3))),
        ("shape", lambda: client.push("w", np.ones((2, 1)))),
        ("f32", lambda: client.push("w", np.ones(2, np.float32))),
        ("i64", lambda: client.push("w", np.ones(2, int))),
        ("or int64", lambda: client.push("w", np.ones(2, np.int32))),
        ("only a keyed table", lambda: client.delete_rows("w", [0])),
        ("finite", lambda: client.push("w", np.array([1, np.nan]))),
        ("from 0", lambda: client.pull_rows("w", [-1])),
        ("masked", lambda: client.pull_rows("w", np.ma.array([0, 1], mask=[0, 1]))),
        ("optimizer", lambda: client.init("v", np.ones(2))),
        ("pushes nothing", lambda: client.push_pull({}, ["w"], lr=0.1)),
        ("needs a bound", lambda: client.init_table("t", (2, 2), params.Sgd(1.0), seed=1)),
    ]:
        with pytest.raises(ValueError, match=said):
            call()
    close(client.push_pull({"w": np.ones(2)})["w"], [-1, -1])
    if rank == 0:
        with pytest.raises(rallier.GangError, match="client 1"):
            client.push_pull({"w": np.ones(2)})


@pytest.mark.parametrize(
    "client",
    [synchronous, optimizers, tables_and_modes, types_and_keys, arrays_that_overlap, refusals],
)
def test_two_clients_of_two_servers(client):
    from jobs import launch

    done = launch("--servers 2 -n 2", __file__, client.__name__)
    assert (done.returncode, done.stdout.count("finished")) == (0, 2), done.stderr


def run_program(options, program):
    from jobs import launch

    start = """
import numpy as np
from rallier import params
client, one = params.connect(), np.ones(1)
for name in "ab":
    client.init(name, one, params.Sgd(1.0))
def push(*calls):
    for names in calls:
        client.push_pull(dict.fromkeys(names, one))
"""
    return launch(f"--servers 1 {options}", "-c", start + program)


def test_the_launcher_names_the_client_that_a_round_lacks():
    done = run_program("-n 3", "client.gang.rank == 2 or client.push_pull({'a': one})")
    assert done.returncode == 1
    assert "the job failed: the other ranks' errors name client 2" in done.stderr


@pytest.mark.parametrize(
    ("program", "file"),
    [
        ("push('a'); client.close()", "checkpoint"),
        ("push(*'abab')", "checkpoint"),
        ("push('ab', 'a', 'a')", "checkpoint"),
        ("push(*'ababa'); exit(1)", "mid-step"),
        ("client.end_step(); push('a'); client.close()", "mid-step"),
        ("client.end_step(); client.push('a', one); client.end_step()", "checkpoint"),
        ("client.end_step(); client.push('a', one); exit(1)", "mid-step"),
        ("with client: push(*'abab'); exit(0)", "checkpoint"),
        ("with client: push(*'aba'); exit(0)", "mid-step"),
        ("with client: client.push('a', one); exit(1)", "mid-step"),
        ("try: client.push('a', one); 1 / 0\nfinally: client.close()", "mid-step"),
    ],
)
def test_only_a_program_that_ends_well_ends_its_step(tmp_path, program, file):
    done = run_program(f"-n 1 --checkpoint-dir {tmp_path}", program)
    assert [path.stem for path in tmp_path.iterdir()] == [file], done.stderr
    assert ("client 0 (global rank 1) ended" in done.stderr) == (file == "mid-step"), done.stderr


def test_a_push_that_is_lost_at_exit_fails_the_job():
    program = "if client.gang.rank: client.push('a', one)\nclient.gang.barrier()"
    done = run_program("-n 2 --staged-pushes 1", program)
    assert done.returncode == 1 and "cannot end without client 0" in done.stderr, done.stderr


def many_rounds_of_a_table(client, rank):
    client.init_table("t", (None, 1), params.Sgd(1.0))
    for step in range(100):
        close(client.pull_rows("t", np.arange(50)), -step)
        client.push_rows("t", np.arange(50), np.ones((50, 1), np.float32))
        client.end_step()


def test_the_rounds_of_a_table_give_server_0_no_more_messages(tmp_path, monkeypatch):
    from jobs import launch

    monkeypatch.setenv("RALLIER_TRACE", str(tmp_path))
    done = launch("--servers 3 -n 2", __file__, many_rounds_of_a_table.__name__)
    assert done.returncode == 0, done.stderr
    traces = [next(tmp_path.glob(f"rallier-rank{rank}-*")).read_text() for rank in range(3)]
    first, *others = [sum(event["ph"] == "e" for event in json.loads(each)) for each in traces]
    # Through the ledger it would have twice as many.
    assert 2000 < first < 1.25 * min(others)


if __name__ == "__main__":
    with params.connect() as connected:
        globals()[sys.argv[1]](connected, connected.gang.rank)
    print("finished")
