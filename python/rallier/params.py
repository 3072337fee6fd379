"""The parameter server's client. Start the program with ``rallier run --servers S -n C -- CMD``."""

import atexit
import builtins
import contextlib
import os
import sys
import traceback
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy

from . import _native
from ._arrays import memory, natural
from ._errors import GangError
from ._gang import Array, Gang
from ._model_steps import ModelSteps

if TYPE_CHECKING:
    from ._torch_params import (  # noqa: F401
        FederatedModel,
        KeyedEmbedding,
        TorchOptimizer,
        load_checkpoint,
    )

__all__ = [
    "Adagrad",
    "Adam",
    "AdamW",
    "Asynchronous",
    "Average",
    "Client",
    "Federated",
    "Sgd",
    "Status",
    "Synchronous",
    "connect",
]


@dataclass(frozen=True)
class Sgd:
    """As `torch.optim.SGD`."""

    lr: float
    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0
    _kind: ClassVar[str] = "sgd"


@dataclass(frozen=True)
class Adam:
    """As `torch.optim.Adam`."""

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    _kind: ClassVar[str] = "adam"


@dataclass(frozen=True)
class AdamW(Adam):
    """As `torch.optim.AdamW`."""

    weight_decay: float = 0.01
    _kind: ClassVar[str] = "adamw"


@dataclass(frozen=True)
class Adagrad:
    """As `torch.optim.Adagrad`."""

    lr: float = 1e-2
    lr_decay: float = 0.0
    weight_decay: float = 0.0
    eps: float = 1e-10
    _kind: ClassVar[str] = "adagrad"


@dataclass(frozen=True)
class Average:
    """In place of an optimizer: the mean of a round's pushes replaces the weight."""

    _kind: ClassVar[str] = "average"


@dataclass(frozen=True, kw_only=True)
class Synchronous:
    """The mean of `quota` pushes makes one step. With `shrink`, dead clients are left out."""

    quota: int | None = None
    shrink: bool = False
    _kind: ClassVar[str] = "synchronous"


@dataclass(frozen=True, kw_only=True)
class Asynchronous:
    """Each push makes a step. No client gets more than `max_lead` pushes ahead of the slowest."""

    max_lead: int | None = None
    _kind: ClassVar[str] = "asynchronous"


@dataclass(frozen=True, kw_only=True)
class Federated:
    """Clients push models, which are averaged by sample count. It takes no optimizer."""

    quorum: int | None = None
    deadline: float | None = None
    shrink: bool = False
    _kind: ClassVar[str] = "federated"


@dataclass(frozen=True)
class Status:
    """Where a weight's training stands."""

    round: int
    steps: int
    pushes: int
    waiting_for: list[int]
    dead: list[int]
    rows: int = 0


Optimizer = Sgd | Adam | Adagrad | Average | None
Mode = Synchronous | Asynchronous | Federated | None


class _Layout(NamedTuple):
    shape: list[int]
    # NumPy's names for the weight's type, as near as it has it, and for its optimizer's.
    dtype: str
    master: str
    is_keyed: bool


_DTYPES = {
    "f16": ("float16", "float32"),
    "bf16": ("float32", "float32"),
    "f32": ("float32", "float32"),
    "f64": ("float64", "float64"),
    "i64": ("int64", "int64"),
}


class _Steps:
    """Whether a client that was cut short, perhaps between two pushes, has pushed whole steps.

    Without `end_step`, a step is taken to end when one of its weights is pushed again.
    """

    def __init__(self) -> None:
        self.declared = self.in_doubt = False
        self._last: list[set[str]] = []
        self._open: list[set[str]] = []
        self._pushed: set[str] = set()

    def note_call(self, names: set[str]) -> None:
        self.in_doubt &= not names
        if not names.isdisjoint(self._pushed):
            self._last, self._open, self._pushed = self._open, [], set()
        if names:
            self._open.append(names)
            self._pushed |= names

    def look_whole(self) -> bool:
        if self.declared or self.in_doubt:
            # The servers follow declared steps themselves.
            return self.declared
        if len(self._last) == len(self._open) == 1:
            return True
        return bool(self._last) and all(names <= self._pushed for names in self._last)


