"""Splits a model, as `rallier split` does."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from .. import _native
from .._arrays import natural
from ._measure import Measurements, measure


class Plan(dict[str, Any]):
    """The fields of `plan.json`. It prints as a table."""

    def __init__(self, text: str) -> None:
        self._table = _native.plan_table(text)
        super().__init__(json.loads(text.removeprefix("\ufeff")))

    def __str__(self) -> str:
        return self._table.rstrip()


def split(
    model: str | os.PathLike[str],
    stages: int,
    out: str | os.PathLike[str],
    example: Mapping[str, Any] | None = None,
    *,
    measurements: Measurements | None = None,
    bandwidth: float | None = None,
    speeds: Sequence[float] = (),
    memory: float | Sequence[float] = (),
    balance: Literal["compute", "parameters"] = "compute",
    labels: Mapping[str, int] | None = None,
    dims: Mapping[str, int] | None = None,
) -> Plan:
    """Writes the stages of the ONNX file `model`, `plan.json` and `plan.svg` into the folder `out`.

    Args:
        example: Typical inputs by name. The cuts go by the times and sizes of a run on them.
        measurements: What `measure` gave earlier, in place of `example`.
        bandwidth: The bytes per second between stages. The time of transfers then counts too.
        speeds: The speed of each stage. One of speed 2 gets twice the work of one of speed 1.
        memory: The most bytes for a stage's weights and values, or a limit for each stage.
        balance: What to keep small in the heaviest stage.
        labels: The stage of the nodes whose names start with each key, instead of automatic cuts.
        dims: With nothing measured, the lengths that estimates assume for symbolic axes.
    """
    if sum(given is not None for given in (example, measurements, dims)) > 1:
        raise ValueError("give only one of example, measurements and dims")
    if balance not in ("compute", "parameters") or (labels and balance != "compute"):
        raise ValueError(f"balance is 'compute', or without labels 'parameters', not {balance!r}")
    stages = natural(stages, "the number of stages")
    limits = memory if isinstance(memory, Sequence) else [memory]
    options: dict[str, object] = {
        "labels": [(key, natural(n, "a label's stage")) for key, n in (labels or {}).items()],
        "dims": [(key, natural(n, "a length")) for key, n in (dims or {}).items()],
        "by_parameters": balance == "parameters",
        "bandwidth": None if bandwidth is None else natural(int(bandwidth), "the bandwidth"),
        "speeds": list(speeds),
        "memory": [natural(int(limit), "a memory limit") for limit in limits],
    }
    if example is not None:
        measurements = measure(model, example)
    text = None if measurements is None else json.dumps(measurements)
    return Plan(_native.OnnxModel(os.fspath(model)).split(os.fspath(out), stages, text, options))
