"""Registers the backend with `torch.distributed`. Every `import torch` runs this, so it is light."""

import functools
import os
import warnings
from typing import Any

_OLDEST = "2.14.1"
_VARIABLE = "RALLIER_REPLACE_GLOO"
_ON, _OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


def on_import() -> None:
    """PyTorch calls this while it is imported, and would fail with it."""
    try:
        register()
        if _setting() not in _OFF:
            _register_as_gloo()
    except Exception as error:  # noqa: BLE001
        warnings.warn(f"the backend rallier could not be registered: {error!r}", stacklevel=1)


def _setting() -> str:
    return os.getenv(_VARIABLE, "").strip().lower()


def register() -> None:
    import torch.distributed as dist

    if not dist.is_available():
        return
    if not _has_python_backends():
        _refuse("rallier")
    elif "RALLIER" not in dist.Backend._plugins:
        dist.Backend.register_backend("rallier", _create, extended_api=True, devices=["cpu"])


def replace_gloo() -> None:
    """Makes every later Gloo group Rallier's, in this process and in those that it starts."""
    require_backend_support()
    os.environ[_VARIABLE] = "1"
    _register_as_gloo()


def _register_as_gloo() -> None:
    import torch.distributed as dist

    if not _has_python_backends():
        return _refuse("gloo")
    # Its type is not Gloo's, because DDP would cast it to Gloo's C++ class and crash.
    devices = dist.Backend.backend_capability["gloo"]
    dist.Backend.register_backend("gloo", _create_as_gloo, extended_api=True, devices=devices)


def _has_python_backends() -> bool:
    import torch

    return torch.__version__ >= _OLDEST


def require_backend_support() -> None:
    import torch

    if not _has_python_backends():
        raise RuntimeError(
            f"Rallier's backend needs PyTorch {_OLDEST} or later, but this is {torch.__version__}: "
            "run `pip install --upgrade torch`, or pass the tensors to rallier.Gang"
        )


def _refuse(name: str) -> None:
    """Has groups of that name fail. On these versions, registering any backend breaks "cpu:gloo"."""
    from torch.distributed import BackendConfig

    parse = BackendConfig.__init__

    @functools.wraps(parse)
    def parse_and_check(self: Any, backend: Any) -> None:
        if name in str(backend).lower().replace(",", ":").split(":"):
            require_backend_support()
        parse(self, backend)
        if name in self.device_backend_map.values():
            require_backend_support()

    BackendConfig.__init__ = parse_and_check  # type: ignore[method-assign]


def _create(given: Any, options: object) -> Any:
    from .groups import create

    return create("rallier", given, options)


def _create_as_gloo(given: Any, options: object) -> Any:
    from .groups import create

    if _setting() not in _ON + _OFF:
        raise ValueError(f"{_VARIABLE} is {_setting()!r}, but must be true or false")
    return create("gloo", given, options)
