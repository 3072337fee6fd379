"""What the manual's shorter Python examples take for granted."""

import numpy as np
import torch

torch.manual_seed(0)
model, steps, rounds, own_data = torch.nn.Linear(4, 1), 3, 2, range(10)
w, ids, buckets, number = np.zeros(4, np.float32), np.array([3, 7]), [np.ones(4)], 0
gradient_of = np.ones_like


def batch(step, rank=0):
    return torch.full((2, 4), float(step + rank))


def loss_of(model, inputs):
    return model(inputs).square().mean()


def gradient(weights, inputs):
    return np.ones_like(weights)


def train_locally(weights):
    return weights
