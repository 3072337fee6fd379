"""Calls that go on by themselves."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar, cast

from . import _native

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Received:
    """What a receive got. `len` counts the array's own elements, or the bytes of a pickle."""

    source: int
    tag: int
    len: int


class Pending(Generic[T]):
    """An asynchronous call, which goes on by itself. Leave its arrays alone until it is done.

    Under asyncio, await it in place of `wait`. Cancelling that task calls `cancel`.
    """

    def __init__(
        self, handle: _native.Handle, result: Callable[[int, int], T] | None = None
    ) -> None:
        """`result` makes a receive's result from its source and its length."""
        self._handle, self._result, self._is_cancelled = handle, result, False

    def done(self) -> bool:
        """Whether it has finished, failed or been cancelled."""
        return self._handle.done()

    def wait(self, timeout: float | None = None) -> T:
        """Raises the call's error. After a `TimeoutError` the call still goes on."""
        received = self._handle.wait(timeout)
        return cast(T, received and self._result and self._result(*received))

    def cancel(self) -> bool:
        """Withdraws a receive, so that its message goes to the next. `wait` then raises.

        It returns False, and changes nothing, for a receive that has taken its message or a part
        of it, and for any other call.
        """
        self._is_cancelled |= self._handle.withdraw()
        return self._is_cancelled

    def __await__(self) -> Generator[Any, None, T]:
        return self._finish().__await__()

    async def _finish(self) -> T:
        import asyncio  # It takes longer to import than this whole package.

        loop = asyncio.get_running_loop()
        if not self.done():
            finished, began, waited = _Watcher.watch(loop, self._handle), loop.time(), 0.0
            try:
                while not self.done():
                    await asyncio.wait([finished], timeout=self._handle.time_left(waited))
                    waited = loop.time() - began
            except asyncio.CancelledError:
                self.cancel()
                raise
            finally:
                finished.cancel()
        return self.wait()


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
