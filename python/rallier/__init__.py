"""Collective communication for distributed training.

PyTorch finds the backend by itself: ``torch.distributed.init_process_group("rallier")``.
`Gang` is the library's own interface, on any array with the buffer protocol or DLPack.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._errors import GangError
    from ._gang import Gang, Origin, ReduceOp, Store
    from ._meshes import HybridGangs, Mesh, fake_gangs, setup_parallel_gangs
    from ._native import __version__ as __version__
    from ._native import backends
    from ._options import Options
    from ._pending import Pending, Received
    from ._shared import zeros
    from ._spawn import spawn
    from ._torch import replace_gloo

__all__ = [
    "Gang",
    "GangError",
    "HybridGangs",
    "Mesh",
    "Options",
    "Origin",
    "Pending",
    "Received",
    "ReduceOp",
    "Store",
    "backends",
    "fake_gangs",
    "replace_gloo",
    "setup_parallel_gangs",
    "spawn",
    "zeros",
]


def __getattr__(name: str) -> object:
    # Every `import torch` imports this package, and must neither wait for it nor fail with it.
    if name in __all__ or name == "__version__":
        for part in (
            "_torch",
            "_errors",
            "_options",
            "_gang",
            "_meshes",
            "_native",
            "_spawn",
            "_shared",
        ):
            module = importlib.import_module(f"{__name__}.{part}")
            if hasattr(module, name):
                return globals().setdefault(name, getattr(module, name))
    if name == "elastic":
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
