"""Moves one batch's values between two ranks.

Three kinds of message go in turn: a header's length, the header, and each tensor's bytes. The
header is JSON. It has the types and shapes, and whatever is not a tensor of numbers.
"""

import ctypes
import json
from typing import Any, NamedTuple, cast

import numpy as np
from onnxruntime import OrtValue

from .._gang import Gang, Pending
from ._session import Values

_TAG = 0


class End(NamedTuple):
    """Comes in place of a batch, and has the stage that could not give that batch, if any."""

    failed_stage: int | None = None


def send(gang: Gang, to: int, values: Values | End) -> list[Pending]:
    """Starts to send `values`."""
    buffers: list[Any] = []
    described: Any = values
    if not isinstance(values, End):
        described = {name: _describe(value, buffers) for name, value in values.items()}
    header = np.frombuffer(json.dumps(described).encode(), np.uint8)
    parts = [np.array([header.size], np.int64), header, *buffers]
    return [cast(Pending, gang.send(part, to, _TAG, async_op=True)) for part in parts]


class Receiver:
    """Receives the next batch from one rank, while this one computes if it has been sent by then."""

    def __init__(self, gang: Gang, source: int) -> None:
        self._gang, self._source = gang, source
        self._length = np.zeros(1, np.int64)
        self._expect_header()

    def _expect_header(self) -> None:
        self._values: Values | End = {}
        self._has_header = False
        self._pending = [self._receive(self._length)]

    def _receive(self, buffer: Any) -> Pending:
        return cast(Pending, self._gang.recv(buffer, self._source, _TAG, async_op=True))

    def _read_header(self) -> None:
        self._pending[0].wait()
        header = np.empty(self._length[0], np.uint8)
        self._receive(header).wait()
        buffers: list[Any] = []
        described = json.loads(header.tobytes())
        if isinstance(described, dict):
            self._values = {name: _allocate(each, buffers) for name, each in described.items()}
        else:
            self._values = End(*described)
        self._pending, self._has_header = [self._receive(buffer) for buffer in buffers], True

    def prefetch(self) -> None:
        """Starts the transfer of the next batch, if it is on offer."""
        if not self._has_header and self._pending[0].done():
            self._read_header()

    def take(self) -> Values | End:
        """The next batch, or the end of the stream."""
        if not self._has_header:
            self._read_header()
        for pending in self._pending:
            pending.wait()
        values = self._values
        if not isinstance(values, End):
            self._expect_header()
        return values


def _describe(value: Any, buffers: list[Any]) -> list[Any]:
    if isinstance(value, OrtValue):
        buffers.append(bytes_of(value))
        return ["onnx", value.shape(), value.element_type()]
    if isinstance(value, list):
        return ["list", [_describe(each, buffers) for each in value]]
    if isinstance(value, dict):
        return ["map", list(value.items())]
    if value is None or isinstance(value, str | int | float):
        return ["plain", value]
    array = np.asarray(value, order="C")
    if array.dtype.kind in "OSU":
        texts = [each.decode() if isinstance(each, bytes) else each for each in array.flat]
        return ["strings", array.shape, texts]
    buffers.append(array.reshape(-1).view(np.uint8))
    return ["array", array.shape, array.dtype.str]


def _allocate(described: list[Any], buffers: list[Any]) -> Any:
    match described:
        case ["onnx", shape, element]:
            value = OrtValue.ortvalue_from_shape_and_type(shape, element)
            buffers.append(bytes_of(value))
            return value
        case ["array", shape, dtype]:
            array = np.empty(shape, dtype)
            buffers.append(array.reshape(-1).view(np.uint8))
            return array
        case ["strings", shape, texts]:
            return np.array(texts, object).reshape(shape)
        case ["list", items]:
            return [_allocate(each, buffers) for each in items]
        case ["map", items]:
            return dict(items)
    return described[1]


def bytes_of(value: OrtValue) -> Any:
    if value.device_name() != "cpu" or value.data_type() == "tensor(string)":
        raise ValueError("an OrtValue that is sent must hold numbers, in host memory")
    if not (size := value.tensor_size_in_bytes()):
        return np.empty(0, np.uint8)
    memory: Any = (ctypes.c_uint8 * size).from_address(value.data_ptr())
    # A transfer holds on to the array, and through it to the value.
    memory.owner = value
    return np.frombuffer(memory, np.uint8)
