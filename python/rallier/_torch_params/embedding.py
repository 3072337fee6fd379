"""An embedding whose table stays on the servers."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy
import torch

# Fills a tensor with one row for each of some distinct ids.
Source = Callable[[Any, torch.Tensor], object]


class KeyedEmbedding(torch.nn.Module):
    """Like `torch.nn.Embedding`, for any 64-bit id. It holds only the rows of the present batch.

    A row starts uniform within ±`bound`. Give the model to a `TorchOptimizer`, which makes the table
    and trains it, or to `load_checkpoint`. `weight` has no rows. It gives the table its name and its
    type, and stands for it in parameter groups. `weight.grad` has a row for each id of the step.
    """

    def __init__(
        self,
        embedding_dim: int,
        *,
        bound: float = 0.01,
        seed: int = 0,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.embedding_dim, self.bound, self.seed = embedding_dim, bound, seed
        self.weight = torch.nn.Parameter(torch.empty(0, embedding_dim, dtype=dtype))
        self._table: KeyedTable | None = None

    def extra_repr(self) -> str:
        return f"{self.embedding_dim}, bound={self.bound}, seed={self.seed}"

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        if self._table is None:
            raise RuntimeError(
                "a KeyedEmbedding has no rows of its own: give its model to params.TorchOptimizer "
                "or params.load_checkpoint first"
            )
        if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
            raise ValueError(f"ids must be integers, not {ids.dtype}")
        distinct, places = ids.to("cpu", torch.int64).unique(return_inverse=True)
        rows = torch.empty(len(distinct), self.embedding_dim, dtype=self.weight.dtype, device="cpu")
        self._table.source(distinct.numpy().view(numpy.uint64), rows)
        rows, places = rows.to(self.weight.device), places.to(self.weight.device)
        if self.weight.requires_grad and torch.is_grad_enabled():
            hook = partial(self._table.take_gradient, distinct)
            rows.requires_grad_().register_post_accumulate_grad_hook(hook)
        return torch.nn.functional.embedding(places, rows)


class KeyedTable:
    """The modules that share one table, and the ids of the rows in its gradient."""

    source: Source

    def __init__(self, modules: list[KeyedEmbedding]) -> None:
        self.modules, self.first = modules, modules[0]
        self._ids = torch.empty(0, dtype=torch.int64, device="cpu")

    def read_from(self, source: Source) -> None:
        self.source = source
        self.drop_gradient()
        if self.first.weight.requires_grad:
            self.first.weight.register_hook(_refuse_gradient)
        for module in self.modules:
            module._table = self

    def take_gradient(self, ids: torch.Tensor, rows: torch.Tensor) -> None:
        """Adds `rows.grad` to `weight.grad`, where clipping and loss scaling find it."""
        weight, gradient, rows.grad = self.first.weight, rows.grad, None
        if gradient is None:
            return
        if weight.grad is not None:
            ids, places = torch.cat([self._ids, ids]).unique(return_inverse=True)
            sums, both = gradient.new_zeros(len(ids), rows.shape[1]), [weight.grad, gradient]
            gradient = sums.index_add_(0, places.to(sums.device), torch.cat(both))
        # Only through `data` can a gradient have another shape than its parameter.
        self._ids, weight.grad = ids, torch.empty_like(weight)
        weight.grad.data = gradient

    def gradient(self) -> tuple[Any, torch.Tensor | None]:
        """The ids and the rows of the gradient, if there is one."""
        rows = self.first.weight.grad
        return (None, None) if rows is None else (self._ids.numpy().view(numpy.uint64), rows.cpu())

    def drop_gradient(self) -> None:
        self.first.weight.grad = None


def _refuse_gradient(_: torch.Tensor) -> NoReturn:
    raise RuntimeError(
        "a loss cannot use the weight of a KeyedEmbedding, which has no rows: use those that it gives"
    )


def keyed_tables(model: torch.nn.Module, tensors: dict[str, torch.Tensor]) -> dict[str, KeyedTable]:
    """By the names that their `weight`s have among `tensors`."""
    users: dict[int, list[KeyedEmbedding]] = {}
    for module in model.modules():
        if isinstance(module, KeyedEmbedding):
            users.setdefault(id(module.weight), []).append(module)
    return {
        name: KeyedTable(users[id(each)]) for name, each in tensors.items() if id(each) in users
    }
