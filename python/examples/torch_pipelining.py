"""Trains a transformer with torch.distributed.pipelining, one stage on each rank.

    rallier run -n 2 -- python torch_pipelining.py [BACKEND]

The last rank checks the losses against those of the whole model, and prints the time of a step.
"""

import copy
import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

VOCABULARY, WIDTH, LENGTH = 256, 128, 64
MICRO_BATCHES, SAMPLES, STEPS = 8, 16, 20


def make_stages(count: int) -> list[nn.Sequential]:
    """Every rank makes the same ones. A large model would make only this rank's."""
    torch.manual_seed(0)
    stages = [
        nn.Sequential(nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True))
        for _ in range(count)
    ]
    stages[0].insert(0, nn.Embedding(VOCABULARY, WIDTH))
    stages[-1].append(nn.Linear(WIDTH, VOCABULARY))
    return stages


def loss_of(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def check(whole: nn.Module, batches: torch.Tensor, losses: list[float]) -> None:
    optimizer = torch.optim.SGD(whole.parameters(), lr=0.5)
    for tokens, found in zip(batches, losses, strict=True):
        optimizer.zero_grad()
        loss = loss_of(whole(tokens), tokens)
        torch.testing.assert_close(found, loss.item(), rtol=1e-3, atol=1e-3)
        loss.backward()
        optimizer.step()


def main(backend: str = "rallier") -> None:
    dist.init_process_group(backend)
    rank, size = dist.get_rank(), dist.get_world_size()
    stages = make_stages(size)
    whole = copy.deepcopy(nn.Sequential(*stages))
    batches = torch.randint(VOCABULARY, (STEPS, SAMPLES, LENGTH))

    stage = PipelineStage(stages[rank], rank, size, torch.device("cpu"))
    schedule = Schedule1F1B(stage, MICRO_BATCHES, loss_fn=loss_of)
    optimizer = torch.optim.SGD(stages[rank].parameters(), lr=0.5)
    losses, times = [], []
    for tokens in batches:
        start = time.perf_counter()
        optimizer.zero_grad()
        parts: list[torch.Tensor] = []
        inputs = [tokens] if stage.is_first else []
        schedule.step(*inputs, target=tokens if stage.is_last else None, losses=parts)
        optimizer.step()
        losses.append(sum(part.item() for part in parts) / MICRO_BATCHES)
        times.append(time.perf_counter() - start)
    dist.barrier()
    dist.destroy_process_group()

    if stage.is_last:
        check(whole, batches, losses)
        step = f"{1000 * statistics.median(times):.1f} ms a step on {backend}"
        print(f"loss {losses[0]:.3f} to {losses[-1]:.3f}, as in the whole model; {step}")


if __name__ == "__main__":
    main(*sys.argv[1:])
