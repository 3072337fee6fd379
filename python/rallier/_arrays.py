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
    _native.note_plain(tensor, _elements[dtype], is_tensor=True)


def tensor_memory(tensor: Any) -> Memory:
    """`__dlpack__` would take longer than a small collective, and refuses tensors with gradients."""
    element = _elements.get(dtype := tensor.dtype)
    if element is None or type(tensor) not in _plain_classes:
        if hasattr(tensor, "trigger_wait"):
            # The result of a functional collective wraps the real tensor.
            return tensor_memory(tensor.trigger_wait())
        _check_tensor_type(tensor)
        element = _elements[dtype]
    if not tensor.is_cpu:
        raise ValueError(f"rallier moves CPU tensors, but this one is on {tensor.device}")
    if tensor.is_neg() or (dtype.is_complex and tensor.is_conj()):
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
    dtype = getattr(array, "dtype", None)
    if getattr(dtype, "names", None) and _hides_fields(array):
        raise ValueError(
            "the array is a view of some fields of its records, and the others would be overwritten "
            "too: pass a copy from numpy.lib.recfunctions.repack_fields"
        )
    # A single date would lend its bytes as if they were numbers.
    if getattr(dtype, "kind", None) not in ("m", "M"):
        try:
            found = Memory.of(array)
        except (TypeError, BufferError):
            if not hasattr(array, "__array__"):
                raise
        else:
            if type(array) is getattr(sys.modules.get("numpy"), "ndarray", None):
                _native.note_plain(array, found.element, is_tensor=False)
            return found
    return _through_numpy(array)


def _through_numpy(array: Any) -> Memory:
    """For what lends no memory, as a pandas Series, or has a type that no protocol can name."""
    import numpy

    values = numpy.asarray(array)
    if not isinstance(array, numpy.ndarray):
        # It may be a copy, and what is written there would be lost.
        values = values.view()
        values.flags.writeable = False
    dtype = values.dtype
    if dtype.hasobject:
        raise ValueError("an array of pointers or Python objects cannot be sent")
    if dtype.kind in "biufcSU" and dtype.isbuiltin != 2:
        return Memory.of(values)
    # Such as dates, records with dates, and the floats of ml_dtypes.
    name = str(dtype.descr) if dtype.names else dtype.name if dtype.isnative else dtype.str
    return Memory.of(values.view(f"V{dtype.itemsize}"), ElementType(name, dtype.itemsize))


def _hides_fields(records: Any) -> bool:
    """Whether the gaps between the fields may be another array's fields, and not padding."""
    dtype, whole = records.dtype, getattr(records.base, "dtype", records.dtype)
    has_gaps = sum(dtype[name].itemsize for name in dtype.names) < dtype.itemsize
    return has_gaps and whole != dtype and bool(whole.names or not dtype.isalignedstruct)


def widened_memory(wide: Any, narrow: Any) -> Memory:
    """That of a contiguous float32 copy of `narrow`, whose own dtype the ranks still compare."""
    tensor_memory(narrow), tensor_memory(wide)
    element = _elements[wide.dtype].standing_for(_elements[narrow.dtype])
    address, size = wide.data_ptr(), wide.nbytes
    return Memory(wide.untyped_storage(), address, size, address, size, element)


def natural(number: int, what: str, bits: int = 63) -> int:
    if not 0 <= operator.index(number) < 1 << bits:
        raise ValueError(f"{what} must be from 0 to 2**{bits} - 1, not {number}")
    return operator.index(number)
