"""Turns what callers pass into what the native half takes."""

import operator
import sys
from typing import Any

from . import _native
from ._native import Memory

OPERATION = {name: code for code, name in enumerate(_native.OPERATIONS)}
REDUCTION = {name: code for code, name in enumerate(_native.REDUCTIONS)}
_TYPE = {name: code for code, name in enumerate(_native.DATA_TYPES)}

# For each torch dtype that has been seen: its type's code, its size and its kind.
_layouts: dict[object, tuple[int, int, str]] = {}


def _layout(dtype: Any) -> tuple[int, int, str]:
    name, size = str(dtype).removeprefix("torch."), dtype.itemsize
    short = name.replace("bfloat", "bf").replace("float", "f").replace("uint", "u")
    short = short.replace("int", "i")
    if name == "bool":
        return _TYPE["u8"], size, "b"
    if name.startswith("complex"):
        return _TYPE[f"f{4 * size}"], size, "c"
    if short in _TYPE:
        return _TYPE[short], size, "f" if dtype.is_floating_point else short[0]
    return _TYPE["u8"], size, "V"


def tensor_memory(tensor: Any) -> Memory:
    """DLPack would take longer than a small collective, and refuses tensors with gradients."""
    if not tensor.is_cpu:
        raise ValueError(f"rallier moves CPU tensors, but this one is on {tensor.device}")
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError("the tensor is a lazy view: call resolve_conj() and resolve_neg() on it")
    try:
        layout = _layouts[tensor.dtype]
    except KeyError:
        layout = _layouts[tensor.dtype] = _layout(tensor.dtype)
    try:
        address, size = tensor.data_ptr(), tensor.nbytes
    except RuntimeError:
        raise ValueError(f"this call takes dense tensors, not {tensor.layout} ones") from None
    if not address and hasattr(tensor, "trigger_wait"):
        # The result of a functional collective wraps the real tensor.
        return tensor_memory(tensor.trigger_wait())
    # The tensor itself may be given other memory during the call.
    owner = tensor.untyped_storage()
    if tensor.is_contiguous():
        return Memory(owner, address, size, layout)
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return Memory(owner, address, size, layout, [(n, step * layout[1]) for n, step in axes])


def memory(array: object) -> Memory:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        return tensor_memory(array)
    return Memory.of(array)


def natural(number: int, what: str, bits: int = 63) -> int:
    if not 0 <= operator.index(number) < 1 << bits:
        raise ValueError(f"{what} must be from 0 to 2**{bits} - 1, not {number}")
    return operator.index(number)
