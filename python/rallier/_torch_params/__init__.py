"""PyTorch models on the parameter server. `rallier.params` exports these."""

from .checkpoint import load_checkpoint
from .embedding import KeyedEmbedding
from .federated import FederatedModel
from .optimizer import TorchOptimizer

__all__ = ["FederatedModel", "KeyedEmbedding", "TorchOptimizer", "load_checkpoint"]
