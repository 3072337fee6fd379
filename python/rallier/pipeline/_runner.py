"""Runs the stages of a split, one on each rank."""

import contextlib
import copy
import json
import operator
import os
import sys
import zlib
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnxruntime

from .._errors import GangError
from .._gang import Gang, Pending
from . import _transfers
from ._session import Session, Values
from ._split import Plan
from ._transfers import End

# The last rank tells the first of each batch that it has finished, and whether it wants more.
# It tells a stage that has failed when the earlier batches have all been delivered.
_FINISHED_TAG = 1
_ENOUGH, _MORE, _DELIVERED = range(3)


class Stream(Iterator[Values]):
    """The outputs of each batch. Leaving a loop over it, or closing it, ends it on every rank."""

    def __init__(self, results: Generator[Any]) -> None:
        self._results = results
        self._was_left = False

    def __next__(self) -> Values:
        if self._was_left:
            raise ValueError("the stream ended when a loop over it was left; next() keeps it open")
        return cast(Values, next(self._results))

    def __iter__(self) -> Generator[Values]:
        # A loop drops this generator when it is left, even if the stream itself has a name.
        try:
            while (values := next(self, None)) is not None:
                yield values
        except GeneratorExit:
            self._was_left = True
            self.close()
            raise

    def close(self) -> None:
        """Ends the stream, and drops the results that have not been taken."""
        self._results.close()


