"""Reads the servers' checkpoint into a model."""

import json
import os
import zlib
from pathlib import Path
from typing import Any

import numpy
import torch

from .. import _native
from .._arrays import memory
from .embedding import Source, keyed_tables
from .replica import assign, named_tensors

_TYPES = {"F32": "<f4", "F64": "<f8", "I64": "<i8", "U64": "<u8"}


def load_checkpoint(
    model: torch.nn.Module, path: str | os.PathLike[str], *, prefix: str = ""
) -> None:
    """Loads the weights of a checkpoint, or of the one in that folder. It needs no server.

    A `KeyedEmbedding` then reads its rows from that file, for inference.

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
    saved = json.loads(header["__metadata__"]["rallier.params.weights"])
    fills = {each["spec"]["name"]: each["spec"].get("keyed") for each in saved}

    def read(key: str) -> Any:
        first, end = header[key]["data_offsets"]
        values = file[start + first : start + end].view(_TYPES[header[key]["dtype"]])
        return values.reshape(header[key]["shape"])

    tensors = named_tensors(model, prefix)
    keyed = keyed_tables(model, tensors)
    for name, tensor in tensors.items():
        shape = header.get(f"weight/{name}", {}).get("shape")
        if (shape and [0, *shape[1:]] if fills.get(name) else shape) != list(tensor.shape):
            raise ValueError(f"{path} has no weight {name!r} of the shape {list(tensor.shape)}")
    for name, tensor in tensors.items():
        values = read(f"weight/{name}")
        if name in keyed:
            keyed[name].read_from(_stored_rows(read(f"ids/{name}"), values, fills[name]))
        else:
            assign(tensor, torch.from_numpy(values))


def _stored_rows(ids: Any, rows: Any, fill: Any) -> Source:
    order = ids.argsort()
    ids = ids[order]
    uniform = None if fill == "Zeros" else (fill["Uniform"]["bound"], fill["Uniform"]["seed"])

    def read(wanted: Any, out: torch.Tensor) -> None:
        values = numpy.empty(out.shape)
        _native.Client.first_rows(memory(wanted), uniform, memory(values))
        places = ids.searchsorted(wanted)
        found = places < len(ids)
        found[found] = ids[places[found]] == wanted[found]
        values[found] = rows[order[places[found]]]
        out.copy_(torch.from_numpy(values.astype(rows.dtype)))

    return read
