"""The `Work` of a call, and the threads that resolve its future."""

import atexit
import itertools
import math
import os
import signal
import threading
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch.distributed import Work as TorchWork

from .. import _native
from .._errors import GangError

# How often the threads look for Ctrl-C, and how long a callback may hold up other futures.
_PATIENCE = 0.1


class Work(TorchWork):
    """Calls that go on by themselves, and the tensors that they fill."""

    def __init__(self, handles: Sequence[_native.Handle | None], result: list[Any]) -> None:
        super().__init__()
        self._handles = [handle for handle in handles if handle]
        self._result = result
        self._source = -1
        self._future: Any = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else 0
        for handle in self._handles:
            try:
                received = handle.wait(seconds if seconds > 0 else None)
            except TimeoutError:
                message = f"wait: the call did not finish in {seconds} s, and goes on"
                raise GangError(message, "Timeout", "wait") from None
            except KeyboardInterrupt:
                # Otherwise an abandoned receive would take the next message.
                for each in self._handles:
                    each.cancel()
                raise
            if received:
                self._source = received[0]
        return True

    def is_completed(self) -> bool:
        return all(handle.done() for handle in self._handles)

    def exception(self) -> Exception | None:
        try:
            if self.is_completed():
                self.wait()
        except (GangError, ValueError) as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Any]:
        self.wait()
        return self._result

    def synchronize(self) -> None:
        self.wait()

    def _source_rank(self) -> int:
        self.wait()
        return self._source

    source_rank = _source_rank

    def get_future(self) -> Any:
        if self._future is None:
            promise: Any = torch.futures.Future()
            # To C++, a future that was given an exception holds a value, and DDP crashes on it.
            self._future = promise.then(torch.futures.Future.value)
            if self.is_completed():
                self._resolve(promise)
            else:
                _Resolver.watch(self, promise)
        return self._future

    def _resolve(self, promise: Any) -> None:
        try:
            result = self.result()
        except (GangError, ValueError) as error:
            promise.set_exception(error)
        else:
            promise.set_result(result)


# What synchronous calls return.
DONE = Work([], [])


class _Resolver(threading.Thread):
    """Resolves futures in the order in which their calls end, which runs their callbacks.

    A callback may wait for another future, so there is always a spare thread.
    """

    tokens = itertools.count(1)
    # By token: the work, its promise, and the interrupts that came before it.
    watched: dict[int, tuple[Work, Any, int]] = {}  # noqa: RUF012
    threads: list["_Resolver"] = []  # noqa: RUF012
    is_stopping = False

    @classmethod
    def watch(cls, work: Work, promise: Any) -> None:
        if not cls.threads:
            atexit.register(cls.stop, os.getpid())
            cls().start()
        token = next(cls.tokens)
        cls.watched[token] = (work, promise, _native.count_interrupts())
        work._handles[-1].announce(token)
        if isinstance(caller := threading.current_thread(), _Resolver):
            # This callback is likely to wait for the future, so a spare takes over at once.
            caller.busy_since = -math.inf
            for thread in cls.threads:
                thread.nudge.set()

    @classmethod
    def stop(cls, owner: int) -> None:
        # A thread that is inside PyTorch when the interpreter ends aborts the process.
        if os.getpid() == owner:
            _native.stop_announcing()
            cls.is_stopping = True
            deadline = time.monotonic() + 5
            for thread in cls.threads:
                thread.nudge.set()
                thread.join(max(0, deadline - time.monotonic()))

    def __init__(self) -> None:
        super().__init__(name="rallier-futures", daemon=True)
        self.ahead = list(self.threads)
        # When it began the callbacks that it is running.
        self.busy_since: float | None = None
        self.nudge = threading.Event()
        self.threads.append(self)

    def is_held_up(self) -> bool:
        since = self.busy_since
        return since is not None and time.monotonic() - since > _PATIENCE

    def run(self) -> None:
        while not self.is_stopping:
            if not all(thread.is_held_up() for thread in self.ahead):
                self.nudge.wait(_PATIENCE)
                self.nudge.clear()
            elif token := _native.next_announcement(_PATIENCE):
                self.resolve(token)
            elif self.watched:
                self.heed_interrupts()

    def resolve(self, token: int) -> None:
        if not (watched := self.watched.get(token)):
            return
        work, promise, _ = watched
        unfinished = [handle for handle in work._handles if not handle.done()]
        if unfinished:
            return unfinished[-1].announce(token)
        if self.threads[-1] is self:
            _Resolver().start()
        if self.watched.pop(token, None) is not None:
            self.busy_since = time.monotonic()
            work._resolve(promise)
            self.busy_since = None

    def heed_interrupts(self) -> None:
        """PyTorch waits for futures where no signal handler runs, so Ctrl-C has to fail them."""
        if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            return
        interrupts = _native.count_interrupts()
        for token, (_, promise, before) in list(self.watched.items()):
            if before < interrupts and self.watched.pop(token, None) is not None:
                promise.set_exception(GangError("the wait was interrupted", "Cancelled", "wait"))
