"""The threads that resolve the futures of calls."""

import atexit
import itertools
import math
import os
import signal
import threading
import time
from typing import TYPE_CHECKING, Any

from .. import _native
from .._errors import GangError

if TYPE_CHECKING:
    from .work import Work

# How often the threads look for Ctrl-C, and how long a callback may hold up other futures.
_INTERVAL = 0.1


class Resolver(threading.Thread):
    """Resolves futures in the order in which their calls end, which runs their callbacks.

    A callback may wait for another future, so there is always a spare thread.
    """

    tokens = itertools.count(1)
    # By token: the work, its promise, and the interrupts that came before it.
    watched: dict[int, tuple["Work", Any, int]] = {}  # noqa: RUF012
    threads: list["Resolver"] = []  # noqa: RUF012
    is_stopping = False

    @classmethod
    def watch(cls, work: "Work", promise: Any) -> None:
        if not cls.threads:
            atexit.register(cls.stop, os.getpid())
            cls().start()
        token = next(cls.tokens)
        cls.watched[token] = (work, promise, _native.count_interrupts())
        work._handles[-1].report_as(token)
        if isinstance(caller := threading.current_thread(), Resolver):
            # This callback is likely to wait for the future, so a spare takes over at once.
            caller.busy_since = -math.inf
            for thread in cls.threads:
                thread.wake_up.set()

    @classmethod
    def stop(cls, owner: int) -> None:
        # A thread that is inside PyTorch when the interpreter ends aborts the process.
        if os.getpid() == owner:
            _native.stop_reporting()
            cls.is_stopping = True
            deadline = time.monotonic() + 5
            for thread in cls.threads:
                thread.wake_up.set()
                thread.join(max(0, deadline - time.monotonic()))

    def __init__(self) -> None:
        super().__init__(name="rallier-futures", daemon=True)
        self.earlier = list(self.threads)
        # When it began the callbacks that it is running.
        self.busy_since: float | None = None
        self.wake_up = threading.Event()
        self.threads.append(self)

    def is_blocked(self) -> bool:
        since = self.busy_since
        return since is not None and time.monotonic() - since > _INTERVAL

    def run(self) -> None:
        while not self.is_stopping:
            if not all(thread.is_blocked() for thread in self.earlier):
                self.wake_up.wait(_INTERVAL)
                self.wake_up.clear()
            elif token := _native.next_finished(_INTERVAL):
                self.resolve(token)
            elif self.watched:
                self.fail_interrupted()

    def resolve(self, token: int) -> None:
        if not (watched := self.watched.get(token)):
            return
        work, promise, _ = watched
        unfinished = [handle for handle in work._handles if not handle.done()]
        if unfinished:
            return unfinished[-1].report_as(token)
        if self.threads[-1] is self:
            Resolver().start()
        if self.watched.pop(token, None) is not None:
            self.busy_since = time.monotonic()
            work._resolve(promise)
            self.busy_since = None

    def fail_interrupted(self) -> None:
        """PyTorch waits for futures where no signal handler runs, so Ctrl-C has to fail them."""
        if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            return
        interrupts = _native.count_interrupts()
        for token, (_, promise, before) in list(self.watched.items()):
            if before < interrupts and self.watched.pop(token, None) is not None:
                promise.set_exception(GangError("the wait was interrupted", "Cancelled", "wait"))
