"""Makes process groups, and converts between them and gangs."""

import dataclasses
import itertools
import os
import threading
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from .. import _native
from .._options import Options
from . import register
from .process_group import ProcessGroup

# While PyTorch makes a group for a gang that exists, this holds the group.
_adopted = threading.local()
_conversions: dict[str, "itertools.count[int]"] = {}


class _Table:
    """PyTorch's store, with a `get` that never waits."""

    def __init__(self, store: dist.Store) -> None:
        self.store = store

    def set(self, key: str, value: Any) -> None:
        self.store.set(key, value)

    def get(self, key: str) -> bytes | None:
        return self.store.get(key) if self.store.check([key]) else None


def _join(store: Any, rank: int, size: int, options: Options) -> _native.Gang:
    innermost = store
    while isinstance(innermost, dist.PrefixStore):
        innermost = innermost.underlying_store
    table = (_Table(store), getattr(innermost, "host", None), True)
    return _native.Gang.join(dataclasses.astuple(options), rank=rank, size=size, store=table)


def _options(given: object, timeout: timedelta) -> Options:
    options = given if isinstance(given, Options) else Options()
    # PyTorch passes its default as if the program had asked for it.
    is_default = timeout == dist.constants.default_pg_timeout
    if options.timeout is not None or (is_default and os.getenv("RALLIER_TIMEOUT", "").strip()):
        return options
    return dataclasses.replace(options, timeout=timeout.total_seconds())


def create(given: Any, options: object) -> ProcessGroup:
    """Each group has a rendezvous of its own, in which only its members take part."""
    if group := getattr(_adopted, "group", None):
        return group
    options = _options(options, given.timeout)
    return ProcessGroup(_join(given.store, given.group_rank, given.group_size, options), True)


def gang_of(group: Any) -> _native.Gang:
    group = distributed_c10d._get_default_group() if group is None else group
    if isinstance(group, ProcessGroup):
        return group._gang
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"expected a process group of which this rank is a member, not {group!r}")  # noqa: TRY004
    number = next(_conversions.setdefault(group.group_name, itertools.count()))
    store = dist.PrefixStore(f"gang{number}", distributed_c10d._get_process_group_store(group))
    return _join(store, group.rank(), group.size(), Options())


class _World(ProcessGroup):
    """A default group that came from a gang. It has no store, so it makes its own sub-groups."""

    def new_group(
        self,
        ranks: list[int],
        timeout: timedelta,
        pg_options: object,
        group_name: str,
        group_desc: str | None,
    ) -> ProcessGroup | None:
        group = getattr(_adopted, "group", None)
        if group is None:
            gang = self._gang.create_gang(ranks, dataclasses.astuple(_options(pg_options, timeout)))
            if gang is None:
                return None
            group = ProcessGroup(gang, True)
        group.setGroupName(group_name)
        group.setGroupDesc(group_desc or "undefined")
        return group


def group_of(gang: _native.Gang, root: _native.Gang, earlier: Any) -> Any:
    if earlier in distributed_c10d._world.pg_map:
        return earlier
    register()
    try:
        if not dist.is_initialized():
            _adopted.group = _World(root, False)
            store = dist.HashStore()
            dist.init_process_group("rallier", store=store, rank=root.rank, world_size=root.size)
        world = distributed_c10d._get_default_group()
        if getattr(world, "_gang", None) is gang:
            return world
        _adopted.group = ProcessGroup(gang, False)
        if getattr(world, "_gang", None) is root:
            place = {job_rank: rank for rank, job_rank in enumerate(root.job_ranks())}
            ranks = [place[job_rank] for job_rank in gang.job_ranks()]
        else:
            everyone = torch.empty(gang.size, dtype=torch.int64)
            _adopted.group.all_gather_single(everyone, torch.tensor([world.rank()])).wait()
            ranks = everyone.tolist()
        order: dict[str, Any] = {} if ranks == sorted(ranks) else {"sort_ranks": False}
        return dist.new_group(ranks, backend="rallier", use_local_synchronization=True, **order)
    finally:
        _adopted.group = None
