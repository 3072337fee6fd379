"""Makes the backend of a process group, and converts between groups and gangs."""

import itertools
import os
import socket
import threading
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from .. import _native
from .._arrays import OPERATION, tensor_memory
from .._options import Options
from . import register
from .backend import Backend, backend_of, join, with_timeout
from .private_store import PRIVATE_STORE
from .reconfigure import Reconfigurable, ReconfigurableGroup

# The store's server is known to have started, so a longer wait would be for a dead one.
_CONNECT_LIMIT = timedelta(seconds=10)

# While PyTorch makes a group for a gang that exists, this holds the gang.
_existing = threading.local()
_conversions: dict[str, "itertools.count[int]"] = {}


def create(name: str, given: Any, pg_options: object) -> Any:
    options, ranks = with_timeout(pg_options, given.timeout), given.global_ranks_in_group
    backend: Backend
    if given.enable_reconfigure:
        backend = Reconfigurable(name, given, options)
    elif gang := getattr(_existing, "gang", None):
        backend = Backend(name, gang, Options(), owns_gang=False)
    elif parent := _parent_of(ranks):
        backend = parent[0].part(name, parent[1], _inheriting_nothing(options))
    else:
        gang = join(name, given.store, given.group_rank, given.group_size, options)
        backend = Backend(name, gang, options)
    backend.options.global_ranks_in_group = ranks
    backend.options.group_name = given.group_id
    _choose_flight_recorder(name)
    if isinstance(backend, Reconfigurable):
        return ReconfigurableGroup(given.store, backend)
    return backend


def _inheriting_nothing(options: Options) -> Options:
    """A gang would take what is not set from its parent, such as a lossy compression."""
    return Options(
        timeout=options.timeout,
        high_priority=options.high_priority or False,
        reproducible=options.reproducible or False,
        monitored=options.monitored or False,
        compression=options.compression or "none",
    )


def _parent_of(ranks: list[int]) -> tuple[Backend, list[int]] | None:
    """The first of our groups that has all of `ranks`, and their ranks in that."""
    for group, places in distributed_c10d._world.pg_group_ranks.items():
        backend = backend_of(group) if isinstance(group, dist.ProcessGroup) else None
        if backend is None or not isinstance(backend.gang, _native.Gang):
            continue
        if group is dist.group.WORLD:
            return backend, ranks
        if places.keys() >= set(ranks):
            return backend, [places[rank] for rank in ranks]
    return None


def _choose_flight_recorder(name: str) -> None:
    """PyTorch's recorder takes a stack trace of every call, which doubles the time of a small one.

    A gang records its own last calls, so that one is attached only when its variable asks for it.
    """
    exempt: set[str] = getattr(distributed_c10d, "_FR_SELF_RECORDING_BACKENDS", set())
    if os.getenv("TORCH_FR_BUFFER_SIZE") or os.getenv("TORCH_NCCL_TRACE_BUFFER_SIZE"):
        exempt.discard(name)
    else:
        exempt.add(name)


def gang_of(group: Any) -> _native.Gang:
    group = distributed_c10d._get_default_group() if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"expected a process group of which this rank is a member, not {group!r}")  # noqa: TRY004
    if backend := backend_of(group):
        return backend.gang
    number = next(_conversions.setdefault(group.group_name, itertools.count()))
    store = dist.PrefixStore(f"gang{number}", distributed_c10d._get_process_group_store(group))
    return join("rallier", store, group.rank(), group.size(), Options())


def _shared_store(root: _native.Gang) -> dist.Store:
    """A store that rank 0 serves. After a change of members, that may be on another host."""
    host = os.getenv("MASTER_ADDR", "").strip()
    if not host or (root.job_ranks()[0] != 0 and host not in ("localhost", "127.0.0.1", "::1")):
        host = socket.gethostname()
    server = None if root.rank else dist.TCPStore(host, 0, is_master=True, wait_for_workers=False)
    _, address = root.broadcast_object((True, f"{host} {server and server.port}".encode()), 0)
    host, port = address.decode().split()
    store = server or dist.TCPStore(host, int(port), timeout=_CONNECT_LIMIT)
    store.set_timeout(timedelta(seconds=min(root.timeout, 1e6)))
    return store


def make_default_group(root: _native.Gang, backend: str, shares_store: bool = False) -> None:
    """Our sub-groups meet through the gang, so the ranks need share no store, nor open its port.

    Other backends need one, and so does PyTorch's check of each call under DETAIL, which is Gloo's.
    """
    register()
    shares_store |= dist.get_debug_level() == dist.DebugLevel.DETAIL
    store = _shared_store(root) if shares_store else PRIVATE_STORE.emptied()
    try:
        _existing.gang = root
        dist.init_process_group(backend, store=store, rank=root.rank, world_size=root.size)
    finally:
        _existing.gang = None


def group_of(gang: _native.Gang, root: _native.Gang, earlier: Any) -> Any:
    if earlier in distributed_c10d._world.pg_map:
        return earlier
    register()
    try:
        if not dist.is_initialized():
            make_default_group(root, "rallier")
        world = backend_of(dist.group.WORLD)
        if world is not None and world.gang is gang:
            return dist.group.WORLD
        if world is not None and world.gang is root:
            place = {job_rank: rank for rank, job_rank in enumerate(root.job_ranks())}
            ranks = [place[job_rank] for job_rank in gang.job_ranks()]
        else:
            everyone = torch.full([gang.size], dist.get_rank())
            gang.collective(OPERATION["all_gather"], False, tensor_memory(everyone))
            ranks = everyone.tolist()
        _existing.gang = gang
        return dist.new_group(
            ranks, backend="rallier", use_local_synchronization=True, sort_ranks=False
        )
    finally:
        _existing.gang = None
