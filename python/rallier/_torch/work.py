"""The `Work` of a call."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
from torch.distributed import Work as TorchWork
from torch.distributed import distributed_c10d

from .. import _native
from .._errors import GangError
from .futures import Resolver


class _Search(threading.local):
    """While this holds a list, `Work.get_future` only puts its work there."""

    found: list["Work"] | None = None


_search = _Search()


class Work(TorchWork):
    """Calls that go on by themselves, and the tensors that they fill."""

    def __init__(self, handles: Sequence[_native.Handle | None], result: Sequence[Any]) -> None:
        super().__init__()
        self._handles = [handle for handle in handles if handle]
        self._result = result
        self._source = -1
        self._future: Any = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else 0
        try:
            for handle in self._handles:
                if received := handle.wait(seconds if seconds > 0 else None):
                    self._source = received[0]
        except TimeoutError:
            message = f"wait: the call did not finish in {seconds} s, and goes on"
            raise GangError(message, "Timeout", "wait") from None
        except BaseException as error:
            # `dist.send` and `dist.recv` keep their work to themselves, so nobody can wait again.
            # A receive that stayed posted would take the next message, and a send would still go.
            caller = sys._getframe().f_back
            is_blocking = caller is not None and caller.f_globals is vars(distributed_c10d)
            if is_blocking or isinstance(error, KeyboardInterrupt):
                for handle in self._handles:
                    handle.cancel()
                if isinstance(error, GangError) and self.is_success():
                    return True  # The message came just in time.
            raise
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
        return list(self._result)

    def synchronize(self) -> None:
        self.wait()

    def source_rank(self) -> int:
        self.wait()
        return self._source

    _source_rank = source_rank

    def get_future(self) -> Any:
        if _search.found is not None:
            _search.found.append(self)
            return torch.futures.Future()
        if self._future is None and self._is_for_fp16_hook(sys._getframe().f_back):
            # Python can make a future of a C++ list of tensors only when it has the list already.
            self._future = torch._C.fork(self.result)
        if self._future is None:
            promise: Any = torch.futures.Future()
            # To C++, a future that was given an exception holds a value, and DDP crashes on it.
            self._future = promise.then(torch.futures.Future.value)
            if self.is_completed():
                self._resolve(promise)
            else:
                Resolver.watch(self, promise)
        return self._future

    def _is_for_fp16_hook(self, caller: FrameType | None) -> bool:
        """Whether C++ asks, for float16. DDP's built-in compression takes no Python object."""
        is_float16 = len(self._result) == 1 and self._result[0].dtype is torch.float16
        return is_float16 and (caller is None or "get_future" not in caller.f_code.co_names)

    def _resolve(self, promise: Any) -> None:
        try:
            result = self.result()
        except (GangError, ValueError) as error:
            promise.set_exception(error)
        else:
            promise.set_result(result)


def _inside(wrapper: Any) -> Work | None:
    """Our work in PyTorch's wrapper, found through a method that every version passes on."""
    found = _search.found = []
    try:
        # Other backends may have no future to give.
        with contextlib.suppress(Exception):
            TorchWork.get_future(wrapper)
    finally:
        _search.found = None
    return found[0] if found else None


def _forwarded(name: str) -> Callable[[Any], Any]:
    original = getattr(TorchWork, name)

    @functools.wraps(original)
    def method(wrapper: Any) -> Any:
        work = _inside(wrapper) if type(wrapper) is TorchWork else None
        return original(wrapper) if work is None else getattr(work, name)()

    return method


@functools.cache
def complete_the_wrapper() -> None:
    """PyTorch hands out a wrapper of each `Work`, which answers some methods by itself.

    It would call every failure a success. In 2.14 it would also never be complete, and a receive
    from any rank would have no source.
    """
    names = ["is_success", "exception"]
    if not TorchWork.is_completed(Work([], [])):
        names += ["is_completed", "result", "synchronize", "source_rank", "_source_rank"]
    for name in names:
        setattr(TorchWork, name, _forwarded(name))
