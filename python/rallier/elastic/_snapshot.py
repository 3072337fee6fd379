"""A copy of a program's things, which can be put back into them or sent to other ranks."""

from __future__ import annotations

import dataclasses
import io
import pickle
import sys
from typing import Any

from .._gang import Gang

# The methods with which objects give their state and take it back.
_ACCESSORS = [
    ("state_dict", "load_state_dict"),
    ("get_state", "set_state"),
    ("getstate", "setstate"),
]


@dataclasses.dataclass
class _StateOf:
    """What an object gave, for its method `setter` to take back."""

    kind: str
    setter: str
    value: Any


def _is_a(thing: object, module: str, name: str) -> bool:
    """Without importing a module that the program does not use."""
    return module in sys.modules and isinstance(thing, getattr(sys.modules[module], name))


def _unwrapped(thing: Any) -> Any:
    """DDP belongs to one process group, and is made again for the next."""
    return thing.module if _is_a(thing, "torch.nn.parallel", "DistributedDataParallel") else thing


def _capture(thing: Any) -> Any:
    thing = _unwrapped(thing)
    if type(thing) is dict:
        return {key: _capture(each) for key, each in thing.items()}
    if type(thing) in (list, tuple):
        return type(thing)(map(_capture, thing))
    for getter, setter in _ACCESSORS:
        if hasattr(type(thing), getter) and hasattr(type(thing), setter):
            return _StateOf(type(thing).__name__, setter, getattr(thing, getter)())
    return thing


def _restore(thing: Any, saved: Any) -> Any:
    """`thing` with the saved value, or else that value itself."""
    thing = _unwrapped(thing)
    if isinstance(saved, _StateOf):
        if not hasattr(thing, saved.setter):
            raise TypeError(
                f"the last commit holds a {saved.kind}, and this rank has none to load it into: "
                "make it before the elastic function is called, and give it to State"
            )
        getattr(thing, saved.setter)(saved.value)
        if hasattr(thing, "zero_grad"):
            thing.zero_grad()
    elif type(saved) is dict:
        thing = thing if type(thing) is dict else {}
        items = {key: _restore(thing.get(key), each) for key, each in saved.items()}
        thing.clear()
        thing.update(items)
    elif type(saved) in (list, tuple):
        known = thing if type(thing) is type(saved) else ()
        parts = [_restore(known[i] if i < len(known) else None, it) for i, it in enumerate(saved)]
        if type(known) is not list:
            return type(saved)(parts)
        thing[:] = parts
    elif _is_a(saved, "torch", "Tensor") and _is_a(thing, "torch", "Tensor") and _fit(thing, saved):
        thing.detach().copy_(saved.detach())
        thing.grad = None
    elif _is_a(saved, "numpy", "ndarray") and type(thing) is type(saved) and _fit(thing, saved):
        if not thing.flags.writeable:
            return saved
        thing[...] = saved
    elif _is_a(saved, "numpy.random", "Generator") and type(thing) is type(saved):
        thing.bit_generator.state = saved.bit_generator.state
    else:
        return saved
    return thing


def _fit(array: Any, other: Any) -> bool:
    return (array.shape, array.dtype) == (other.shape, other.dtype)


class _Pickler(pickle.Pickler):
    """Keeps copies of tensors beside the pickle, since PyTorch's own pickling is slow."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.copies: list[Any] = []

    def reducer_override(self, thing: Any) -> Any:
        if not _is_a(thing, "torch", "Tensor"):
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

    @classmethod
    def of(cls, things: dict[str, Any], number: int) -> Snapshot:
        pickler = _Pickler(file := io.BytesIO())
        pickler.dump(_capture(things))
        return cls(number, file.getvalue(), pickler.copies)

    def put_into(self, things: dict[str, Any]) -> None:
        _restore(things, _Unpickler(self).load())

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
