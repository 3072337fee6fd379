"""The library's own interface."""

from __future__ import annotations

import dataclasses
import enum
import functools
import numbers
import operator
import os
import pickle
import sys
import weakref
from array import array as Numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self, TypeAlias, TypeVar, overload

from . import _exit, _native  # noqa: F401 - importing it registers its hook
from ._arrays import OPERATION, REDUCTION, memory, natural
from ._options import Options
from ._pending import Pending, Received

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

T = TypeVar("T")
# Anything with the buffer protocol or DLPack.
Array = Any
Counts = Sequence[int] | None
# It is None without `async_op`. With `Any` in its place, callers need not rule that out.
MaybePending: TypeAlias = Pending[None] | Any

_PICKLE = _native.ElementType("pickle", 1)
_MOST_OBJECT_BYTES = 4 << 30


class ReduceOp(enum.StrEnum):
    """How a reduction combines elements. The plain strings work too."""

    SUM = "sum"
    MEAN = "mean"
    PRODUCT = "product"
    MIN = "min"
    MAX = "max"
    BIT_AND = "bitand"
    BIT_OR = "bitor"
    BIT_XOR = "bitxor"


_REDUCTION = {name.lower(): code for name, code in REDUCTION.items()}
_ALL_REDUCE, _SUM, _FIRST = OPERATION["all_reduce"], _REDUCTION["sum"], 0


class Store(Protocol):
    """A table that every rank can reach, through which they find each other."""

    def set(self, key: str, value: bytes, /) -> None:
        """Sets `key`, whole."""

    def get(self, key: str, /) -> bytes | None:
        """The value of `key`, or None. It never waits."""


@dataclasses.dataclass(frozen=True)
class Origin:
    """How a shrunk gang relates to the old one.

    Attributes:
        old_ranks: Each member's rank in the old gang.
        completed_calls: How many of the old gang's collectives completed on every survivor.
    """

    old_ranks: list[int]
    completed_calls: int


