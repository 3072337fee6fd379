"""Calls a function again after every change of members."""

from __future__ import annotations

import functools
import logging
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar, overload

from .._errors import GangError
from .._gang import Gang
from ._snapshot import Snapshot
from ._state import State
from ._things import find

if TYPE_CHECKING:
    from ._groups import Groups

T = TypeVar("T")
P = ParamSpec("P")
Function = Callable[Concatenate[State, P], T]

# Failures that cost no rank, such as a reset link, are retried this often between two commits.
_RETRIES = 3
# What a rank has in place of a commit's number.
_FIRST_STATE, _NOTHING = -1, -2

_log = logging.getLogger("rallier.elastic")


class _Grown(BaseException):
    """Ends the function. It is no `Exception`, so that the program's handlers let it through."""


@overload
def run(function: Function[P, T], /) -> Function[P, T]: ...
@overload
def run(
    backend: str | None = None, **options: Any
) -> Callable[[Function[P, T]], Function[P, T]]: ...
def run(backend: Any = None, **options: Any) -> Any:
    """Decorates a function of a `State`, so that it goes on when ranks are lost or added.

    The call joins the job, with the `options` of `Gang.from_env`. If PyTorch has been imported, or
    a `backend` is named, it makes the default process group, by default on "rallier". After every
    change of members it restores the state and calls the function again, and in the end it returns
    the function's result. An exception that is no failure of communication ends this rank's part.
    """
    if callable(backend):
        return run()(backend)

    def decorate(function: Function[P, T]) -> Function[P, T]:
        @functools.wraps(function)
        def elastic(state: State, /, *args: P.args, **kwargs: P.kwargs) -> T:
            if not isinstance(state, State):
                raise TypeError(f"the first argument must be a State, not a {type(state).__name__}")
            result: T = Run(state, backend, options).until_done(
                lambda: function(state, *args, **kwargs)
            )
            return result

        return elastic

    return decorate


class Run:
    """One rank's part in one call of an elastic function."""

    # Why this process cannot join its job's rendezvous again.
    refusal: str | None = None

    def __init__(self, state: State, backend: str | None, options: dict[str, Any]) -> None:
        if Run.refusal:
            raise RuntimeError(f"{Run.refusal}: do all the job's work in one elastic function")
        self.state, self.first = state, find(vars(state))
        self.groups: Groups | None = None
        # Imported before joining, so that the members do not wait for that.
        if backend is not None or "torch" in sys.modules:
            from ._groups import Groups as TorchGroups

            self.groups = TorchGroups(backend or "rallier")
        self.gang = Gang.from_env(**options)
        self.grown: Gang | None = None
        self.is_newcomer = self.has_changed = self.gang.rank in self.gang.newcomers
        # The last commit, and while it is not known that all have reached that, the one before.
        self.snapshots: list[Snapshot] = []
        self.result: list[Any] = []
        self.retries = 0

    def until_done(self, function: Callable[[], Any]) -> Any:
        self.state._run, Run.refusal = self, "an elastic function is running already"
        try:
            while not self.attempt(function):
                self.has_changed = True
            return self.result[0]
        except BaseException as error:
            self.gang.abort(repr(error))
            raise
        finally:
            self.state._run = None
            Run.refusal = "this job's members have changed" if self.has_changed else None
            self.release(has_failed=not self.result)
            for gang in filter(None, [self.gang, self.grown]):
                gang._native.leave()

    def attempt(self, function: Callable[[], Any]) -> bool:
        """False if the members have changed, and the function has to run again."""
        try:
            if not self.synchronise():
                if self.groups:
                    self.groups.make(self.gang)
                self.result = [function()]
                if self.grown:
                    raise _Grown
            # No rank leaves while another may still need it to recover.
            self.gang.close()
            return True
        except _Grown:
            self.release(has_failed=False)
        except Exception as error:
            if not self.is_failure(error):
                raise
            self.recover(error)
        if self.grown:
            old, self.gang, self.grown = self.gang, self.grown, None
            old._native.leave()
        return False

    def is_failure(self, error: Exception) -> bool:
        # From a future, as in DDP's backward pass, PyTorch passes on only the text.
        if isinstance(error, RuntimeError) and GangError.__name__ in f"{type(error)} {error}":
            return True
        return self.groups is not None and self.groups.explains(error, self.gang)

    def recover(self, error: Exception) -> None:
        self.release(has_failed=True)
        if self.grown:
            return
        self.grown = self.gang.shrink()
        self.retries = self.retries + 1 if self.grown.size == self.gang.size else 0
        if self.retries > _RETRIES:
            raise error
        if self.grown.rank == 0:
            first_line = str(error).partition("\n")[0]
            _log.warning("going on with %d ranks after: %s", self.grown.size, first_line)

    def release(self, has_failed: bool) -> None:
        """Ends the groups and gangs that were made from this one, in which others may wait."""
        if has_failed:
            for gang in list(self.gang._descendants):
                gang.abort("the job's members are changing")
        if self.groups:
            self.groups.end(has_failed)

    def synchronise(self) -> bool:
        """Brings every rank to the last commit that all have. True if all have finished instead."""
        gang, things = self.gang, vars(self.state)
        none = _NOTHING if self.is_newcomer else _FIRST_STATE
        own = self.snapshots[-1].number if self.snapshots else none
        numbers, finished = zip(*gang.all_gather_objects((own, bool(self.result))), strict=True)
        if all(finished):
            return True
        if max(numbers) == _NOTHING:
            raise RuntimeError("every rank that had the state was lost before it could pass it on")
        self.result = []
        target = min((number for number in numbers if number >= 0), default=0)
        # A rank that has the state comes before one that has only its own first one.
        source = max(range(gang.size), key=lambda rank: min(numbers[rank], 0))
        self.snapshots = [each for each in self.snapshots if each.number == target]
        is_current = gang.rank == source and own == _FIRST_STATE
        if is_current:
            self.snapshots = [Snapshot.of(things, self.first, target)]
        needy = [rank for rank, number in enumerate(numbers) if number < 0 and rank != source]
        if needy and (part := gang.create_gang([source, *needy])):
            if part.rank == 0:
                self.snapshots[0].send(part)
            else:
                self.snapshots = [Snapshot.receive(part)]
            part.close()
        if not is_current:
            self.snapshots[0].put_into(things, self.first)
        # After this, no rank holds a later commit whose number would be used again.
        gang.barrier()
        return False

    def commit(self) -> None:
        if not self.grown:
            snapshot = Snapshot.of(vars(self.state), self.first, self.snapshots[-1].number + 1)
            if self.groups:
                self.groups.check_results(self.gang)
            self.snapshots.append(snapshot)
            # It returns only once every rank has come this far.
            self.grown = self.gang.grow()
            self.snapshots, self.retries = [snapshot], 0
        if self.grown:
            raise _Grown
