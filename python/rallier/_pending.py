"""Calls that go on by themselves."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Coroutine, Generator
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, cast

from . import _native
from ._arrays import memory

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Received:
    """What a receive got. `len` counts the array's own elements, or the bytes of a pickle."""

    source: int
    tag: int
    len: int


class Pending(Coroutine[Any, Any, T]):
    """An asynchronous call, which goes on by itself. Leave its arrays alone until it is done.

    Under asyncio, await it in place of `wait`. If the task that awaits a receive is cancelled, the
    message goes to the next receive.
    """

    def __init__(
        self,
        handle: _native.Handle,
        result: Callable[[int, int], T] | None = None,
        array: Any = None,
    ) -> None:
        """`result` makes a receive's result from its source and its length. It fills `array`."""
        self._handle, self._result, self._is_cancelled = handle, result, False
        self._array = array
        self._of_task: dict[object, Coroutine[Any, Any, T]] = {}

    def done(self) -> bool:
        """Whether it has finished, failed or been cancelled."""
        return self._handle.done()

    def wait(self, timeout: float | None = None) -> T:
        """Raises the call's error. After a `TimeoutError` the call still goes on."""
        if self._is_cancelled:
            from concurrent.futures import CancelledError

            raise CancelledError("the receive was cancelled")
        received = self._handle.wait(timeout)
        return cast(T, received and self._result and self._result(*received))

    def cancel(self) -> bool:
        """Withdraws a receive, so that its message goes to the next.

        `wait` and `await` then raise `CancelledError`. It returns False, and changes nothing, for
        a receive that has taken its message or a part of it, and for any other call.
        """
        self._is_cancelled |= self._handle.withdraw()
        return self._is_cancelled

    def __await__(self) -> Generator[Any, None, T]:
        return self._finish().__await__()

    # It is a coroutine, because a task that is cancelled before its first step never calls
    # `__await__`. It does call `throw`.
    def send(self, value: Any, /) -> Any:
        return self._step(None)

    def throw(self, kind: Any, error: Any = None, traceback: Any = None, /) -> Any:
        return self._step(error or kind)

    def close(self) -> None:
        while self._of_task:
            self._of_task.popitem()[1].close()

    def _step(self, error: BaseException | None) -> Any:
        import asyncio  # It takes longer to import than this whole package.

        task = asyncio.current_task()
        if (steps := self._of_task.pop(task, None)) is None:
            steps, error = self._finish(error), None
        awaited = steps.send(None) if error is None else steps.throw(error)
        self._of_task[task] = steps
        return awaited

    async def _finish(self, thrown: BaseException | None = None) -> T:
        import asyncio

        try:
            if thrown is not None:
                raise thrown
            await self._until_done()
        except asyncio.CancelledError:
            if self._result and not self.cancel():
                # A long message cannot be stopped halfway.
                while not self.done():
                    with contextlib.suppress(asyncio.CancelledError):
                        await self._until_done()
                array = None if self._array is None else memory(self._array)
                self._is_cancelled |= self._handle.give_back(array)
            raise
        if self._is_cancelled:
            raise asyncio.CancelledError("the receive was cancelled")
        return self.wait()

    async def _until_done(self) -> None:
        import asyncio

        if self.done():
            return
        loop = asyncio.get_running_loop()
        finished, began, waited = _Watcher.watch(loop, self._handle), loop.time(), 0.0
        try:
            while not self.done():
                await asyncio.wait([finished], timeout=self._handle.time_left(waited))
                waited = loop.time() - began
        finally:
            finished.cancel()


class _Watcher:
    """Resolves one event loop's futures as their calls finish. It lives while it has some."""

    of_loop: ClassVar[dict[asyncio.AbstractEventLoop, _Watcher]] = {}
    tokens = itertools.count()

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop, self.notifier = loop, _native.Notifier()
        self.futures: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self.notifier.fileno(), self.resolve)

    @classmethod
    def watch(cls, loop: asyncio.AbstractEventLoop, handle: _native.Handle) -> asyncio.Future[None]:
        watcher = cls.of_loop[loop] = cls.of_loop.get(loop) or cls(loop)
        token = next(cls.tokens)
        future = watcher.futures[token] = loop.create_future()
        future.add_done_callback(lambda _: watcher.forget(token))
        watcher.notifier.watch(handle, token)
        return future

    def resolve(self) -> None:
        for token in self.notifier.take():
            if (future := self.futures.get(token)) and not future.done():
                future.set_result(None)

    def forget(self, token: int) -> None:
        del self.futures[token]
        if not self.futures:
            self.loop.remove_reader(self.notifier.fileno())
            del self.of_loop[self.loop]
