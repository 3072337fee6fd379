"""A gang as a c10d backend: its state, and the groups that are made from it.

What is not here or in `Calls`, PyTorch's base class refuses under this backend's name: coalescing
by device, windows, timing and hooks.
"""

import dataclasses
import functools
import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType

from .. import _exit, _native  # noqa: F401 - importing it registers its hook
from .._errors import GangError
from .._options import Options
from .._shared import zeros
from .calls import Calls
from .lazy_views import refuse_as_outputs
from .names import name_our_groups
from .shrinking import mend_shrunk_groups
from .work import complete_the_wrapper

# PyTorch's debugging wrapper keeps only the C++ half of a backend alive.
_wrapped: set["Backend"] = set()


# Before, PyTorch cannot call `allocate_tensor` in Python, and DDP fails if it is promised.
_CAN_ALLOCATE = torch.__version__ >= "2.16"


@functools.cache
def _offer_buckets_to_ddp() -> None:
    """DDP reads this variable for every backend, and those of accelerators would obey it too."""
    if _CAN_ALLOCATE and torch.accelerator.device_count() == 0:
        os.environ.setdefault("DDP_DISABLE_COMM_MEM", "0")


class _Table:
    """PyTorch's store, with a `get` that never waits."""

    def __init__(self, store: dist.Store) -> None:
        self.store = store

    def set(self, key: str, value: Any) -> None:
        self.store.set(key, value)

    def get(self, key: str) -> bytes | None:
        return self.store.get(key) if self.store.check([key]) else None


def join(name: str, store: Any, rank: int, size: int, options: Options) -> _native.Gang:
    """A rendezvous through `store`, in which only the group's members take part."""
    innermost = store
    while isinstance(innermost, dist.PrefixStore):
        innermost = innermost.underlying_store
    table = (_Table(store), getattr(innermost, "host", None))
    follows_gloo = name == "gloo" and not os.getenv("RALLIER_INTERFACE", "").strip()
    interfaces = os.getenv("GLOO_SOCKET_IFNAME") or None if follows_gloo else None
    return _native.Gang.join(
        dataclasses.astuple(options),
        rank=rank,
        size=size,
        store=table,
        interfaces=interfaces,
        newcomer=False,
    )


def with_timeout(given: object, timeout: timedelta) -> Options:
    """The options that a program gave, with PyTorch's timeout unless it has chosen another."""
    options = given if isinstance(given, Options) else Options()
    # PyTorch passes its default as if the program had asked for it.
    is_default = timeout == dist.constants.default_pg_timeout
    if options.timeout is not None or (is_default and os.getenv("RALLIER_TIMEOUT", "").strip()):
        return options
    return dataclasses.replace(options, timeout=timeout.total_seconds())


