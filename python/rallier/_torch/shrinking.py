"""Has `dist.shrink_group` wrap our backend rightly."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d


@functools.cache
def mend_shrunk_groups(ours: type) -> None:
    create = distributed_c10d._create_shrunk_process_group

    @functools.wraps(create)
    def create_ours(backend: Any, ranks: list[int], metadata: Any, *rest: Any) -> Any:
        if not isinstance(backend, ours):
            return create(backend, ranks, metadata, *rest)
        # PyTorch would connect to the store again, whose server may be the rank that is gone.
        group = create(backend, ranks, {**metadata, "store": dist.HashStore()}, *rest)
        # It also gives every CPU backend Gloo's type, on which DDP crashes.
        group._register_backend(torch.device("cpu"), group.BackendType.CUSTOM, backend)
        group._set_default_backend(group.BackendType.CUSTOM)
        return group

    distributed_c10d._create_shrunk_process_group = create_ours