class Runner:
    """The stages in the folder `out`, of which each rank of `gang` runs the one of its number.

    Every rank makes the same calls. Rank 0 gives the inputs, and the last rank gets the outputs.
    A failure of any stage is a `GangError` on every rank, and ends this runner but not `gang`.
    The last rank first gets the outputs of all earlier batches.

    Args:
        in_flight: The most batches in the pipeline at once. The default is twice the stages.
        options: For onnxruntime. By default, a stage has this rank's share of the host's cores.
        providers: onnxruntime's execution providers.
        verify: Whether to refuse a stage's file that is not the one that the plan lists.

    Attributes:
        plan: The content of `plan.json`.
    """

    def __init__(
        self,
        out: str | os.PathLike[str],
        gang: Gang,
        *,
        in_flight: int | None = None,
        options: onnxruntime.SessionOptions | None = None,
        providers: Sequence[Any] = ("CPUExecutionProvider",),
        verify: bool = True,
    ) -> None:
        self._stage, self._last = gang.rank, gang.size - 1
        self._is_streaming = False
        self._failure: GangError | None = None
        if options is None:
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = gang._native.core_share() or 0
        # Its own gang keeps its messages, and its failure, apart from the program's.
        self._gang = cast(Gang, gang.create_gang(range(gang.size)))
        self._doing = "while loading"
        with self._reporting():
            self._in_flight = 2 * gang.size if in_flight is None else operator.index(in_flight)
            if self._in_flight < 1:
                raise ValueError(f"in_flight must be 1 or more, not {in_flight}")
            self.plan = Plan(Path(out, "plan.json").read_text("utf-8"))
            if (stages := len(self.plan["stages"])) != gang.size:
                raise ValueError(f"the plan has {stages} stages, but the gang {gang.size} ranks")
            path = Path(out, f"stage{self._stage}.onnx")
            if verify:
                _verify(path, self.plan.get("files", {}))
            self._session = Session(path, options, providers)
            self._connect()

    def _connect(self) -> None:
        """Checks that the ranks agree, and works out which names go from which stage to which."""
        digest = zlib.crc32(json.dumps(self.plan, sort_keys=True).encode())
        everyone = self._gang.all_gather_objects((digest, self._session.defaults))
        if digest != everyone[0][0]:
            raise ValueError("its plan.json is not that of rank 0, so the splits differ")
        routes: dict[tuple[int, int], set[str]] = {(s, s + 1): set() for s in range(self._last)}
        for edge in self.plan["edges"]:
            routes.setdefault((edge["from"], edge["to"]), set()).add(edge["value"])
        self._needed: set[str] = set()
        self._accepted = set(self.plan.get("unused_inputs", []))
        self._outputs: list[str] = []
        for number, stage in enumerate(self.plan["stages"]):
            taken = {*stage["inputs"], *everyone[number][1]}
            self._needed.update(stage["inputs"])
            self._accepted |= taken
            self._outputs += stage["outputs"]
            if number > 0 and taken:
                routes.setdefault((0, number), set()).update(taken)
            if number < self._last and stage["outputs"]:
                routes.setdefault((number, self._last), set()).update(stage["outputs"])
        places = {name: place for place, name in enumerate(self.plan.get("output_order", []))}
        self._outputs.sort(key=lambda name: places.get(name, len(places)))
        self._sources = sorted(source for source, to in routes if to == self._stage)
        self._sent = {to: names for (source, to), names in routes.items() if source == self._stage}
        # No rank's constructor returns unless all have succeeded.
        self._gang.barrier()

    def run(self, inputs: Mapping[str, Any] | None = None) -> Values | None:
        """The model's outputs by name on the last rank, and None on the others.

        Only rank 0's `inputs` are read.
        """
        results = list(self.stream([cast(Values, inputs)]))
        return results[0] if results else None

    def stream(self, batches: Iterable[Mapping[str, Any]] | None = None) -> Stream:
        """The outputs of each batch, in order, with all stages at work on different batches.

        Only rank 0's `batches` are read, and at most `in_flight` ahead of the results. The last
        rank gets an iterator, which it loops over or closes. On the others, this call returns an
        empty one when the stream has ended.
        """
        if self._is_streaming:
            raise ValueError("the last stream is unfinished; exhaust it or close it first")
        if self._failure is not None:
            raise copy.copy(self._failure)
        self._is_streaming = True
        results = self._results(batches)
        # Once started, it tells the other ranks even if it is dropped unread.
        next(results)
        if self._stage < self._last:
            # There it gives nothing more, so this runs it to its end.
            next(results, None)
        return Stream(results)

    def _results(self, batches: Iterable[Mapping[str, Any]] | None) -> Generator[Values | None]:
        with self._reporting():
            self._doing = "on batch 0"
            sending: deque[Pending] = deque()
            wanted, end = False, End()
            with _unless_closed():
                yield None
                wanted = True
            arrivals = self._read(batches) if self._stage == 0 else self._receive()
            with self._delivering_earlier_batches(sending):
                for number, values in enumerate(arrivals):
                    if isinstance(values, End):
                        end = values
                        break
                    if wanted:
                        values |= self._session.run(values)
                    for to, names in self._sent.items():
                        sent = {name: values[name] for name in names & values.keys()}
                        sending += _transfers.send(self._gang, to, sent)
                    if self._stage == self._last and wanted:
                        wanted = False
                        with _unless_closed():
                            yield {name: values[name] for name in self._outputs}
                            wanted = True
                    if self._stage == self._last > 0:
                        self._tell(0, _MORE if wanted else _ENOUGH)
                    elif not wanted:
                        break
                    while sending and sending[0].done():
                        sending.popleft().wait()
                    self._doing = f"on batch {number + 1}"
            for to in self._sent:
                sending += _transfers.send(self._gang, to, end)
            if self._stage == self._last and end.failed_stage is not None:
                self._tell(end.failed_stage, _DELIVERED)
            for pending in sending:
                pending.wait()
            # A stage that has failed never comes here, and its error ends the wait.
            self._gang.barrier()

    @contextlib.contextmanager
    def _delivering_earlier_batches(self, sending: deque[Pending]) -> Iterator[None]:
        """Holds this stage's failure back until the later stages have finished what they have."""
        try:
            yield
        except Exception as error:
            if self._stage < self._last and not isinstance(error, GangError):
                for to in self._sent:
                    sending += _transfers.send(self._gang, to, End(self._stage))
                while self._hear() != _DELIVERED:
                    pass
            raise

    def _tell(self, stage: int, news: int) -> None:
        self._gang.send(np.array([news], np.uint8), stage, _FINISHED_TAG)

    def _hear(self) -> int:
        self._gang.recv(news := np.empty(1, np.uint8), self._last, _FINISHED_TAG)
        return int(news[0])

    def _read(self, batches: Iterable[Mapping[str, Any]] | None) -> Iterator[Values]:
        if batches is None or isinstance(batches, Mapping):
            raise ValueError("rank 0 gives stream() an iterable of batches; run() takes one batch")
        unfinished = 0
        for batch in batches:
            if not isinstance(batch, Mapping):
                raise TypeError(
                    f"a batch is a dict of arrays by name, not {type(batch).__name__}; "
                    "stream() takes several"
                )
            if unknown := batch.keys() - self._accepted:
                known = sorted(self._needed)
                raise ValueError(f"the model has no input {min(unknown)!r}; it needs {known}")
            if missing := self._needed - batch.keys():
                raise ValueError(f"the input {min(missing)!r} is missing")
            # The caller may fill the same arrays again while these are still being sent.
            forwarded = batch.keys() & set().union(*self._sent.values())
            yield {**batch, **{name: _copy(batch[name]) for name in forwarded}}
            unfinished += self._last > 0
            if unfinished == self._in_flight:
                unfinished -= 1
                if self._hear() == _ENOUGH:
                    break
        for _ in range(unfinished):
            self._hear()

    def _receive(self) -> Iterator[Values | End]:
        receivers = [_transfers.Receiver(self._gang, source) for source in self._sources]
        while True:
            values: Values = {}
            ends = []
            for receiver in receivers:
                if isinstance(part := receiver.take(), End):
                    ends.append(part)
                else:
                    values |= part
            if ends:
                # The stage just before this one has heard from all the earlier ones.
                yield ends[-1]
                return
            for receiver in receivers:
                receiver.prefetch()
            yield values

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        """Passes whatever stops this rank on to the others."""
        try:
            yield
        except BaseException as error:
            reason = f"stage {self._stage} failed {self._doing}: {str(error) or repr(error)}"
            self._gang.abort(reason)
            # An error that is raised refers to this runner, so keeping it would keep both alive.
            if isinstance(error, GangError):
                self._failure = copy.copy(error)
                raise
            self._failure = GangError(reason, "Aborted", "pipeline", [self._stage])
            if isinstance(error, Exception):
                raise copy.copy(self._failure) from error
            raise
        finally:
            self._is_streaming = False


@contextlib.contextmanager
def _unless_closed() -> Iterator[None]:
    """Lets a generator go on after it is closed, to end the stream in order."""
    try:
        yield
    except GeneratorExit:
        # Nothing moves while the interpreter shuts down.
        if sys.is_finalizing():
            raise


def _copy(value: Any) -> Any:
    if isinstance(value, onnxruntime.OrtValue):
        twin = onnxruntime.OrtValue.ortvalue_from_shape_and_type(
            value.shape(), value.element_type()
        )
        _transfers.bytes_of(twin)[:] = _transfers.bytes_of(value)
        return twin
    return copy.deepcopy(value)


def _verify(stage: Path, files: Mapping[str, Mapping[str, int]]) -> None:
    for path in (stage, stage.with_name(f"{stage.name}.data")):
        if path.name in files:
            checksum = 0
            with path.open("rb") as file:
                while chunk := file.read(1 << 20):
                    checksum = zlib.crc32(chunk, checksum)
            if checksum != files[path.name]["crc32"]:
                raise ValueError(
                    f"{path} is not the file that plan.json lists; "
                    "if you changed it on purpose, pass verify=False"
                )
