"""Turns what callers pass into what the native half takes."""

import operator
import sys
from typing import Any

from . import _native
from ._native import ElementType, Memory

OPERATION = {name: code for code, name in enumerate(_native.OPERATIONS)}
REDUCTION = {name: code for code, name in enumerate(_native.REDUCTIONS)}

# The torch dtypes that have been seen, and the classes whose tensors hold their own values.
_elements: dict[object, ElementType] = {}
_plain_classes: set[type] = set()


def _check_tensor_type(tensor: Any) -> None:
    kind, dtype = type(tensor), tensor.dtype
    if kind.__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__:
        raise ValueError(
            f"a {kind.__name__} computes its values, so its memory cannot be used: pass the plain "
            "tensor inside it, such as a DTensor's to_local()"
        )
    if tensor.is_quantized:
        raise ValueError("a quantized tensor's scale would not travel with it: call dequantize()")
    _plain_classes.add(kind)
    _elements[dtype] = ElementType(str(dtype).removeprefix("torch."), dtype.itemsize)


def tensor_memory(tensor: Any) -> Memory:
    """DLPack would take longer than a small collective, and refuses tensors with gradients."""
    element = _elements.get(tensor.dtype)
    if element is None or type(tensor) not in _plain_classes:
        if hasattr(tensor, "trigger_wait"):
            # The result of a functional collective wraps the real tensor.
            return tensor_memory(tensor.trigger_wait())
        _check_tensor_type(tensor)
        element = _elements[tensor.dtype]
    if not tensor.is_cpu:
        raise ValueError(f"rallier moves CPU tensors, but this one is on {tensor.device}")
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError("the tensor is a lazy view: call resolve_conj() and resolve_neg() on it")
    try:
        # The tensor itself may be given other memory during the call.
        storage, address, size = tensor.untyped_storage(), tensor.data_ptr(), tensor.nbytes
        start, capacity = storage.data_ptr(), storage.nbytes()
        if tensor.is_contiguous() and not tensor.is_nested:
            return Memory(storage, start, capacity, address, size, element)
        axes = list(zip(tensor.shape, tensor.stride(), strict=True))
    except RuntimeError as error:
        raise ValueError(
            f"this call takes dense tensors with storage of their own: {error}"
        ) from None
    return Memory(storage, start, capacity, address, size, element, axes)


def memory(array: object) -> Memory:
    torch, masked = sys.modules.get("torch"), sys.modules.get("numpy.ma")
    if torch is not None and isinstance(array, torch.Tensor):
        return tensor_memory(array)
    if masked is not None and isinstance(array, masked.MaskedArray):
        raise ValueError("a masked array's mask would not travel with it: pass its filled() values")
    return Memory.of(array)


def natural(number: int, what: str, bits: int = 63) -> int:
    if not 0 <= operator.index(number) < 1 << bits:
        raise ValueError(f"{what} must be from 0 to 2**{bits} - 1, not {number}")
    return operator.index(number)
