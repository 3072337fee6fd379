"""PyTorch models on the parameter server. Each client runs this file as a program."""

import os
import sys

import pytest
import torch
from rallier import params
from torch import nn, optim
from torch.testing import assert_close

STEPS = 6


class Model(nn.Module):
    def __init__(self, seed, sparse=False):
        super().__init__()
        torch.manual_seed(seed)
        # Large enough to be sharded.
        self.items = nn.Embedding(20_000, 4, sparse=sparse)
        self.first, self.tied, self.frozen = (nn.Linear(4, 4) for _ in range(3))
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.norm = nn.BatchNorm1d(4, affine=False)
        self.rare, self.unused = nn.Linear(4, 4), nn.Linear(4, 4)
        self.register_buffer("mask", torch.tensor([True, False, True, True]))

    def loss(self, step, rank):
        ids = torch.arange(8) % 7 * 2_500 + (step + rank) % 3
        hidden = self.frozen(self.tied(self.first(self.norm(self.items(ids))).tanh()))
        if (step + rank) % 3 == 0:
            hidden = self.rare(hidden)
        return (hidden * self.mask).square().mean()


def groups(model):
    rest = [each for name, each in model.named_parameters() if not name.startswith("rare")]
    return [{"params": rest}, {"params": model.rare.parameters(), "lr": 0.02, "weight_decay": 0.1}]


def decay(optimizer):
    return optim.lr_scheduler.LambdaLR(optimizer, [lambda n: 0.8**n, lambda n: 1 / (1 + n)])


def in_one_process(make):
    """`torch.optim` on the mean of two ranks' gradients, with the mean of their statistics."""
    model = Model(0)
    optimizer = make(groups(model))
    schedule = decay(optimizer)
    for step in range(STEPS):
        optimizer.zero_grad()
        before, after = {name: each.clone() for name, each in model.norm.named_buffers()}, []
        for rank in range(2):
            model.norm.load_state_dict(before)
            (model.loss(step, rank) / 2).backward()
            after.append({name: each.clone() for name, each in model.norm.named_buffers()})
        model.norm.load_state_dict({name: (after[0][name] + after[1][name]) / 2 for name in before})
        optimizer.step()
        schedule.step()
    return model


OPTIMIZERS = [
    (params.Sgd(0.1), lambda p: optim.SGD(p, 0.1), True),
    (params.Sgd(0.1, 0.9), lambda p: optim.SGD(p, 0.1, 0.9), True),
    (params.Adagrad(0.1, eps=1e-4), lambda p: optim.Adagrad(p, 0.1, eps=1e-4), True),
    (params.Adam(0.1, eps=1e-4), lambda p: optim.Adam(p, 0.1, eps=1e-4), False),
    (params.AdamW(0.1, eps=1e-4), lambda p: optim.AdamW(p, 0.1, eps=1e-4), True),
]


def train(client, rank, until):
    """Trains half the steps, up to step `until`."""
    for index, (ours, theirs, sparse) in enumerate(OPTIMIZERS):
        model = Model(rank, sparse)
        optimizer = params.TorchOptimizer(
            client, model, ours, param_groups=groups(model), prefix=f"{index}."
        )
        assert optimizer.steps == until - STEPS // 2
        schedule = decay(optimizer)
        for step in range(until):
            if step == optimizer.steps:
                optimizer.zero_grad()
                model.loss(step, rank).backward()
                optimizer.step()
            schedule.step()
        if until == STEPS:
            assert_close(model.state_dict(), in_one_process(theirs).state_dict())