class Gang:
    """A set of ranks that communicate. Ranks and roots are counted within the gang.

    Every member makes the same collective calls in the same order. With ``async_op=True`` a call
    returns a `Pending` at once. A refused argument is a `ValueError`, and changes nothing. Any
    other failure is a `GangError` on every member, after which only `shrink` works.

    A call's `timeout` replaces the gang's: the seconds without progress after which the gang fails.
    Threads that make collectives at once give each a `label`, which must be the same on all ranks.
    """

    origin: Origin | None
    """Where this gang came from, if `shrink` made it."""

    def __init__(self, native: _native.Gang, root: Gang | None = None) -> None:
        """Use `from_env`, `fake` or `from_process_group` instead."""
        self._native, self._root, self.origin = native, root, None
        self._group: ProcessGroup | None = None
        self._descendants: weakref.WeakSet[Gang] = weakref.WeakSet()
        if root is not None:
            root._descendants.add(self)

    @classmethod
    def from_env(
        cls,
        *,
        rank: int | None = None,
        size: int | None = None,
        address: str | None = None,
        store: Store | None = None,
        backend: str | None = None,
        interfaces: str | None = None,
        secret: str | None = None,
        encrypt: bool | None = None,
        heartbeat_timeout: float | None = None,
        num_threads: int | None = None,
        newcomer: bool | None = None,
        **options: Any,
    ) -> Self:
        """Joins the job. What is not given comes from the environment; alone, a gang of one.

        `num_threads` sets PyTorch's compute threads. With several ranks on a host and no
        ``OMP_NUM_THREADS``, it is this rank's share of the cores. `options` are those of `Options`.
        A `newcomer`, by default one with ``RALLIER_JOIN=1``, waits until a running job calls `grow`.
        """
        if num_threads is not None and operator.index(num_threads) < 1:
            raise ValueError(f"num_threads must be 1 or more, not {num_threads}")
        native = _native.Gang.join(
            dataclasses.astuple(Options(**options)),
            rank=rank and natural(rank, "the rank"),
            size=size and natural(size, "the size"),
            address=address,
            store=None if store is None else (store, None),
            backend=backend,
            interfaces=interfaces,
            secret=secret,
            encrypt=encrypt,
            heartbeat_timeout=heartbeat_timeout,
            newcomer=newcomer,
        )
        if num_threads is None and not os.environ.get("OMP_NUM_THREADS", "").strip():
            num_threads = native.core_share()
        if num_threads is not None and "torch" in sys.modules:
            sys.modules["torch"].set_num_threads(num_threads)
        elif num_threads is not None:
            os.environ["OMP_NUM_THREADS"] = str(num_threads)
        return cls(native)

    @classmethod
    def fake(cls, rank: int = 0, size: int = 1) -> Self:
        """Emulates one rank in this process, as if every rank held the same data."""
        return cls(_native.Gang.fake(natural(rank, "the rank"), natural(size, "the size")))

    @classmethod
    def from_process_group(cls, group: ProcessGroup | None = None) -> Self:
        """The gang behind a "rallier" group. For any other, its members make a new gang."""
        from ._torch.groups import gang_of

        return cls(gang_of(group))

    def as_process_group(self) -> ProcessGroup:
        """This gang as a group of `torch.distributed`. Every member calls it.

        If there is no default group yet, the gang that this one was made from becomes it.
        """
        from ._torch import require_backend_support

        require_backend_support()
        from ._torch.groups import group_of

        self._group = group_of(self._native, (self._root or self)._native, self._group)
        return self._group

    @property
    def rank(self) -> int:
        """This rank."""
        return self._native.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._native.size

    @property
    def job_ranks(self) -> list[int]:
        """Each member's rank in the gang that met at the rendezvous. Newcomers follow those."""
        return self._native.job_ranks()

    @property
    def newcomers(self) -> range:
        """The ranks that joined with the `grow` that made this gang. In any other, it is empty."""
        return range(self._native.first_newcomer(), self.size)

    @property
    def completed_calls(self) -> int:
        """How many collective calls this rank has completed.

        A method that is made of several, such as `split`, counts for each of them.
        """
        return self._native.completed_calls()

    @property
    def device(self) -> str:
        """Where the arrays of its calls lie."""
        return "cpu"

    def backend(self, peer: int) -> str | None:
        """The name of the backend that reaches `peer`."""
        return self._native.backend(natural(peer, "the peer"))

    def __repr__(self) -> str:
        return f"<rallier.Gang: rank {self.rank} of {self.size}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            self.abort(repr(error))

    def _collective(
        self,
        name: str,
        output: Array,
        input: Array,
        async_op: bool,
        algorithm: str | None,
        label: int | None,
        timeout: float | None,
        op: str = "sum",
        root: int = _FIRST,
        counts: tuple[Counts, Counts] | None = None,
    ) -> MaybePending:
        # The usual arguments take no call of a helper, which a small collective would notice.
        handle = self._native.collective(
            OPERATION[name],
            async_op,
            output,
            input,
            _SUM if op == "sum" else _reduction(op),
            root if root is _FIRST else natural(root, "the root"),
            timeout,
            (None, None) if counts is None else (_counts(counts[0]), _counts(counts[1])),
            algorithm,
            None if label is None else _label(label),
        )
        return None if handle is None else Pending(handle)

    def barrier(
        self,
        *,
        async_op: bool = False,
        algorithm: str | None = None,
        label: int | None = None,
        timeout: float | None = None,
    ) -> MaybePending:
        """Waits until every member has called this."""
        return self._collective("barrier", None, None, async_op, algorithm, label, timeout)

    def monitored_barrier(self, timeout: float) -> None:
        """A barrier that fails after `timeout` seconds, and names every absent member."""
        self._native.monitored_barrier(timeout)

    def broadcast(
        self,
        array: Array,
        root: int = 0,
        *,
        async_op: bool = False,
        algorithm: str | None = None,
        label: int | None = None,
        timeout: float | None = None,
    ) -> MaybePending:
        """Copies the root's `array` into every other member's."""
        return self._collective(
            "broadcast", array, None, async_op, algorithm, label, timeout, root=root
        )

    def all_reduce(
        self,
        array: Array,
        op: str = "sum",
        *,
        async_op: bool = False,
        algorithm: str | None = None,
        label: int | None = None,
        timeout: float | None = None,
    ) -> MaybePending:
        """Replaces every member's `array` with the reduction of them all."""
        if op == "sum" and not async_op and algorithm is label is timeout is None:
            # Inference makes this call for every layer, and would notice the helper.
            return self._native.collective(_ALL_REDUCE, False, array)
        return self._collective("all_reduce", array, None, async_op, algorithm, label, timeout, op)

    def all_reduce_many(
        self,
        arrays: Sequence[Array],
        op: str = "sum",
        *,
        async_op: bool = False,
        label: int | None = None,
        timeout: float | None = None,
    ) -> MaybePending:
        """An all_reduce of each of `arrays`, which have one dtype, as one call."""
        memories = [*map(memory, arrays)]
        handle = self._native.collective_on_lists(
            OPERATION["all_reduce"],
            async_op,
            memories,
            [],
            _reduction(op),
            0,
            timeout,
            _label(label),
        )
        return None if handle is None else Pending(handle)

    def scan(
        self,
        array: Array,
        op: str = "sum",
        *,
        async_op: bool = False,
        algorithm: str | None = None,
        label: int | None = None,
        timeout: float | None = None,
    ) -> MaybePending:
        """Replaces rank r's `array` with the reduction of those of ranks 0 to r."""
        return self._collective("scan", array, None, async_op, algorithm, label, timeout, op)

    def exclusive_scan(
        self,
        array: Array,
        op: str = "sum",
        *,
        async_op: bool = False,
        algorithm: str | None = None,
        label: int | None = None,
        timeout: float | None = None,
    ) -> MaybePending:
        """A scan that leaves each rank's own array out. Rank 0 gets 0 for a sum, and so on."""
        return self._collective(
            "exclusive_scan", array, None, async_op, algorithm, label, timeout, op
        )

    def reduce(
        self,
        array: Array,
        op: str = "sum",
        root: int = 0,
        *,
        async_op: bool = False,
        algorithm: str | None = None,
        label: int | None = None,
        timeout: float | None = None,
    ) -> MaybePending:
        """Reduces every member's `array` into the root's."""
        return self._collective(
            "reduce", array, None, async_op, algorithm, label, timeout, op, root
        )

    def gather(
        self,
        output: Array,
        input: Array,
        root: int = 0,
        *,
        counts: Counts = None,
        async_op: bool = False,
        algorithm: str | None = None,
        label: int | None = None,
        timeout: float | None = None,
    ) -> MaybePending:
        """Fills the root's `output` with every member's `input`. The others may pass None.

        With `counts`, which every member passes, rank r's block has `counts[r]` elements.
        """
        counted = (counts, None)
        return self._collective(
            "gather", output, input, async_op, algorithm, label, timeout, "sum", root, counted
        )

    def scatter(
        self,
        output: Array,
        input: Array,
        root: int = 0,
        *,
        counts: Counts = None,
        async_op: bool = False,
        algorithm: str | None = None,
        label: int | None = None,
        timeout: float | None = None,
    ) -> MaybePending:
        """Fills `output` with this rank's block of the root's `input`. The others may pass None.

        With `counts`, which every member passes, rank r's block has `counts[r]` elements.
        """
        counted = (None, counts)
        return self._collective(
            "scatter", output, input, async_op, algorithm, label, timeout, "sum", root, counted
        )

    def all_gather(
        self,
        output: Array,
        input: Array = None,
        *,
        counts: Counts = None,
        async_op: bool = False,
        algorithm: str | None = None,
        label: int | None = None,
        timeout: float | None = None,
    ) -> MaybePending:
        """Fills `output` with every member's `input`: `counts[r]` elements of rank r's, if given.

        With no `input` and no `counts`, the input is this rank's block of `output`.
        """
        counted = (counts, None)
        return self._collective(
            "all_gather", output, input, async_op, algorithm, label, timeout, counts=counted
        )

    def all_gather_to_list(
        self,
        outputs: Sequence[Array],
        input: Array,
        *,
        async_op: bool = False,
        label: int | None = None,
        timeout: float | None = None,
    ) -> MaybePending:
        """Fills `outputs[r]` with rank r's `input`. The lengths may differ."""
        handle = self._native.collective_on_lists(
            OPERATION["all_gather"],
            async_op,
            [*map(memory, outputs)],
            [memory(input)],
            timeout=timeout,
            label=_label(label),
        )
        return None if handle is None else Pending(handle)

    def reduce_scatter(
        self,
        output: Array,
        input: Array = None,
        op: str = "sum",
        *,
        counts: Counts = None,
        async_op: bool = False,
        algorithm: str | None = None,
        label: int | None = None,
        timeout: float | None = None,
    ) -> MaybePending:
        """Fills `output` with this rank's block of the reduction of every member's `input`.

        With no `input` and no `counts`, `output` holds all the blocks, and this rank's is replaced.
        """
        counted = (None, counts)
        return self._collective(
            "reduce_scatter", output, input, async_op, algorithm, label, timeout, op, 0, counted
        )

    def all_to_all(
        self,
        output: Array,
        input: Array,
        *,
        output_counts: Counts = None,
        input_counts: Counts = None,
        async_op: bool = False,
        algorithm: str | None = None,
        label: int | None = None,
        timeout: float | None = None,
    ) -> MaybePending:
        """Fills block r of `output` with this rank's block of rank r's `input`."""
        if (output_counts is None) != (input_counts is None):
            raise ValueError("give both output_counts and input_counts, or neither")
        counted = (output_counts, input_counts)
        return self._collective(
            "all_to_all", output, input, async_op, algorithm, label, timeout, counts=counted
        )

    @overload
    def all_sum(
        self, value: int, *, label: int | None = None, timeout: float | None = None
    ) -> int | Any: ...
    @overload
    def all_sum(
        self, value: float, *, label: int | None = None, timeout: float | None = None
    ) -> float: ...
    def all_sum(
        self, value: float, *, label: int | None = None, timeout: float | None = None
    ) -> float:
        """The sum of every member's `value`: an exact int if all give integers, else a float."""
        value = _real_number(value)
        whole = operator.index(value) if isinstance(value, numbers.Integral) else None
        if whole is not None and whole.bit_length() > 64:
            raise ValueError(f"an integer must be below 2**64 in size, not {whole}")
        # A float64 holds the sum of every rank's half exactly.
        parts = (0, 0, float(value), 1) if whole is None else (*divmod(whole, 1 << 32), 0, 0)
        self.all_reduce(total := Numbers("d", parts), label=label, timeout=timeout)
        high, low, rest, floats = total
        whole = (int(high) << 32) + int(low)
        return whole + rest if floats else whole

    def broadcast_flag(
        self, flag: bool, root: int = 0, *, label: int | None = None, timeout: float | None = None
    ) -> bool:
        """The root's `flag`."""
        byte = bytearray([bool(flag)])
        self.broadcast(byte, root, label=label, timeout=timeout)
        return bool(byte[0])

    def broadcast_objects(
        self, objects: T, root: int = 0, *, label: int | None = None, timeout: float | None = None
    ) -> T:
        """The root's `objects`. They are pickled, so the root can run any code on the others."""
        own, root = _pickled(objects if root == self.rank else None), natural(root, "the root")
        return _unpickled(root, self._native.broadcast_object(own, root, (_label(label), timeout)))

    def all_gather_objects(
        self, objects: T, *, label: int | None = None, timeout: float | None = None
    ) -> list[T]:
        """Every member's `objects`. They are pickled, so each can run any code on the others."""
        everyone = self._native.all_gather_objects(_pickled(objects), (_label(label), timeout))
        return [_unpickled(rank, each) for rank, each in enumerate(everyone)]

    def gather_objects(
        self, objects: T, root: int = 0, *, label: int | None = None, timeout: float | None = None
    ) -> list[T]:
        """At the root, every member's `objects`, which are pickled. The others get an empty list."""
        own, root = _pickled(objects), natural(root, "the root")
        everyone = self._native.gather_objects(own, root, (_label(label), timeout))
        _check_pickled(self.rank, own)
        return [_unpickled(rank, each) for rank, each in enumerate(everyone)]

    def scatter_objects(
        self,
        objects: Sequence[T] | None,
        root: int = 0,
        *,
        label: int | None = None,
        timeout: float | None = None,
    ) -> T:
        """This rank's among the root's `objects`, which are pickled. The others may pass None."""
        root = natural(root, "the root")
        given = [*map(_pickled, objects)] if root == self.rank and objects is not None else []
        if failures := [each for each in given if not each[0]]:
            given = failures[:1] * len(given)
        return _unpickled(root, self._native.scatter_objects(given, root, (_label(label), timeout)))

    def send(
        self,
        array: Array,
        to: int,
        tag: int = 0,
        *,
        async_op: bool = False,
        timeout: float | None = None,
    ) -> MaybePending:
        """Sends `array` to a rank. A long message waits for its receive."""
        return self._send(memory(array), to, tag, async_op, timeout)

    def send_object(
        self,
        value: object,
        to: int,
        tag: int = 0,
        *,
        async_op: bool = False,
        timeout: float | None = None,
    ) -> MaybePending:
        """Sends a pickle of `value`, of up to 4 GiB, for `recv_object`."""
        data = _check_pickled(self.rank, _pickled(value))
        if len(data) > _MOST_OBJECT_BYTES:
            raise ValueError(
                f"the object takes {len(data)} bytes, and the limit is 4 GiB: send arrays"
            )
        return self._send(_native.Memory.of(data, _PICKLE), to, tag, async_op, timeout)

    def _send(
        self, data: _native.Memory, to: int, tag: int, async_op: bool, timeout: float | None
    ) -> MaybePending:
        message, tag = (data, natural(to, "the rank")), natural(tag, "the tag")
        if async_op:
            return Pending(self._native.start_message(message, None, tag, timeout=timeout))
        self._native.message(message, None, tag, timeout)
        return None

    @overload
    def recv(
        self,
        array: Array,
        source: int | None = None,
        tag: int = 0,
        *,
        async_op: Literal[False] = False,
        timeout: float | None = None,
    ) -> Received: ...
    @overload
    def recv(
        self,
        array: Array,
        source: int | None = None,
        tag: int = 0,
        *,
        async_op: Literal[True],
        timeout: float | None = None,
    ) -> Pending[Received]: ...
    @overload
    def recv(
        self,
        array: Array,
        source: int | None = None,
        tag: int = 0,
        *,
        async_op: bool,
        timeout: float | None = None,
    ) -> Received | Pending[Received]: ...
    def recv(
        self,
        array: Array,
        source: int | None = None,
        tag: int = 0,
        *,
        async_op: bool = False,
        timeout: float | None = None,
    ) -> Received | Pending[Received]:
        """Receives into the start of `array`, from `source` or else from any rank."""
        message = memory(array), source and natural(source, "the rank")
        tag = natural(tag, "the tag")
        if async_op:
            handle = self._native.start_message(None, message, tag, timeout=timeout)
            return Pending(handle, lambda source, length: Received(source, tag, length), array)
        return _received(self._native.message(None, message, tag, timeout), tag)

    @overload
    def recv_object(
        self,
        source: int | None = None,
        tag: int = 0,
        *,
        async_op: Literal[False] = False,
        timeout: float | None = None,
    ) -> tuple[Any, Received]: ...
    @overload
    def recv_object(
        self,
        source: int | None = None,
        tag: int = 0,
        *,
        async_op: Literal[True],
        timeout: float | None = None,
    ) -> Pending[tuple[Any, Received]]: ...
    @overload
    def recv_object(
        self,
        source: int | None = None,
        tag: int = 0,
        *,
        async_op: bool,
        timeout: float | None = None,
    ) -> tuple[Any, Received] | Pending[tuple[Any, Received]]: ...
    def recv_object(
        self,
        source: int | None = None,
        tag: int = 0,
        *,
        async_op: bool = False,
        timeout: float | None = None,
    ) -> tuple[Any, Received] | Pending[tuple[Any, Received]]:
        """The next object from `source`, or else from any rank. Its sender can run any code here."""
        source, tag = source and natural(source, "the rank"), natural(tag, "the tag")
        if timeout is None and not async_op:
            timeout = self._native.timeout
        handle = self._native.start_recv_bytes(_PICKLE, source, tag, timeout)
        data = functools.cache(handle.take_bytes)
        pending = Pending(
            handle, lambda source, length: (pickle.loads(data()), Received(source, tag, length))
        )
        if async_op:
            return pending
        try:
            return pending.wait()
        finally:
            handle.cancel()  # After Ctrl-C, it must not take a later receive's message.
            handle.give_back(None)

    def send_recv(
        self,
        input: Array,
        to: int,
        output: Array,
        source: int,
        tag: int = 0,
        *,
        timeout: float | None = None,
    ) -> Received:
        """Sends and receives together, which never deadlocks."""
        sent, tag = (memory(input), natural(to, "the rank")), natural(tag, "the tag")
        received = memory(output), natural(source, "the rank")
        return _received(self._native.message(sent, received, tag, timeout), tag)

    def _child(self, native: _native.Gang) -> Gang:
        return Gang(native, self._root or self)

    def create_gang(self, ranks: Sequence[int], **options: Any) -> Gang | None:
        """A gang of `ranks`, in their order. Every member calls it; those not listed get None."""
        ranks = [natural(rank, "a rank") for rank in ranks]
        native = self._native.create_gang(ranks, dataclasses.astuple(Options(**options)))
        return None if native is None else self._child(native)

    def split(self, colour: int | None, key: int = 0) -> Gang | None:
        """A gang of the members that pass the same `colour`, ranked by `key`."""
        native = self._native.split(colour and natural(colour, "the colour"), key)
        return None if native is None else self._child(native)

    def shrink(self) -> Gang:
        """A working gang of the members that are left. Each of them calls this."""
        native, old_ranks, completed_calls = self._native.shrink()
        shrunk = Gang(native, self._root)
        shrunk.origin = Origin(old_ranks, completed_calls)
        return shrunk

    def grow(self) -> Gang | None:
        """A gang with the newcomers that are waiting, or None. Every member calls this.

        The members keep their ranks. Go on with the new gang, and give the newcomers their state.
        """
        native = self._native.grow()
        return None if native is None else Gang(native)

    def abort(self, reason: str) -> None:
        """Fails the gang on every member, with an error that names this rank."""
        self._native.abort(reason)

    def close(self) -> None:
        """Waits until every member has called this, then closes the links."""
        self._native.close()