class Client:
    """Pushes to and pulls from the servers of its job, one call at a time.

    Weights are floats of 16 to 64 bits, or int64. A refused call is a `ValueError`, and changes
    nothing.

    Attributes:
        gang: The gang of all clients. A newcomer's has its rank and their number, and makes no calls.
        is_newcomer: Whether this client joined a job that was running.
        servers: The number of servers.
    """

    def __init__(self) -> None:
        self._native = _native.Client()
        clients, self.servers = self._native.place()
        self.gang, self.is_newcomer = Gang(clients), self._native.is_newcomer()
        self._layouts: dict[str, _Layout] = {}
        self._model_weights: builtins.set[str] = set()
        self._steps = _Steps()
        self._model_steps = ModelSteps(self._end_step)
        self._failed = False
        atexit.register(self._close_at_exit, os.getpid())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        self._failed = _is_failure(error)
        if not self._failed:
            self._close(error)

    def set_timeout(self, seconds: float) -> None:
        """Sets how long a call waits for other clients."""
        self._native.set_timeout(seconds)

    def init(
        self,
        name: str,
        values: Array,
        optimizer: Optimizer = None,
        mode: Mode = None,
        *,
        table: bool = False,
    ) -> int:
        """Makes a weight, unless it exists, and returns the number of rounds that it has had.

        With `table`, it is an embedding table, which takes pushes by row.
        """
        shape = list(numpy.shape(values))
        return self._native.init(name, shape, memory(values), table, *_rule(optimizer, mode))

    def init_table(
        self,
        name: str,
        shape: tuple[int | None, int],
        optimizer: Optimizer = None,
        mode: Mode = None,
        *,
        dtype: Any = numpy.float32,
        bound: float = 0.0,
        seed: int = 0,
    ) -> int:
        """`init` for an embedding table, whose values start uniform within ±`bound`.

        With None for its number of rows, it is a keyed table, which has a row for every 64-bit id.
        """
        if seed and not bound:
            raise ValueError("a seed needs a bound: without one, the table starts as zeros")
        rows, width = shape
        sizes = rows and natural(rows, "a dimension"), natural(width, "a dimension")
        uniform = (bound, natural(seed, "the seed")) if bound else None
        named = str(dtype).removeprefix("torch.")
        if named != "bfloat16" and named == str(dtype):
            named = numpy.dtype(dtype).name
        return self._native.init_table(name, sizes, named, uniform, *_rule(optimizer, mode))

    def push(
        self,
        name: str,
        gradient: Array,
        *,
        samples: int | None = None,
        lr: float | None = None,
        round: int | None = None,
    ) -> None:
        """Pushes a gradient, or a federated model. A retry with the same `round` counts once."""
        self.push_pull({name: gradient}, (), samples=samples, lr=lr, round=round)

    def pull(self, name: str, out: Array = None) -> Array:
        """Waits for the round that this client pushed to, and returns `out` or a NumPy array."""
        return self.push_pull({}, {name: out})[name]

    def push_pull(
        self,
        gradients: Mapping[str, Array],
        pulls: Mapping[str, Array] | Iterable[str] | None = None,
        *,
        samples: int | None = None,
        lr: float | None = None,
        round: int | None = None,
    ) -> dict[str, Array]:
        """Pushes all of `gradients` or none, then pulls `pulls`: by default, the same weights.

        A mapping gives the array to fill for each name. A gradient of None takes part in the
        round with no values.
        """
        if not gradients and (samples, lr, round) != (None, None, None):
            raise ValueError("samples, lr and round belong to a push, and this call pushes nothing")
        if not isinstance(pulls, Mapping):
            pulls = dict.fromkeys(gradients if pulls is None else pulls)
        outs = {name: self._empty(name) if out is None else out for name, out in pulls.items()}
        pushes = [(name, None, array, lr) for name, array in gradients.items()]
        self._exchange(
            pushes, [(name, None, out, None) for name, out in outs.items()], samples, round
        )
        return outs

    def push_rows(
        self,
        name: str,
        ids: Array,
        gradient: Array,
        *,
        samples: int | None = None,
        lr: float | None = None,
        round: int | None = None,
    ) -> None:
        """Pushes one row of `gradient` for each of `ids`. Rows with the same id are summed."""
        self._exchange([(name, self._ids(name, ids), gradient, lr)], [], samples, round)

    def pull_rows(self, name: str, ids: Array, out: Array = None) -> Array:
        """`pull`, for one row of a table for each of `ids`."""
        ids = self._ids(name, ids)
        if out is None:
            shape, dtype, *_ = self._layout(name)
            out = numpy.empty([*ids.shape, *shape[1:]], dtype)
        self._exchange([], [(name, ids, out, None)])
        return out

    def delete_rows(self, name: str, ids: Array) -> None:
        """Frees these rows of a keyed table. A row that is used again starts afresh."""
        self._native.delete_rows(name, memory(self._ids(name, ids)))

    def get(self, name: str, buffer: str = "weight") -> Array:
        """Reads the weight, "learning_rate" or a buffer of the optimizer, and waits for nothing."""
        layout = self._layout(name)
        shape = [1] if buffer == "learning_rate" else layout.shape
        out = numpy.empty(shape, layout.dtype if buffer == "weight" else layout.master)
        self._native.get(name, buffer, memory(out))
        return out

    def set(self, name: str, buffer: str, values: Array) -> None:
        """Replaces what `get` reads, on all shards at once."""
        if isinstance(values, float | int):
            values = numpy.array([values], self._layout(name).master)
        self._native.set(name, buffer, self._memory(name, values))

    def status(self, name: str) -> Status:
        """Where a weight's training stands."""
        return Status(*self._native.status(name))

    def end_step(self) -> None:
        """Says that this client's training step ends here. Checkpoints hold only whole steps."""
        self._end_step()
        self._model_steps.leave_to_program()

    def _end_step(self) -> None:
        self._native.end_step()
        self._steps.declared = True

    def checkpoint(self) -> None:
        """Waits until the steps that clients declare have ended, and a checkpoint is on disk."""
        self._model_steps.end_open_step()
        self._native.checkpoint()

    def leave(self) -> None:
        """Stops taking part: no round waits for this client. It can still pull."""
        self._native.leave()

    def join(self) -> None:
        """Takes part again, from the next round that opens."""
        self._native.join()

    def close(self) -> None:
        """Hands over the last pushes, and tells the servers that this client is done.

        It raises if one of those pushes can never make a step. While an exception is being handled,
        as in a `finally` block, the client's last step counts as possibly partial.
        """
        self._close(sys.exc_info()[1])

    def _close(self, error: object) -> None:
        if error is None:
            # If that fails, closing says why.
            with contextlib.suppress(GangError):
                self._model_steps.end_open_step()
        # Even an exit with status 0 can come between two pushes, from a signal's handler.
        self._native.close(error is None or (not _is_failure(error) and self._steps.look_whole()))

    def _close_at_exit(self, owner: int) -> None:
        # Pushes may still wait for their turn. After an exception, the client counts as dead.
        if os.getpid() != owner or hasattr(sys, "last_value"):
            return
        try:
            self._native.close(not self._failed and self._steps.look_whole())
        except GangError:
            # Python would print the error and then exit with status 0.
            traceback.print_exc()
            sys.stdout.flush()
            os._exit(1)

    def _exchange(
        self,
        pushes: list[tuple[str, Array, Array, float | None]],
        pulls: list[tuple[str, Array, Array, int | None]],
        samples: int | None = None,
        round: int | None = None,
    ) -> list[int]:
        """Gives the round of each pull.

        A push is a name, ids or None, values or None, and a learning rate. A pull is a name, ids or
        None, the array to fill, and the round of the copy of a table that it holds already.
        """

        def rows(ids: Array) -> _native.Memory | None:
            return None if ids is None else memory(ids)

        # The pushes of a call that fails may or may not have counted.
        self._steps.in_doubt |= bool(pushes)
        rounds = self._native.push_pull(
            [
                (name, rows(ids), None if values is None else self._memory(name, values, ids), lr)
                for name, ids, values, lr in pushes
            ],
            samples and natural(samples, "samples"),
            round and natural(round, "the round"),
            [(name, rows(ids), self._memory(name, out, ids), at) for name, ids, out, at in pulls],
        )
        self._steps.note_call({name for name, *_ in pushes})
        return rounds

    def _layout(self, name: str) -> _Layout:
        if name not in self._layouts:
            shape, precision, is_keyed = self._native.layout(name)
            self._layouts[name] = _Layout(shape, *_DTYPES[precision], is_keyed)
        return self._layouts[name]

    def _ids(self, name: str, ids: Array) -> Array:
        """For a keyed table, a negative id stands for the unsigned one with the same bits."""
        if numpy.ma.isMaskedArray(ids):
            raise ValueError("row ids cannot be a masked array: pass its compressed() values")
        array, is_keyed = numpy.asarray(ids), self._layout(name).is_keyed
        if is_keyed and array.dtype.kind in "fO":
            # NumPy finds no integer type for a list with ids both above and below 2**63.
            exact = numpy.asarray(ids, object)
            if all(isinstance(id, Integral) and -(2**63) <= int(id) < 2**64 for id in exact.flat):
                bits = [int(id) % 2**64 for id in exact.flat]
                array = numpy.array(bits, numpy.uint64).reshape(exact.shape)
        if array.size and (array.dtype.kind not in "iu" or not (is_keyed or array.min() >= 0)):
            raise ValueError(f"row ids must be integers {'of 64 bits' if is_keyed else 'from 0'}")
        return array.astype(numpy.uint64, copy=False)

    def _memory(self, name: str, array: Array, ids: Array = None) -> _native.Memory:
        """An array may be flat, but must not have another shape than the weight or its rows."""
        given = list(numpy.shape(array))
        if len(given) > 1:
            shape = self._layout(name).shape
            allowed = (
                [shape]
                if ids is None
                else [[*each, *shape[1:]] for each in (ids.shape, [ids.size])]
            )
            if given not in allowed:
                raise ValueError(f"{name!r}: the array has the shape {given}, not {allowed[0]}")
        return memory(array)

    def _empty(self, name: str) -> Array:
        return numpy.empty(self._layout(name).shape, self._layout(name).dtype)


def connect() -> Client:
    """Joins the job that the environment describes."""
    return Client()


def _is_failure(error: object) -> bool:
    return bool(error.code) if isinstance(error, SystemExit) else error is not None


def _rule(optimizer: Optimizer, mode: Mode) -> tuple[Optimizer, Mode]:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"the optimizer must be one of rallier.params, not {type(optimizer)}")
    if not isinstance(mode, Synchronous | Asynchronous | Federated | None):
        raise TypeError(f"the mode must be one of rallier.params, not {type(mode)}")
    return optimizer, mode or Synchronous()


def __getattr__(name: str) -> object:
    # These need PyTorch, and the rest does not.
    if name in ("FederatedModel", "KeyedEmbedding", "TorchOptimizer", "load_checkpoint"):
        from . import _torch_params

        return getattr(_torch_params, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
