"""A group whose members change: ``init_process_group(enable_reconfigure=True)``."""

import dataclasses
import hashlib
import secrets
from typing import Any

import torch
import torch.distributed as dist

from .._options import Options
from .backend import Backend, join
from .work import Work


class _NoGang:
    """Stands for the gang until there is one."""

    def __init__(self, rank: int, size: int, timeout: float) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout

    def leave(self) -> None:
        pass

    def abort(self, reason: str) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        raise RuntimeError("this group has no members yet: call reconfigure first")


class Reconfigurable(Backend):
    """Each `reconfigure` is a rendezvous of its own through the store, under its uuid."""

    supports_reconfigure = True

    def __init__(self, name: str, given: Any, options: Options) -> None:
        gang: Any = _NoGang(given.group_rank, given.group_size, given.timeout.total_seconds())
        super().__init__(name, gang, options)
        self._store, self._handle = given.store, f"rallier:{secrets.token_hex(16)}"
        self._uuids: set[int] = set()

    def rank(self) -> int:
        return self.gang.rank

    def size(self) -> int:
        return self.gang.size

    def get_reconfigure_handle(self) -> str:
        return self._handle

    def reconfigure(self, opts: Any) -> Work:
        handles = opts.handles if isinstance(opts.handles, list) else sorted(opts.handles)
        if self._handle not in handles or len(set(handles)) < len(handles):
            raise RuntimeError("reconfigure: the handles must be distinct, and include this rank's")
        if opts.uuid in self._uuids:
            raise RuntimeError(f"reconfigure: the uuid {opts.uuid} was already used")
        self._uuids.add(opts.uuid)
        old, options = self.gang, self._gang_options
        old.leave()
        gang: Any = _NoGang(old.rank, old.size, old.timeout)
        self.gang = gang
        if opts.timeout is not None:
            options = dataclasses.replace(options, timeout=opts.timeout.total_seconds())
        # Ranks that were given different lists do not meet.
        store = dist.PrefixStore(f"reconfigure/{opts.uuid}/{_digest(handles)}", self._store)
        self.gang = join(self._name, store, handles.index(self._handle), len(handles), options)
        self.gang.timeout = old.timeout
        return Work([], [])


def _digest(handles: list[str]) -> str:
    return hashlib.sha256("\n".join(handles).encode()).hexdigest()


class ReconfigurableGroup(dist.ProcessGroup):
    """PyTorch's own group reads the rank and size from fields that Python cannot change."""

    def __init__(self, store: dist.Store, backend: Reconfigurable) -> None:
        super().__init__(store, backend.rank(), backend.size())
        self._backend = backend
        self._set_default_backend(self.BackendType.CUSTOM)
        self._register_backend(torch.device("cpu"), self.BackendType.CUSTOM, backend)

    def getRank(self) -> int:
        return self._backend.rank()

    def getSize(self) -> int:
        return self._backend.size()
