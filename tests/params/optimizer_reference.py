"""Prints what torch.optim makes of fixed gradients, as optimizers.json holds it.

With --check, it compares that file with the installed PyTorch instead.
"""

import json
import sys
from pathlib import Path

import torch

OPTIMIZERS = {
    "sgd": (torch.optim.SGD, {"lr": 0.1}),
    "sgd, decay": (torch.optim.SGD, {"lr": 0.1, "weight_decay": 0.05}),
    "momentum": (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9}),
    "nesterov, decay": (
        torch.optim.SGD,
        {"lr": 0.05, "momentum": 0.8, "nesterov": True, "weight_decay": 0.01},
    ),
    "adam": (torch.optim.Adam, {"lr": 0.01}),
    "adam, tuned": (
        torch.optim.Adam,
        {"lr": 0.02, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1},
    ),
    "adamw": (torch.optim.AdamW, {"lr": 0.01}),
    "adamw, decay": (torch.optim.AdamW, {"lr": 0.02, "weight_decay": 0.3}),
    "adagrad": (torch.optim.Adagrad, {"lr": 0.1}),
    "adagrad, tuned": (
        torch.optim.Adagrad,
        {"lr": 0.1, "lr_decay": 0.05, "eps": 1e-3, "weight_decay": 0.02},
    ),
}
LENGTH, STEPS = 19, 50


def pattern(step):
    """Exact in both types, and the same as in optimizers.rs."""
    return torch.tensor([((i * 37 + step * 11) % 29 - 13) / 16 for i in range(LENGTH)])


def train(kind, options):
    weight = torch.nn.Parameter(pattern(0))
    optimizer = kind([weight], **options)
    for step in range(1, STEPS + 1):
        weight.grad = pattern(step)
        optimizer.step()
    return [round(value, 7) for value in weight.tolist()]


results = {name: train(*optimizer) for name, optimizer in OPTIMIZERS.items()}
if "--check" in sys.argv:
    stored = json.loads(Path(__file__).with_name("optimizers.json").read_text())
    torch.testing.assert_close(stored, results, atol=2e-6, rtol=0)
else:
    lines = [f"  {json.dumps(name)}: {json.dumps(values)}" for name, values in results.items()]
    print("{\n" + ",\n".join(lines) + "\n}")
