"""The objects within a state that are restored in place, and how each kind is."""

from __future__ import annotations

import copy
import dataclasses
import sys
from collections.abc import Iterable
from typing import Any

# The keys and indices that lead from the state to a thing.
Path = tuple[Any, ...]

# The methods with which objects give their state and take it back.
_ACCESSORS = [
    ("state_dict", "load_state_dict"),
    ("get_state", "set_state"),
    ("getstate", "setstate"),
]
_SCALARS = frozenset([int, float, bool, str, bytes, type(None)])
# In a path, it leads from a model to its parameters.
_PARAMETERS = ...


@dataclasses.dataclass
class Saved:
    path: Path
    # Its path when the elastic function was called, unless it has been made since.
    origin: Path | None
    kind: str
    # An array itself, an empty container, or what the method `setter` takes.
    value: Any
    setter: str | None = None

    def target(self, first: dict[Path, Any], present: dict[Path, Any]) -> Any:
        """What stands for it on another rank, if anything does."""
        if self.origin is not None and self.origin in first:
            return first[self.origin]
        return present.get(self.path) if self.setter or _PARAMETERS in self.path else None


def is_a(thing: object, module: str, name: str) -> bool:
    """Without importing a module that the program does not use."""
    return module in sys.modules and isinstance(thing, getattr(sys.modules[module], name))


def unwrapped(thing: Any) -> Any:
    """DDP belongs to one process group, and is made again for the next."""
    if type(thing) in _SCALARS or not is_a(thing, "torch.nn.parallel", "DistributedDataParallel"):
        return thing
    return thing.module


def _accessors(thing: Any) -> tuple[str, str] | None:
    kind = type(thing)
    return next((pair for pair in _ACCESSORS if all(hasattr(kind, it) for it in pair)), None)


def _is_container(thing: Any) -> bool:
    return isinstance(thing, dict | list) and not _accessors(thing)


def find(things: dict[str, Any]) -> dict[Path, Any]:
    """Each thing that is restored in place, once, and `things` itself first."""
    found: dict[Path, Any] = {}
    seen: set[int] = set()

    def visit(path: Path, thing: Any) -> None:
        if id(thing := unwrapped(thing)) in seen:
            return
        parts: Iterable[tuple[Any, Any]] = ()
        if _is_container(thing) or isinstance(thing, tuple):
            parts = thing.items() if isinstance(thing, dict) else enumerate(thing)
        elif not (
            _accessors(thing)
            or is_a(thing, "torch", "Tensor")
            or is_a(thing, "numpy", "ndarray")
            or is_a(thing, "numpy.random", "Generator")
        ):
            return
        if not isinstance(thing, tuple):
            seen.add(id(thing))
            found[path] = thing
        if is_a(thing, "torch.nn", "Module"):
            path, parts = (*path, _PARAMETERS), thing.named_parameters()
        for key, part in parts:
            if type(part) not in _SCALARS:
                visit((*path, key), part)

    visit((), things)
    return found


def save(thing: Any, path: Path, origin: Path | None) -> Saved:
    saved = Saved(path, origin, type(thing).__name__, thing)
    if _PARAMETERS in path:
        # Its model saves its values.
        saved.value = None
    elif accessors := _accessors(thing):
        saved.value, saved.setter = getattr(thing, accessors[0])(), accessors[1]
    elif _is_container(thing):
        saved.value = copy.copy(thing)
        saved.value.clear()
    return saved


def restore(thing: Any, saved: Saved) -> Any:
    """`thing` with the saved value, or else that value itself. A container is filled later."""
    value = saved.value
    if _PARAMETERS in saved.path:
        return thing
    if saved.setter:
        if not hasattr(thing, saved.setter):
            raise TypeError(
                f"the last commit holds a {saved.kind}, and this rank has none to load it into: "
                "make it before the elastic function is called, and give it to State"
            )
        getattr(thing, saved.setter)(value)
        if hasattr(thing, "zero_grad"):
            thing.zero_grad()
    elif is_a(value, "torch", "Tensor") and is_a(thing, "torch", "Tensor") and _fit(thing, value):
        thing.detach().copy_(value.detach())
        thing.grad = None
    elif type(thing) is not type(value) or is_a(value, "torch", "Tensor"):
        return value
    elif is_a(value, "numpy", "ndarray"):
        if not (_fit(thing, value) and thing.flags.writeable):
            return value
        thing[...] = value
    elif is_a(value, "numpy.random", "Generator"):
        thing.bit_generator.state = value.bit_generator.state
    return thing


def _fit(array: Any, other: Any) -> bool:
    return (array.shape, array.dtype) == (other.shape, other.dtype)


def contents(thing: Any) -> tuple[list[Any], dict[str, Any]] | None:
    """The items of a container, and the attributes that a subclass has."""
    if not _is_container(thing):
        return None
    items = thing.items() if isinstance(thing, dict) else thing
    return [*items], dict(getattr(thing, "__dict__", {}))


def fill(thing: Any, saved: tuple[list[Any], dict[str, Any]] | None) -> None:
    if saved is None:
        return
    items, attributes = saved
    thing.clear()
    if isinstance(thing, list):
        thing.extend(items)
    else:
        for key, value in items:
            thing[key] = value
    getattr(thing, "__dict__", {}).update(attributes)
