"""Makes the backend of a process group, and converts between groups and gangs."""

import dataclasses
import itertools
import os
import socket
import threading
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from .. import _native
from .._arrays import OPERATION, tensor_memory
from .._options import Options
from . import register
from .backend import Backend, backend_of, join, with_timeout

# While PyTorch makes a group for a gang that exists, this holds the gang.
_existing = threading.local()
_conversions: dict[str, "itertools.count[int]"] = {}


def create(name: str, given: Any, pg_options: object) -> Backend:
    if given.enable_reconfigure:
        raise ValueError("rallier cannot reconfigure a group: make a new one")
    options = with_timeout(pg_options, given.timeout)
    world = backend_of(dist.group.WORLD)
    if gang := getattr(_existing, "gang", None):
        backend = Backend(name, gang, False, Options(), owns_gang=False)
    elif world is not None and not world.has_store:
        ranks = given.global_ranks_in_group
        gang = world.gang.create_gang_among(ranks, dataclasses.astuple(options))
        backend = Backend(name, gang, False, options)
    else:
        gang = join(name, given.store, given.group_rank, given.group_size, options)
        backend = Backend(name, gang, True, options)
    backend.options.global_ranks_in_group = given.global_ranks_in_group
    backend.options.group_name = given.group_id
    _choose_flight_recorder(name)
    return backend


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


def _store_for(root: _native.Gang) -> dist.Store:
    """Sub-groups meet through the gang, so the ranks need share no store, and open no port for one.

    The exception is PyTorch's check of each call under DETAIL, which runs on Gloo.
    """
    if dist.get_debug_level() != dist.DebugLevel.DETAIL:
        return dist.HashStore()
    host = os.getenv("MASTER_ADDR") or socket.gethostname()
    server = None if root.rank else dist.TCPStore(host, 0, is_master=True, wait_for_workers=False)
    _, address = root.broadcast_object((True, f"{host} {server and server.port}".encode()), 0)
    host, port = address.decode().split()
    return server or dist.TCPStore(host, int(port))


def group_of(gang: _native.Gang, root: _native.Gang, earlier: Any) -> Any:
    if earlier in distributed_c10d._world.pg_map:
        return earlier
    register()
    try:
        if not dist.is_initialized():
            _existing.gang, store = root, _store_for(root)
            dist.init_process_group("rallier", store=store, rank=root.rank, world_size=root.size)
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
