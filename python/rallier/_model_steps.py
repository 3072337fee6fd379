"""Where a client's training step ends, when it may take a step of each of several optimizers."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class ModelSteps:
    """A step ends when every model of the last one has stepped, or just before one steps again."""

    def __init__(self, end_step: Callable[[], None]) -> None:
        self._end_step = weakref.WeakMethod(end_step)
        self._expected: weakref.WeakSet[object] = weakref.WeakSet()
        self._stepped: weakref.WeakSet[object] = weakref.WeakSet()
        self._is_open = self._is_left_to_program = False

    def add(self, model: object) -> None:
        self._end()
        self._expected.add(model)

    def leave_to_program(self) -> None:
        """The program has ended a step itself. If it has models, it is to end them all."""
        self._is_left_to_program |= bool(self._expected)
        self._is_open = False

    def end_open_step(self) -> None:
        if self._is_open:
            self._end()

    @contextmanager
    def step_of(self, model: object) -> Iterator[None]:
        if self._is_left_to_program:
            yield
            return
        if model in self._stepped:
            self._expected = weakref.WeakSet(self._stepped)
            self._end()
        # A model that comes back just after a step has ended belongs to the end of such steps.
        is_late = not self._is_open and model not in self._expected
        yield
        self._expected.add(model)
        self._stepped.add(model)
        self._is_open = True
        if is_late or len(self._stepped) == len(self._expected):
            self._end()

    def _end(self) -> None:
        if end_step := self._end_step():
            end_step()
        self._stepped.clear()
        self._is_open = False
