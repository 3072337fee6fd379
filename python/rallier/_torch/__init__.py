"""The backend "rallier" of `torch.distributed`."""

import warnings
from typing import Any


def register() -> None:
    """PyTorch calls this while it is imported, and would fail with it."""
    try:
        import torch.distributed as dist

        if dist.is_available() and "rallier" not in dist.Backend.backend_list:
            dist.Backend.register_backend("rallier", _create, extended_api=True, devices=["cpu"])
    except Exception as error:  # noqa: BLE001
        warnings.warn(f"the backend rallier could not be registered: {error!r}", stacklevel=1)


def _create(given: Any, options: object) -> object:
    from .groups import create

    return create(given, options)