class Backend(Calls):
    """What ``init_process_group("rallier")`` and ``new_group`` put inside their process group."""

    supports_splitting = supports_shrinking = True
    # PyTorch 2.14 recurses for ever on any of these that is left out.
    supports_coalescing = supports_reconfigure = supports_time_estimate = supports_window = False

    def __init__(
        self,
        name: str,
        gang: _native.Gang,
        gang_options: Options,
        owns_gang: bool = True,
    ) -> None:
        super().__init__(gang)
        self._name, self._gang_options = name, gang_options
        self._owns_gang = owns_gang
        self._options = Calls.Options(name)
        self._options._timeout = timedelta(seconds=min(gang.timeout, 1e9))
        if dist.get_debug_level() == dist.DebugLevel.DETAIL:
            _wrapped.add(self)
        complete_the_wrapper()
        refuse_as_outputs(backend_of)
        name_our_groups(backend_of)
        _offer_buckets_to_ddp()

    def __repr__(self) -> str:
        return f"<rallier backend: rank {self.rank()} of {self.size()}>"

    def getBackendName(self) -> str:
        return self._name

    @property
    def options(self) -> Any:
        return self._options

    def supports_tensor_alloc(self, device: object) -> bool:
        return _CAN_ALLOCATE

    def allocate_tensor(self, size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """DDP's buckets and FSDP2's buffers, which the ranks of a host then need not copy."""
        if torch.device(device).type == "cpu":
            return zeros(size, dtype)
        return torch.empty(size, dtype=dtype, device=device)

    def set_timeout(self, timeout: timedelta) -> None:
        self.gang.timeout = timeout.total_seconds()
        self._options._timeout = timeout

    def _get_sequence_number_for_group(self) -> int:
        return self.gang.started_calls()

    def _wait_for_pending_works(self) -> None:
        self.gang.wait_for_earlier_calls()

    def get_error(self) -> Any:
        known = {None: ErrorType.SUCCESS, "Timeout": ErrorType.TIMEOUT}
        return known.get(self.gang.failure(), ErrorType.COMM_ERROR)

    def shutdown(self) -> None:
        _wrapped.discard(self)
        if self._owns_gang:
            self.gang.leave()

    def abort(self) -> None:
        self.gang.abort("the process group was aborted")
        self.shutdown()

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        """It always names every absent rank."""
        limit = opts.timeout.total_seconds()
        try:
            self.gang.monitored_barrier(limit if limit >= 0 else self.gang.timeout)
        except GangError as error:
            error.args = (f"{error} (in Gloo's words: {self._as_gloo_says(error, limit)})",)
            raise

    def _as_gloo_says(self, error: GangError, limit: float) -> str:
        """Programs look for these words."""
        rank, absent = self.rank(), [each for each in error.ranks if each != self.rank()]
        if limit == 0 or not absent:
            return f"Rank {rank} timed out in monitoredBarrier"
        if rank > 0:
            return (
                f"Rank {rank} successfully reached monitoredBarrier, but received errors while "
                "waiting for send/recv from rank 0"
            )
        subject = f"Rank{'s' * (len(absent) > 1)} {', '.join(map(str, absent))}"
        return f"{subject} failed to pass monitoredBarrier"

    def split(self, store: dist.Store, ranks: Sequence[int], opts: Any) -> "Backend | None":
        if self.rank() not in ranks:
            if torch.__version__ < "2.16":
                # It would crash on None.
                raise ValueError("before PyTorch 2.16, split_group needs every rank in some group")
            return None
        options = with_timeout(dataclasses.replace(self._gang_options, timeout=None), opts._timeout)
        return self.part(self._name, ranks, options)

    def part(self, name: str, ranks: Sequence[int], options: Options) -> "Backend":
        """That of a group of `ranks`, which alone call this. It needs no port and no store."""
        return Backend(name, self.gang.regroup(ranks, dataclasses.astuple(options)), options)

    def shrink(
        self, ranks_to_exclude: Sequence[int], flags: int = 0, opts: Any = None
    ) -> "Backend":
        """PyTorch itself then destroys or aborts this group, as `flags` say."""
        options = dataclasses.replace(self._gang_options, timeout=self.gang.timeout)
        if opts is not None:
            options = with_timeout(dataclasses.replace(options, timeout=None), opts._timeout)
        mend_shrunk_groups(Backend)
        excluded = set(ranks_to_exclude)
        ranks = [rank for rank in range(self.size()) if rank not in excluded]
        return self.part(self._name, ranks, options)

    def merge(self, store: dist.Store, opts: Any, rank: int, size: int) -> "Backend":
        options = with_timeout(dataclasses.replace(self._gang_options, timeout=None), opts._timeout)
        return Backend(self._name, join(self._name, store, rank, size, options), options)


def backend_of(group: Any) -> Backend | None:
    if group is None or (cpu := torch.device("cpu")) not in group._device_types:
        return None
    backend = group._get_backend(cpu)
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.
    backend = getattr(backend, "wrapped_pg", backend)
    return backend if isinstance(backend, Backend) else None
