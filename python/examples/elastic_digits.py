"""Four ranks train a convolutional network with DDP, and lose three of their number, rank 0 first.

    rallier run -n 4 --max-replacements 3 -- python elastic_digits.py
    rallier run -n 4 --min-ranks 1 -- python elastic_digits.py         # without replacements

The batch is the same however many ranks share it, so the weights end as those of an unbroken run.
examples/digits/README.md credits the data.
"""

import os
import signal
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from rallier import elastic
from torch import nn
from torch.nn.parallel import DistributedDataParallel

DATA = Path(__file__).parents[2] / "examples/digits/digits.csv"
STEPS, BATCH = 120, 96
# At each of these steps, that rank of the job is killed.
LOSSES = {30: 0, 60: 2, 90: 1}

rows = torch.from_numpy(np.loadtxt(DATA, delimiter=",", dtype=np.int64))
images, digits = rows[:, :64].reshape(-1, 1, 8, 8) / 16, rows[:, 64]
is_held_out = torch.arange(len(rows)) % 5 == 4
training = torch.arange(len(rows))[~is_held_out]


def new_state() -> elastic.State:
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 16, 3), nn.GELU(), nn.Conv2d(16, 16, 3), nn.GELU(), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(256, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    return elastic.State(model=model, optimizer=optimizer, step=0)


def take_step(state: elastic.State, model: nn.Module, rank: int, size: int) -> None:
    order = torch.randperm(len(training), generator=torch.Generator().manual_seed(state.step))
    own = training[order[:BATCH]][rank::size]
    loss = nn.functional.cross_entropy(model(images[own]), digits[own], reduction="sum")
    state.optimizer.zero_grad()
    # DDP takes the mean of the ranks' gradients.
    (loss * size / BATCH).backward()
    state.optimizer.step()
    state.step += 1


@elastic.run
def train(state: elastic.State) -> int:
    rank, size, job_ranks = dist.get_rank(), dist.get_world_size(), state.gang.job_ranks
    if rank == 0:
        print(f"ranks {job_ranks} train from step {state.step}")
    model = DistributedDataParallel(state.model)
    while state.step < STEPS:
        if LOSSES.get(state.step) == job_ranks[rank]:
            os.kill(os.getpid(), signal.SIGKILL)
        take_step(state, model, rank, size)
        state.commit()
        if size < 4 and os.getenv("RALLIER_MAX_REPLACEMENTS"):
            time.sleep(0.2)  # This model is so small that it would finish before Python can start.
    return rank


def main() -> None:
    state = new_state()
    if train(state) == 0:
        unbroken = new_state()
        while unbroken.step < STEPS:
            take_step(unbroken, unbroken.model, 0, 1)
        pairs = zip(state.model.parameters(), unbroken.model.parameters(), strict=True)
        difference = max((ours - theirs).abs().max().item() for ours, theirs in pairs)
        is_right = state.model(images[is_held_out]).argmax(1) == digits[is_held_out]
        print(f"held-out accuracy {is_right.float().mean():.1%}")
        print(f"the weights differ from an unbroken run's by at most {difference:.1e}")


if __name__ == "__main__":
    main()