def _label(label: int | None) -> int | None:
    return None if label is None else natural(label, "the label", 64)


def _reduction(op: str) -> int:
    reduction = _REDUCTION.get(op.lower() if isinstance(op, str) else op)
    if reduction is None:
        raise ValueError(f"{op!r} is no reduction; these are: {', '.join(ReduceOp)}")
    return reduction


def _counts(counts: Counts) -> Counts:
    return None if counts is None else [natural(count, "a count", 56) for count in counts]


def _real_number(value: Any) -> Any:
    """`value`, or the one element of an array. `float` would also take text, or drop a part."""
    is_time = getattr(getattr(value, "dtype", None), "kind", None) in ("m", "M")
    number = value.item() if hasattr(value, "item") else value
    is_complex = isinstance(number, numbers.Complex) and not isinstance(number, numbers.Real)
    if is_time or is_complex or not isinstance(number, numbers.Number):
        raise TypeError(f"all_sum takes one real number, not {value!r}")
    return number


def _received(received: tuple[int, int] | None, tag: int) -> Received:
    assert received is not None
    return Received(received[0], tag, received[1])


def _pickled(objects: object) -> tuple[bool, bytes]:
    try:
        return True, pickle.dumps(objects)
    except Exception as error:  # noqa: BLE001 - the other ranks must hear of it, or they would wait
        return False, repr(error).encode()


def _check_pickled(rank: int, pickled: tuple[bool, bytes]) -> bytes:
    succeeded, data = pickled
    if not succeeded:
        raise ValueError(f"the objects of rank {rank} cannot be pickled: {data.decode()}")
    return data


def _unpickled(rank: int, pickled: tuple[bool, bytes]) -> Any:
    return pickle.loads(_check_pickled(rank, pickled))
