"""What a program keeps across changes of members."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .._gang import Gang

if TYPE_CHECKING:
    from ._run import Run


class State:
    """The things that must survive, as attributes: ``State(model=model, step=0).step``.

    Every rank starts from those of rank 0. They are restored in place if they have a `state_dict`,
    or are tensors, arrays, random generators, or lists and dicts of those. Any other is pickled,
    and its attribute replaced. Gradients are cleared.
    """

    __slots__ = ("__dict__", "_run")

    def __init__(self, **things: Any) -> None:
        if taken := [name for name in things if hasattr(State, name)]:
            raise ValueError(f"State has its own {taken[0]!r}: give that thing another name")
        self._run: Run | None = None
        vars(self).update(things)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...

    def _running(self) -> Run:
        if self._run is None:
            raise RuntimeError("this works only inside a function that rallier.elastic.run calls")
        return self._run

    @property
    def gang(self) -> Gang:
        """The present members. It is another gang in each call of the function."""
        return self._running().gang

    def commit(self) -> None:
        """Marks a point to return to, and lets newcomers in. Every rank calls it, between steps.

        It copies the state. If the members change, it does not return: the function starts again.
        """
        self._running().commit()
