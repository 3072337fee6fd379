"""PyTorch's default group, made anew for each set of members."""

import contextlib
import os
import sys
import threading
import time
import weakref
from typing import Any

import torch._dynamo  # noqa: F401 - DDP would import it while the members wait for a newcomer
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from .._errors import GangError
from .._gang import Gang
from .._torch import require_backend_support
from .._torch.backend import Backend
from .._torch.groups import make_default_group

# Another backend may meet a lost rank this many seconds before the gang hears of it.
_NEWS_LIMIT = 2
_INTERVAL = 0.02


class Groups:
    def __init__(self, backend: str) -> None:
        require_backend_support()
        if dist.is_initialized():
            raise RuntimeError("elastic.run makes the default group: remove init_process_group")
        self.backend = backend
        names = dist.BackendConfig(dist.Backend(backend)).get_device_backend_map().values()
        self.has_others = set(names) != {"rallier"}
        if "nccl" in names:
            # By default PyTorch ends the process at an error of NCCL's.
            os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")
        self.wrappers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.has_ended = threading.Event()
        self.undo = contextlib.ExitStack()

    def make(self, gang: Gang) -> None:
        self.undo.enter_context(register_module_module_registration_hook(self.note_wrapper))
        # Each `init_process_group` wraps it once more.
        self.undo.callback(setattr, sys, "excepthook", sys.excepthook)
        make_default_group(gang._native, self.backend, shares_store=self.has_others)
        if self.has_others:
            self.has_ended.clear()
            watcher = threading.Thread(target=self.watch, args=[gang], name="rallier-elastic")
            watcher.start()
            self.undo.callback(watcher.join)
            self.undo.callback(self.has_ended.set)

    def note_wrapper(self, module: Any, _name: str, _part: Any) -> None:
        if isinstance(module, DistributedDataParallel):
            self.wrappers.add(module)

    def watch(self, gang: Gang) -> None:
        """NCCL would wait for a lost rank until its timeout, unless it is aborted."""
        while not self.has_ended.wait(_INTERVAL):
            if gang._native.has_failed():
                for group in list(distributed_c10d._world.pg_map):
                    for backend in map(group._get_backend, group._device_types):
                        if not isinstance(backend, Backend):
                            backend.abort()
                return

    def check_results(self, gang: Gang) -> None:
        """A call that was aborted on a GPU may have ended with wrong numbers, and no error."""
        if self.has_others and gang._native.has_failed():
            raise GangError("commit: the gang has failed", "Cancelled", "commit")

    def explains(self, error: Exception, gang: Gang) -> bool:
        """Whether `error` is another backend's way to say that a rank was lost."""
        if not (self.has_others and isinstance(error, RuntimeError)):
            return False
        for _ in range(int(_NEWS_LIMIT / _INTERVAL)):
            if gang._native.has_failed():
                return True
            time.sleep(_INTERVAL)
        return isinstance(error, dist.DistError)

    def end(self, has_failed: bool) -> None:
        self.undo.close()
        # One that something still refers to would go on reducing the model's gradients.
        for wrapper in self.wrappers:
            if hasattr(wrapper, "reducer"):
                wrapper._remove_autograd_hooks()
        self.wrappers.clear()
        if dist.is_initialized() and has_failed:
            distributed_c10d._abort_process_group()
        elif dist.is_initialized():
            dist.destroy_process_group()
