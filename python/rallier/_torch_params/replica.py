"""A model's tensors as weights on the servers."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch

from ..params import Client, Mode, Optimizer

# The servers keep integers as float64, which holds every one up to this.
_LARGEST_INTEGER = 2**53

Push = tuple[str, object, torch.Tensor | None, float | None]


def named_tensors(model: torch.nn.Module, prefix: str) -> dict[str, torch.Tensor]:
    """The model's `state_dict`, with each tied tensor under its first name only."""
    first_names: dict[int, tuple[str, torch.Tensor]] = {}
    for name, tensor in model.state_dict(prefix=prefix, keep_vars=True).items():
        if not isinstance(tensor, torch.Tensor) or tensor.is_complex():
            raise ValueError(f"{name!r} is not a tensor of real numbers, as the servers need")
        first_names.setdefault(id(tensor), (name, tensor))
    return dict(first_names.values())


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """The values of `tensor` in the type that the servers keep it in. It may be the same memory."""
    is_single = tensor.is_floating_point() and tensor.dtype != torch.float64
    wide = tensor.detach().to("cpu", torch.float32 if is_single else torch.float64)
    if not tensor.is_floating_point() and (wide.abs() >= _LARGEST_INTEGER).any():
        raise ValueError("the servers hold integers only below 2**53")
    return wide


def assign(tensor: torch.Tensor, values: torch.Tensor) -> None:
    with torch.no_grad():
        tensor.copy_(values if tensor.is_floating_point() else values.round())


@dataclass
class _Weight:
    # What the last pull gave: the parameter's own memory, if its type allows.
    pulled: torch.Tensor
    is_table: bool
    round: int | None = None
    version: int = 0


class Replica:
    """Makes the weights from client 0's model, unless they exist, and keeps this one up to date."""

    def __init__(
        self,
        client: Client,
        model: torch.nn.Module,
        prefix: str,
        optimizers: Mapping[str, Optimizer],
        mode: Mode,
        tables: Iterable[str] = (),
    ) -> None:
        self._client, self._model, self._prefix = client, model, prefix
        self._weights: dict[str, _Weight] = {}
        tensors, tables = named_tensors(model, prefix), set(tables)
        if taken := client._model_weights & tensors.keys():
            raise ValueError(f"another model has a weight {min(taken)!r}: give this one a prefix")
        for name, tensor in tensors.items():
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            pulled = widened(tensor) if is_parameter else widened(tensor).clone()
            self._weights[name] = _Weight(pulled, name in tables)

        def init() -> None:
            for name, weight in self._weights.items():
                client.init(name, weight.pulled, optimizers[name], mode, table=weight.is_table)

        if client.gang.rank == 0:
            init()
        client.gang.barrier()
        self.exchange([], tensors)
        if client.gang.rank != 0:
            # Refuses a client whose optimizer or mode differs.
            init()
        client.gang.barrier()
        client.end_step()
        client._model_weights.update(tensors)

    @property
    def round(self) -> int:
        return max((weight.round or 0 for weight in self._weights.values()), default=0)

    def tensors(self) -> dict[str, torch.Tensor]:
        """Looked up anew, since a module may replace its buffers."""
        tensors = named_tensors(self._model, self._prefix)
        if odd := tensors.keys() ^ self._weights.keys():
            raise ValueError(f"the model has gained or lost {min(odd)!r} since it was registered")
        return tensors

    def is_table(self, name: str) -> bool:
        return self._weights[name].is_table

    def was_written(self, name: str, parameter: torch.Tensor) -> bool:
        """Whether anything has changed `parameter` in place since it was pulled."""
        return parameter._version != self._weights[name].version

    def changed(self, name: str, buffer: torch.Tensor) -> torch.Tensor | None:
        """A buffer's values, unless they are the last that were pulled."""
        values, pulled = widened(buffer), self._weights[name].pulled
        last = pulled.to(buffer.dtype) if buffer.is_floating_point() else pulled.round()
        return None if torch.equal(values, last.to(values.dtype)) else values

    def exchange(
        self, pushes: list[Push], pulls: Mapping[str, torch.Tensor], samples: int | None = None
    ) -> None:
        weights = {name: self._weights[name] for name in pulls}
        wanted = [
            (name, None, weight.pulled, weight.round if weight.is_table else None)
            for name, weight in weights.items()
        ]
        rounds = self._client._exchange(pushes, wanted, samples)
        for (name, weight), round in zip(weights.items(), rounds, strict=True):
            weight.round = round
            if weight.pulled.data_ptr() == pulls[name].data_ptr():
                torch.autograd.graph.increment_version(pulls[name])
            else:
                assign(pulls[name], weight.pulled)
            weight.version = pulls[name]._version
