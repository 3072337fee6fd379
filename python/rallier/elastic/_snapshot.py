"""A copy of a program's things, which can be put back into them or sent to other ranks."""

from __future__ import annotations

import dataclasses
import io
import pickle
import sys
from typing import Any

from .._gang import Gang
from ._things import Path, Saved, contents, fill, find, is_a, restore, save, unwrapped


class _Pickler(pickle.Pickler):
    """Keeps copies of tensors beside the pickle, since PyTorch's own pickling is slow."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.copies: list[Any] = []
        # The number of each thing that is restored in place, by its id.
        self.numbers: dict[int, int] = {}

    def persistent_id(self, thing: Any) -> int | None:
        return self.numbers.get(id(unwrapped(thing)))

    def reducer_override(self, thing: Any) -> Any:
        if not is_a(thing, "torch", "Tensor"):
            return NotImplemented
        torch = sys.modules["torch"]
        if type(thing).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise TypeError(
                f"a {type(thing).__name__} cannot be committed: a sharded tensor would be lost "
                "with its rank, so State takes only what every rank holds whole"
            )
        if thing.layout != torch.strided or thing.is_quantized:
            return NotImplemented
        self.copies.append(torch.empty(thing.shape, dtype=thing.dtype, device="cpu"))
        self.copies[-1].copy_(thing.detach())
        is_parameter = isinstance(thing, torch.nn.Parameter)
        return _tensor, (len(self.copies) - 1, thing.device.type, thing.requires_grad, is_parameter)


def _tensor(*_: object) -> None:
    """Stands in a pickle for `_Unpickler.tensor`."""


class _Unpickler(pickle.Unpickler):
    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(io.BytesIO(snapshot.pickled))
        self.copies = snapshot.copies
        self.restored: list[Any] = []

    def persistent_load(self, number: int) -> Any:
        return self.restored[number]

    def find_class(self, module: str, name: str) -> Any:
        is_tensor = (module, name) == (__name__, _tensor.__name__)
        return self.tensor if is_tensor else super().find_class(module, name)

    def tensor(self, index: int, device: str, requires_grad: bool, is_parameter: bool) -> Any:
        # A copy, because an optimizer keeps the tensors that it loads, and changes them.
        tensor = self.copies[index].to(device, copy=True)
        if is_parameter:
            return sys.modules["torch"].nn.Parameter(tensor, requires_grad)
        return tensor.requires_grad_(requires_grad)


@dataclasses.dataclass
class Snapshot:
    number: int
    pickled: bytes | bytearray
    copies: list[Any]
    # The very objects that were saved, on the rank that saved them.
    objects: list[Any] | None = None

    @classmethod
    def of(cls, things: dict[str, Any], first: dict[Path, Any], number: int) -> Snapshot:
        """`first` is what `find` gave when the elastic function was called."""
        found, origins = find(things), {id(thing): path for path, thing in first.items()}
        pickler = _Pickler(file := io.BytesIO())
        pickler.dump([save(thing, path, origins.get(id(thing))) for path, thing in found.items()])
        # All else names those things by number, so that what was shared stays shared.
        pickler.numbers = {id(thing): index for index, thing in enumerate(found.values())}
        pickler.dump([*map(contents, found.values())])
        return cls(number, file.getvalue(), pickler.copies, [*found.values()])

    def put_into(self, things: dict[str, Any], first: dict[Path, Any]) -> None:
        """It never writes into an object just because an attribute has come to name it."""
        unpickler, present = _Unpickler(self), find(things)
        saved: list[Saved] = unpickler.load()
        targets = self.objects or [each.target(first, present) for each in saved]
        taken: set[int] = set()
        for each, target in zip(saved, targets, strict=True):
            unpickler.restored.append(restore(None if id(target) in taken else target, each))
            taken.add(id(target))
        for container, items in zip(unpickler.restored, unpickler.load(), strict=True):
            fill(container, items)

    def send(self, gang: Gang) -> None:
        """To the other members of `gang`, whose rank 0 this is."""
        shapes = [(tuple(each.shape), each.dtype) for each in self.copies]
        gang.broadcast_objects((self.number, len(self.pickled), shapes))
        self._broadcast(gang)

    @classmethod
    def receive(cls, gang: Gang) -> Snapshot:
        layout: Any = gang.broadcast_objects(None)
        number, length, shapes = layout
        copies = [
            sys.modules["torch"].empty(shape, dtype=dtype, device="cpu") for shape, dtype in shapes
        ]
        snapshot = cls(number, bytearray(length), copies)
        snapshot._broadcast(gang)
        return snapshot

    def _broadcast(self, gang: Gang) -> None:
        for array in [self.pickled, *self.copies]:
            gang.broadcast(array)
