"""How long a job of four ranks stands still when one is killed: rallier.elastic, and torchrun.

    python benches/healing.py [--runs 3] [--width 512]

Each rank trains a perceptron with DDP and Adam, and saves its state at every step: by `commit`, or
under torchrun on Gloo, in a checkpoint in memory. Rank 0 is killed. Times are those of the slowest
survivor, or under torchrun of the slowest restarted rank.
"""

import argparse
import itertools
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

RANKS, KILLED_AT, STEPS_AFTER = 4, 20, 20


def note(folder: Path, event: str) -> None:
    with open(folder / "events", "a") as file:
        print(time.monotonic(), os.getpid(), event, file=file)


def train(state: Any, folder: Path, width: int, save: Callable[[], None]) -> None:
    """Ends when the job has been whole again for a few steps."""
    import torch
    import torch.distributed as dist

    model, size = torch.nn.parallel.DistributedDataParallel(state.model), dist.get_world_size()
    for _ in range(STEPS_AFTER) if size == RANKS and state.step else itertools.count():
        if state.step == KILLED_AT and dist.get_rank() == 0 and not (folder / "killed").exists():
            (folder / "killed").touch()
            note(folder, "killed")
            os.kill(os.getpid(), signal.SIGKILL)
        state.optimizer.zero_grad()
        model(torch.randn(16, width)).square().mean().backward()
        state.optimizer.step()
        state.step += 1
        note(folder, f"step-of-{size}")
        save()


def be_a_rank(system: str, folder: Path, width: int) -> None:
    import torch
    import torch.distributed as dist
    from rallier import elastic

    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(4)))
    state = elastic.State(model=model, optimizer=torch.optim.Adam(model.parameters()), step=0)
    if system == "rallier":
        return elastic.run(train)(state, folder, width, state.commit)

    def save() -> None:
        if dist.get_rank() == 0:
            torch.save(
                (model.state_dict(), state.optimizer.state_dict(), state.step), folder / "new"
            )
            os.replace(folder / "new", folder / "checkpoint")

    if (folder / "checkpoint").exists():
        weights, moments, state.step = torch.load(folder / "checkpoint")
        model.load_state_dict(weights)
        state.optimizer.load_state_dict(moments)
    # The agent's store keeps the addresses of the ranks that it has ended.
    store = f"file://{folder}/store{os.environ['TORCHELASTIC_RESTART_COUNT']}"
    dist.init_process_group("gloo", store, rank=int(os.environ["RANK"]), world_size=RANKS)
    train(state, folder, width, save)
    dist.destroy_process_group()


def measure(system: str, width: int) -> dict[str, float]:
    launcher = {
        "rallier": f"rallier run -n {RANKS} --max-replacements 1 -- {sys.executable}",
        "torchrun": f"torch.distributed.run --standalone --nproc-per-node {RANKS} --max-restarts 1",
    }[system]
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        command = [sys.executable, "-m", *launcher.split(), __file__, "--width", str(width)]
        command += ["--rank-of", system, folder]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
        if done.returncode:
            sys.exit(done.stderr)
        events = [line.split() for line in Path(folder, "events").read_text().splitlines()]
    killed = next(float(at) for at, _, event in events if event == "killed")
    steps: dict[str, list[tuple[float, str]]] = defaultdict(list)
    for at, pid, event in events:
        if event != "killed":
            steps[pid].append((float(at) - killed, event))
    # A step that was under way at the kill does not count.
    if system == "rallier":
        three = f"step-of-{RANKS - 1}"
        after = [
            list(itertools.dropwhile(lambda it: it[1] != three, own)) for own in steps.values()
        ]
    else:
        after = [own for own in steps.values() if own[0][0] > 0]
    after = [own for own in after if own]
    gaps = [later[0] - step[0] for own in after for step, later in itertools.pairwise(own)]
    whole = (at for own in after for at, event in own if event == f"step-of-{RANKS}")
    return {
        "kill to the end of the next step": max(own[0][0] for own in after),
        "kill to a step of four ranks": min(whole),
        "longest step after that first one": max(gaps),
        "usual step": statistics.median(gaps),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("systems", nargs="*", default=["rallier", "torchrun"])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--rank-of", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rank_of:
        return be_a_rank(arguments.rank_of[0], Path(arguments.rank_of[1]), arguments.width)
    for system in arguments.systems:
        runs = [measure(system, arguments.width) for _ in range(arguments.runs)]
        for topic in runs[0]:
            seconds = sorted(run[topic] for run in runs)
            spread = f"{seconds[0]:.3f} to {seconds[-1]:.3f}"
            print(f"{system:9} {topic:34} {statistics.median(seconds):7.3f} s  ({spread})")


if __name__ == "__main__":
    main()