def first_half(client, rank):
    train(client, rank, STEPS // 2)


def second_half(client, rank):
    train(client, rank, STEPS)


def with_deaths(client, rank):
    """Client 0 dies before a push, and client 1 after one."""
    ours, theirs, sparse = OPTIMIZERS[1]
    model = Model(7 if client.is_newcomer else rank, sparse)
    optimizer = params.TorchOptimizer(client, model, ours, param_groups=groups(model))
    assert optimizer.steps == (2 + 2 * rank) * client.is_newcomer
    schedule, end_step = decay(optimizer), client._model_steps._end
    for step in range(STEPS):
        if step == optimizer.steps:
            optimizer.zero_grad()
            model.loss(step, rank).backward()
            dies = (step, client.is_newcomer) == (2 + rank, False)
            client._model_steps._end = (lambda: os._exit(9)) if dies else end_step
            dies and rank == 0 and os._exit(9)
            optimizer.step()
        schedule.step()
    assert_close(model.state_dict(), in_one_process(theirs).state_dict())


def linear(client, prefix, mode=None):
    model = nn.ParameterList([torch.zeros(1)])
    model[0].grad = torch.ones(1)
    return params.TorchOptimizer(client, model, params.Sgd(1.0), mode, prefix=prefix)


def cut_between_optimizers(client, rank):
    first, second = linear(client, "a."), linear(client, "b.")
    for step in range(3):
        first.step()
        if (step, rank) == (2, 1):
            os._exit(9)
        second.step()


def asynchronous(client, rank):
    """Each run makes three more steps."""
    optimizer = linear(client, "", params.Asynchronous())
    assert optimizer.steps == int(os.environ["DONE"])
    for _ in range(3):
        optimizer.step()
    assert optimizer.steps == int(os.environ["DONE"]) + 3


def lowered_rates(client, rank):
    """Each run makes three more steps, whose gradients are all 1."""
    for kind in ("by hand", "StepLR", "set at each step"):
        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
        optimizer = params.TorchOptimizer(client, model, params.Sgd(1.0), prefix=kind)
        schedule = optim.lr_scheduler.StepLR(optimizer, 2, 0.5) if kind == "StepLR" else None
        for _ in range(optimizer.steps if schedule else 0):
            schedule.step()
        for step in range(optimizer.steps, optimizer.steps + 3):
            if kind == "by hand" and step in (2, 4):
                optimizer.param_groups[0]["lr"] /= 2
            elif kind == "set at each step":
                optimizer.param_groups[0]["lr"] = [1.0, 1.0, 0.5, 1.0, 0.0, 0.0][step]
            model.weight.grad = torch.ones(1, 1)
            optimizer.step()
            if schedule:
                schedule.step()
        assert model.weight.item() == {3: -2.5, 6: -3.5}[optimizer.steps], kind


def dies_before_its_optimizer(client, rank):
    if rank == 0 and not client.is_newcomer:
        os._exit(9)
    (optimizer := linear(client, "")).step()
    assert optimizer.param_groups[0]["params"][0].item() == -1


def sparse_adam(client, rank):
    torch.manual_seed(0)
    ours, theirs = (nn.Embedding(20_000, 4, sparse=True) for _ in range(2))
    theirs.load_state_dict(ours.state_dict())
    optimizers = {
        ours: params.TorchOptimizer(client, ours, params.Adam(0.1), prefix="sparse."),
        theirs: optim.SparseAdam(theirs.parameters(), 0.1),
    }
    for step in range(STEPS):
        for table, optimizer in optimizers.items():
            optimizer.zero_grad()
            table(torch.tensor([step % 2, 19_999, 19_999])).sum().backward()
            optimizer.step()
    assert_close(ours.weight, theirs.weight)


def small_steps_add_up(client, rank):
    for dtype in (torch.bfloat16, torch.float16):
        model = nn.ParameterList([torch.ones(1, dtype=dtype)])
        optimizer = params.TorchOptimizer(client, model, params.Sgd(2**-13), prefix=str(dtype))
        for _ in range(32):
            model[0].grad = torch.ones(1, dtype=dtype)
            optimizer.step()
        assert (model[0].dtype, model[0].item()) == (dtype, 1 - 2**-8)


IDS = torch.tensor([-(2**63), -1, 0, 2**53 + 1, 2**63 - 1])


class Ratings(nn.Module):
    def __init__(self, table):
        super().__init__()
        torch.manual_seed(0)
        self.head, self.items = nn.Linear(3, 1), table
        self.register_buffer("salt", torch.tensor(2**62 + 1))

    def loss(self, ids, step, rank):
        first, second = ids[(step + rank) % 3 :][:2], ids[[[step % 2, 3, 3]]]
        return self.head(self.items(first)).square().sum() + self.items(second).sin().sum()


def keyed(client, rank):
    ours = Ratings(params.KeyedEmbedding(3, bound=0.5))
    optimizer = params.TorchOptimizer(client, ours, params.Adagrad(0.1), prefix="keyed.")
    first = ours.items(IDS).detach()
    assert first.unique().numel() == 15
    theirs = Ratings(nn.Embedding.from_pretrained(first, freeze=False))
    reference, scaler = optim.Adagrad(theirs.parameters(), 0.1), torch.amp.GradScaler("cpu")
    for step in range(STEPS):
        # This gradient is dropped, in either way.
        ours.loss(IDS, 9, rank).backward()
        (ours if step % 2 else optimizer).zero_grad()
        scaler.scale(ours.loss(IDS, step, rank)).backward()
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(ours.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        clipped = []
        for each in range(2):
            reference.zero_grad()
            theirs.loss(torch.arange(5), step, each).backward()
            their_norm = nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
            assert each != rank or (their_norm > 1 and torch.isclose(norm, their_norm))
            clipped.append([parameter.grad for parameter in theirs.parameters()])
        for parameter, first, second in zip(theirs.parameters(), *clipped, strict=True):
            parameter.grad = (first + second) / 2
        reference.step()
    with pytest.raises(RuntimeError, match="has no rows"):
        ours.items.weight.sum().backward()
    assert_close(ours.items(IDS), theirs.items.weight)
    assert_close(ours.head.weight, theirs.head.weight)
    assert (optimizer.steps, ours.salt.item()) == (STEPS, 2**62 + 1)
    assert (client.status("keyed.items.weight").rows, ours.items.weight.numel()) == (4, 0)

    client.checkpoint()
    alone = Ratings(params.KeyedEmbedding(3))
    with pytest.raises(RuntimeError, match="no rows of its own"):
        alone.items(IDS)
    params.load_checkpoint(alone, os.environ["CHECKPOINTS"], prefix="keyed.")
    assert torch.equal(alone.items(IDS), ours.items(IDS))
    with pytest.raises(ValueError, match="is a keyed table"):
        params.FederatedModel(client, alone, prefix="whole.")


def federated(client, rank):
    model, first = Model(rank), Model(0).state_dict()
    shared = params.FederatedModel(client, model, prefix="federated.")
    for name, tensor in model.state_dict().items():
        if name in ("first.weight", "norm.running_var", "norm.num_batches_tracked"):
            tensor += [4, 8][rank]
            first[name] += 7
    assert shared.average(samples=[1, 3][rank]) and shared.round == 1
    assert_close(model.state_dict(), first)

    model = nn.Linear(1, 1)
    shared = params.FederatedModel(client, model, params.Federated(quorum=1), prefix="quorum.")
    nn.init.constant_(model.bias, rank)
    for turn in range(2):
        if turn == rank:
            assert shared.average() == (rank == 0)
        client.gang.barrier()
    assert model.bias.item() == 0


def refusals(client, rank):
    model = nn.Linear(1, 1)
    optimizer = params.TorchOptimizer(client, model, params.Sgd(0.1, 0.9))
    with pytest.raises(ValueError, match="give this one a prefix"):
        params.TorchOptimizer(client, nn.Linear(1, 1), params.Sgd(0.1, 0.9))
    with pytest.raises(RuntimeError, match="--checkpoint-dir"):
        optimizer.state_dict()
    optim.lr_scheduler.OneCycleLR(optimizer, 1.0, total_steps=10)
    with pytest.raises(ValueError, match="cycle_momentum=False"):
        optimizer.step()
    model.load_state_dict(model.state_dict())
    with pytest.raises(RuntimeError, match="'weight' was changed on this client"):
        optimizer.step()


def run(flags, *parts):
    from jobs import launch

    done = launch(f"-n 2 {flags}", __file__, *(part.__name__ for part in parts))
    assert done.returncode == 0, done.stderr


def test_a_resumed_model_ends_where_torch_optim_does(tmp_path):
    run(f"--servers 2 --checkpoint-dir {tmp_path}", first_half)
    run(f"--servers 1 --checkpoint-dir {tmp_path}", second_half)
    model = Model(5)
    params.load_checkpoint(model, tmp_path, prefix="1.")
    assert_close(model.state_dict(), in_one_process(OPTIMIZERS[1][1]).state_dict())
    with pytest.raises(ValueError, match="has no weight 'mask'"):
        params.load_checkpoint(model, tmp_path)
    file = tmp_path / "checkpoint.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(ValueError, match="damaged"):
        params.load_checkpoint(model, file, prefix="1.")


def test_replaced_clients_end_where_torch_optim_does(tmp_path):
    run(f"--servers 2 --max-replacements 2 --checkpoint-dir {tmp_path}", with_deaths)
    params.load_checkpoint(model := Model(5), tmp_path)
    assert_close(model.state_dict(), in_one_process(OPTIMIZERS[1][1]).state_dict())


def test_a_step_of_two_optimizers_is_checkpointed_whole(tmp_path):
    with pytest.raises(AssertionError, match="client 1"):
        run(f"--servers 1 --checkpoint-dir {tmp_path}", cut_between_optimizers)
    assert [each.name for each in tmp_path.glob("*.safetensors")] == ["mid-step.safetensors"]


def test_asynchronous_clients_resume_at_their_own_step(tmp_path, monkeypatch):
    for done in ("0", "3"):
        monkeypatch.setenv("DONE", done)
        run(f"--servers 1 --checkpoint-dir {tmp_path}", asynchronous)


def test_a_lowered_learning_rate_outlasts_a_resume(tmp_path):
    for _ in range(2):
        run(f"--servers 2 --checkpoint-dir {tmp_path}", lowered_rates)


def test_a_client_is_replaced_before_it_has_made_the_weights():
    run("--servers 1 --max-replacements 1", dies_before_its_optimizer)


def test_other_kinds_of_model(tmp_path, monkeypatch):
    monkeypatch.setenv("CHECKPOINTS", str(tmp_path))
    run(
        f"--servers 2 --checkpoint-dir {tmp_path}",
        keyed,
        sparse_adam,
        small_steps_add_up,
        federated,
        refusals,
    )


if __name__ == "__main__":
    with params.connect() as connected:
        for part in sys.argv[1:]:
            globals()[part](connected, connected.gang.rank)
