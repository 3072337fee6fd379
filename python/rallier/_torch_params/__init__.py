"""PyTorch models on the parameter server. `rallier.params` exports these."""

from .checkpoint import load_checkpoint
from .federated import FederatedModel
from .optimizer import TorchOptimizer

__all__ = ["FederatedModel", "TorchOptimizer", "load_checkpoint"]
