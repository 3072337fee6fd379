"""Arrays in memory that the other ranks of the host can map."""

import math
import operator
import sys
from collections.abc import Iterable
from typing import Any, SupportsIndex

from ._arrays import natural
from ._native import SharedMemory


def zeros(shape: SupportsIndex | Iterable[SupportsIndex], dtype: Any = float) -> Any:
    """A NumPy array of zeros, or a tensor if `dtype` is PyTorch's, that calls need not copy.

    The ranks of this host read and write it, or any contiguous part of it, where it lies. It needs
    no gang, and is freed like any other array. Raises `MemoryError` if its memory is not available.
    """
    is_many = isinstance(shape, Iterable) and getattr(shape, "ndim", 1) > 0
    given: Any = shape if is_many else [shape]
    lengths = [natural(operator.index(length), "a length") for length in given]
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(dtype, torch.dtype):
        tensor = torch.empty(0, dtype=dtype, device="cpu")
        if 0 in lengths:
            return tensor.new_zeros(lengths)
        whole = torch.frombuffer(_allocate(lengths, dtype.itemsize), dtype=torch.uint8)
        # A view would have a base of another dtype.
        return tensor.set_(whole.untyped_storage(), 0, lengths)

    import numpy

    dtype = numpy.dtype(dtype)
    if dtype.hasobject:
        raise ValueError("an array of Python objects cannot be shared")
    return numpy.ndarray(lengths, dtype, _allocate(lengths, dtype.itemsize))


def _allocate(lengths: list[int], item: int) -> Any:
    size = math.prod(lengths) * item
    if size > sys.maxsize:
        raise MemoryError(f"no machine has the {size} bytes for the shape {lengths}")
    return SharedMemory(size)
