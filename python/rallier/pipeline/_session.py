"""An onnxruntime session that takes and gives values by name, whatever their types."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime import OrtValue

Values = dict[str, Any]

_NUMPY_TYPES = {
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("bool", "complex64", "complex128", "double", "float", "float16", "string"),
}


def numpy_lacks(onnx_type: str) -> bool:
    """Whether this is a tensor, such as "tensor(bfloat16)", that has to stay an `OrtValue`."""
    return onnx_type.startswith("tensor(") and onnx_type[7:-1] not in _NUMPY_TYPES


def _in_native_order(value: Any) -> Any:
    """onnxruntime takes an array's bytes as they are, whatever order its dtype says they have."""
    if isinstance(value, list):
        return [_in_native_order(each) for each in value]
    if isinstance(value, np.ndarray) and not value.dtype.isnative:
        return value.astype(value.dtype.newbyteorder("="))
    return value


class Session:
    """Attributes:
    inputs: The names that it needs.
    defaults: The names that it takes in place of an initializer.
    """

    def __init__(
        self, path: Path, options: onnxruntime.SessionOptions, providers: Sequence[Any]
    ) -> None:
        # On a CPU, this kernel is slower than the two that it replaces. It needs known shapes, so
        # a stage can get it where the whole model does not, which upsets a measured balance too.
        slower = ["SkipLayerNormFusion"] if list(providers) == ["CPUExecutionProvider"] else []
        self.native = onnxruntime.InferenceSession(
            str(path), options, providers=providers, disabled_optimizers=slower
        )
        self.inputs = {each.name for each in self.native.get_inputs()}
        self.defaults = {each.name for each in self.native.get_overridable_initializers()}
        self._names = [each.name for each in self.native.get_outputs()]
        self._opaque = [numpy_lacks(each.type) for each in self.native.get_outputs()]

    def run(self, values: Mapping[str, Any]) -> Values:
        """Runs on those of `values` that it takes."""
        if missing := self.inputs - values.keys():
            raise ValueError(f"the input {min(missing)!r} is missing")
        taken = self.inputs | (self.defaults & values.keys())
        feeds = {name: _in_native_order(values[name]) for name in taken}
        if not any(self._opaque):
            return dict(zip(self._names, self.native.run(None, feeds), strict=True))
        for name, value in feeds.items():
            if not isinstance(value, OrtValue):
                feeds[name] = OrtValue.ortvalue_from_numpy(np.asarray(value, order="C"))
        results = zip(self._opaque, self.native.run_with_ort_values(None, feeds), strict=True)
        converted = [value if opaque else value.numpy().copy() for opaque, value in results]
        return dict(zip(self._names, converted, strict=True))
