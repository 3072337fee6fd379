"""Has a group give its backend's name. By itself, PyTorch calls any that it does not ship "custom"."""

import functools
from collections.abc import Callable
from typing import Any

from torch.distributed import ProcessGroup
from torch.nn.parallel import DistributedDataParallel


@functools.cache
def name_our_groups(backend_of: Callable[[Any], Any]) -> None:
    kind, logged = ProcessGroup._get_backend_name, DistributedDataParallel._get_ddp_logging_data

    def name(group: Any) -> str:
        given: str = kind(group)
        backend = backend_of(group) if given == "custom" else None
        return backend.name() if backend else given

    @functools.wraps(logged)
    def logging_data(model: Any) -> dict[str, Any]:
        data: dict[str, Any] = logged(model)
        if data.get("backend_name") == "custom":
            data["backend_name"] = name(model.process_group)
        return data

    ProcessGroup.name = ProcessGroup._get_backend_name = name
    DistributedDataParallel._get_ddp_logging_data = logging_data
