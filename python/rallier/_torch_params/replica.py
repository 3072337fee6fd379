"""A model's tensors as weights on the servers."""

import os
import time
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy
import torch

from .._errors import GangError
from ..params import Client, Mode, Optimizer
from .embedding import keyed_tables

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_NO_IDS = numpy.zeros(0, numpy.uint64)

Push = tuple[str, object, torch.Tensor | None, float | None]


def named_tensors(model: torch.nn.Module, prefix: str) -> dict[str, torch.Tensor]:
    """The model's `state_dict`, with each tied tensor under its first name only."""
    first_names: dict[int, tuple[str, torch.Tensor]] = {}
    for name, tensor in model.state_dict(prefix=prefix, keep_vars=True).items():
        if not isinstance(tensor, torch.Tensor) or tensor.is_complex():
            raise ValueError(f"{name!r} is not a tensor of real numbers, as the servers need")
        first_names.setdefault(id(tensor), (name, tensor))
    return dict(first_names.values())


def on_wire(tensor: torch.Tensor) -> torch.Tensor:
    """The values of `tensor` in a type that the servers take. It may be the same memory."""
    other = torch.float32 if tensor.is_floating_point() else torch.int64
    return tensor.detach().to("cpu", tensor.dtype if tensor.dtype in _FLOATS else other)


def is_trainable(tensor: torch.Tensor) -> bool:
    """Whether it has a gradient, or could have one if it were not frozen."""
    return isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point()


def assign(tensor: torch.Tensor, values: torch.Tensor) -> None:
    with torch.no_grad():
        tensor.copy_(values)


def _meet(client: Client) -> bool:
    """Waits for the other first clients. False if this is none, or one of them is being replaced."""
    try:
        if not client.is_newcomer:
            client.gang.barrier()
    except GangError as error:
        is_replaced = int(os.environ.get("RALLIER_MAX_REPLACEMENTS") or 0) > 0
        if error.kind in ("Mismatch", "Timeout") or not is_replaced:
            raise
        return False
    return not client.is_newcomer


def _wait_for_weight(client: Client, name: str) -> None:
    """A newcomer can come before client 0 has made the weights."""
    deadline = time.monotonic() + client.gang._native.timeout
    while time.monotonic() < deadline:
        try:
            client.status(name)
            return
        except ValueError:
            time.sleep(0.05)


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
        self.keyed = keyed_tables(model, tensors)
        for name, tensor in tensors.items():
            pulled = on_wire(tensor) if is_trainable(tensor) else on_wire(tensor).clone()
            self._weights[name] = _Weight(pulled, name in tables)

        def init() -> None:
            for name, weight in self._weights.items():
                rule = optimizers[name], mode
                if name not in self.keyed:
                    client.init(name, weight.pulled, *rule, table=weight.is_table)
                    continue
                module = self.keyed[name].first
                shape, dtype = (None, module.embedding_dim), weight.pulled.dtype
                # Tables with one seed would give an id the same first row in each.
                seed = (module.seed << 32 | zlib.crc32(name.encode())) if module.bound else 0
                client.init_table(name, shape, *rule, dtype=dtype, bound=module.bound, seed=seed)

        if client.gang.rank == 0:
            init()
        if not _meet(client) and tensors:
            _wait_for_weight(client, [*tensors][-1])
        self.exchange([], tensors)
        if client.gang.rank != 0:
            # Refuses a client whose optimizer or mode differs.
            init()
        _meet(client)
        for name, table in self.keyed.items():
            table.read_from(partial(client.pull_rows, name))
        client._model_steps.add(self)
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
        values, last = on_wire(buffer), self._weights[name].pulled.to(buffer.dtype)
        return None if torch.equal(values, on_wire(last)) else values

    def exchange(
        self, pushes: list[Push], pulls: Mapping[str, torch.Tensor], samples: int | None = None
    ) -> None:
        weights = {name: self._weights[name] for name in pulls}
        wanted = [
            # Of a keyed table, no rows: that still waits for its step, and gives its round.
            (name, _NO_IDS, weight.pulled, None)
            if name in self.keyed
            else (name, None, weight.pulled, weight.round if weight.is_table else None)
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
