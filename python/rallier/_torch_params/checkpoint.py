"""Reads the servers' checkpoint into a model."""

import json
import os
import zlib
from pathlib import Path

import numpy
import torch

from .replica import assign, named_tensors

_TYPES = {"F32": "<f4", "F64": "<f8"}


def load_checkpoint(
    model: torch.nn.Module, path: str | os.PathLike[str], *, prefix: str = ""
) -> None:
    """Loads the weights of a checkpoint, or of the one in that folder. It needs no server.

    A damaged file, or one that lacks a tensor of the model, is a `ValueError` and changes nothing.
    """
    path = Path(path) / "checkpoint.safetensors" if os.path.isdir(path) else Path(path)
    if path.stat().st_size < 12:
        raise ValueError(f"{path} is damaged: it ends early")
    file = numpy.memmap(path, mode="c")
    if zlib.crc32(file[:-4].data) != int.from_bytes(file[-4:].tobytes(), "little"):
        raise ValueError(f"{path} is damaged, or is no checkpoint: its checksum does not match")
    start = 8 + int.from_bytes(file[:8].tobytes(), "little")
    header = json.loads(file[8:start].tobytes())
    loaded = []
    for name, tensor in named_tensors(model, prefix).items():
        entry = header.get(f"weight/{name}")
        if entry is None or entry["shape"] != list(tensor.shape):
            raise ValueError(f"{path} has no weight {name!r} of the shape {list(tensor.shape)}")
        first, end = entry["data_offsets"]
        values = file[start + first : start + end].view(_TYPES[entry["dtype"]])
        loaded.append((tensor, torch.from_numpy(values).reshape(tensor.shape)))
    for tensor, values in loaded:
        assign(tensor, values)
