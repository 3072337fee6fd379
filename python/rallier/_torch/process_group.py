"""A gang behind the interface of `torch.distributed.ProcessGroup`."""

from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _native
from .._arrays import OPERATION, REDUCTION, natural, tensor_memory
from .._errors import GangError
from .._native import Handle, Memory
from .work import DONE, Work

_OPS = {
    dist.ReduceOp.SUM: REDUCTION["Sum"],
    dist.ReduceOp.AVG: REDUCTION["Mean"],
    dist.ReduceOp.PRODUCT: REDUCTION["Product"],
    dist.ReduceOp.MIN: REDUCTION["Min"],
    dist.ReduceOp.MAX: REDUCTION["Max"],
    dist.ReduceOp.BAND: REDUCTION["BitAnd"],
    dist.ReduceOp.BOR: REDUCTION["BitOr"],
    dist.ReduceOp.BXOR: REDUCTION["BitXor"],
}
_ALL_REDUCE = OPERATION["all_reduce"]
# Lists of tensors travel as messages, which need no packing. No user's tag is this high.
_LIST_TAG = 1 << 63

Tensors = Sequence[Tensor]


def _one(items: Any) -> Any:
    """PyTorch passes a list with one entry for each device, and programs often the entry."""
    if isinstance(items, Tensor):
        return items
    if len(items) != 1:
        raise ValueError(f"rallier takes one tensor for each rank, but {len(items)} were given")
    return items[0]


def _op(opts: Any) -> int:
    op = getattr(opts, "reduceOp", opts)
    try:
        return _OPS[dist.ReduceOp.SUM if op is None else getattr(op, "op", op)]
    except KeyError:
        known = ", ".join(each.name for each in _OPS)
        raise ValueError(f"rallier reduces with {known}, not {getattr(op, 'op', op)}") from None


def _root(opts: Any) -> int:
    return natural(getattr(opts, "rootRank", opts or 0), "the root")


def _is_async(opts: Any) -> bool:
    return getattr(opts, "asyncOp", True)


def _given(tensor: Tensor) -> Memory:
    """The memory of a tensor that is only read."""
    return tensor_memory(tensor.resolve_conj().resolve_neg())


def _apart(tensor: Tensor, outputs: Iterable[Memory]) -> Tensor:
    """`tensor`, or a copy if it would be overwritten while it is still being read."""
    overlaps = any(map(_given(tensor).overlaps, outputs))
    return tensor.detach().clone() if overlaps else tensor


def _is_narrow_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize == 1


class ProcessGroup(dist.ProcessGroup):
    """What ``init_process_group("rallier")`` and ``new_group`` make."""

    def __init__(self, gang: _native.Gang, owns_gang: bool) -> None:
        super().__init__(gang.rank, gang.size)
        self._gang, self._owns_gang = gang, owns_gang
        self._name = self._description = ""

    def __repr__(self) -> str:
        return f"<rallier process group {self._name!r}: rank {self.rank()} of {self.size()}>"

    def getBackendName(self) -> str:
        return "rallier"

    _get_backend_name = getBackendName

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu")]

    def _get_sequence_number_for_group(self) -> int:
        return self._gang.completed_calls()

    def shutdown(self) -> None:
        if self._owns_gang:
            self._gang.leave()

    def abort(self) -> None:
        self._gang.abort("the process group was aborted")
        self.shutdown()

    def barrier(self, opts: Any = None, timeout: timedelta | None = None) -> Work:
        limit = getattr(opts, "timeout", opts) or timeout
        seconds = limit.total_seconds() if limit and limit > timedelta() else None
        barrier = OPERATION["barrier"]
        return Work([self._gang.collective(barrier, _is_async(opts), None, timeout=seconds)], [])

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool = True) -> None:
        """A barrier that fails after `timeout`, and always names every absent rank."""
        try:
            self._gang.monitored_barrier(timeout.total_seconds())
        except GangError as error:
            if error.kind == "Timeout":
                # Gloo's words, which programs look for.
                error.args = (f"Rank {self.rank()} timed out in monitoredBarrier: {error}",)
            raise

    def broadcast(self, tensors: Tensors, opts: Any = None, root: int | None = None) -> Work:
        tensor, root = _one(tensors), _root(opts if root is None else root)
        if tensor.is_conj() or tensor.is_neg():
            plain = tensor.detach().resolve_conj().resolve_neg()
            self.broadcast(plain, root).wait()
            return _replace(tensor, plain)
        memory, broadcast = tensor_memory(tensor), OPERATION["broadcast"]
        handle = self._gang.collective(broadcast, _is_async(opts), memory, None, 0, root)
        return Work([handle], [tensor]) if handle else DONE

    def allreduce(self, tensors: Tensors, opts: Any = None, op: Any = None) -> Work:
        tensor = _one(tensors)
        handle = self._reduce(_ALL_REDUCE, tensor, _op(opts or op), 0, _is_async(opts))
        return Work([handle], [tensor]) if handle or _is_async(opts) else DONE

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        op, later = _op(opts), _is_async(opts)
        handles = [self._reduce(_ALL_REDUCE, tensor, op, 0, later) for tensor in tensors]
        return Work(handles, list(tensors))

    def reduce(self, tensors: Tensors, opts: Any = None, op: Any = None) -> Work:
        tensor, op = _one(tensors), _op(op if isinstance(opts, int) else opts)
        handle = self._reduce(OPERATION["reduce"], tensor, op, _root(opts), _is_async(opts))
        return Work([handle], [tensor])

    def _reduce(
        self, operation: int, tensor: Tensor, op: int, root: int, later: bool
    ) -> Handle | None:
        try:
            return self._gang.collective(operation, later, tensor_memory(tensor), None, op, root)
        except ValueError:
            # These tensors were refused before any byte moved. They take a detour, at once.
            if tensor.is_sparse and tensor.is_cpu and operation == _ALL_REDUCE:
                result = self._sparse_reduction(tensor, op)
            elif tensor.is_conj() or tensor.is_neg() or _is_narrow_float(tensor):
                result = tensor.detach().resolve_conj().resolve_neg()
                result = result.float() if _is_narrow_float(tensor) else result
                self._reduce(operation, result, op, root, False)
            else:
                raise
        _replace(tensor, result)
        return None

    def _sparse_reduction(self, tensor: Tensor, op: int) -> Tensor:
        if op not in (REDUCTION["Sum"], REDUCTION["Mean"]):
            raise ValueError("sparse tensors take SUM and AVG")
        own, size = tensor.detach().coalesce(), self.size()
        shapes = torch.empty(size, 2 + own.dim(), dtype=torch.int64)
        self._gather_all(shapes, torch.tensor([own._nnz(), own.sparse_dim(), *own.shape]), False)
        if (shapes[:, 1:] != shapes[0, 1:]).any():
            raise ValueError(f"the ranks' sparse tensors differ in shape: {shapes[:, 2:].tolist()}")
        counts = shapes[:, 0].tolist()
        indices = own.indices().new_empty(sum(counts), own.sparse_dim())
        values = own.values().new_empty(sum(counts), *own.values().shape[1:])
        for whole, part in ((indices, own.indices().t()), (values, own.values())):
            self.allgather(whole.split(counts), part).wait()
        total = torch.sparse_coo_tensor(indices.t(), values, own.shape, check_invariants=True)
        return total.coalesce() / size if op == REDUCTION["Mean"] else total.coalesce()

    def _gather_all(self, output: Tensor, input: Tensor, later: bool) -> Handle | None:
        return self._gang.collective(
            OPERATION["all_gather"], later, tensor_memory(output), _given(input)
        )

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        handle = self._gather_all(output, input, _is_async(opts))
        return Work([handle], [output]) if handle else DONE

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        pairs = list(zip(outputs, inputs, strict=True))
        return Work([self._gather_all(*pair, _is_async(opts)) for pair in pairs], list(outputs))

    def allgather(self, output_lists: Any, inputs: Any, opts: Any = None) -> Work:
        outputs = output_lists if isinstance(inputs, Tensor) else _one(output_lists)
        return self.allgather_coalesced([[each] for each in outputs], [_one(inputs)], opts)

    def allgather_coalesced(
        self, output_lists: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        """`output_lists[r][i]` gets rank r's `inputs[i]`."""
        self._check_list(output_lists)
        if any(len(outputs) != len(inputs) for outputs in output_lists):
            raise ValueError(f"each list of outputs must have {len(inputs)} tensors, as the input")
        handles = [
            self._gang.all_gather_to_list(
                _is_async(opts), [*map(tensor_memory, outputs)], _given(input)
            )
            for input, *outputs in zip(inputs, *output_lists, strict=True)
        ]
        return Work(handles, [tensor for outputs in output_lists for tensor in outputs])

    def _scatter_sum(self, output: Tensor, input: Tensor, op: int, later: bool) -> Handle | None:
        if _is_narrow_float(input):
            wide = output.detach().float()
            self._scatter_sum(wide, input.detach().float(), op, False)
            _replace(output, wide)
            return None
        operation = OPERATION["reduce_scatter"]
        return self._gang.collective(operation, later, tensor_memory(output), _given(input), op)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        handle = self._scatter_sum(output, input, _op(opts), _is_async(opts))
        return Work([handle], [output]) if handle or _is_async(opts) else DONE

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        pairs, op = list(zip(outputs, inputs, strict=True)), _op(opts)
        return Work(
            [self._scatter_sum(*pair, op, _is_async(opts)) for pair in pairs], list(outputs)
        )

    def reduce_scatter(self, outputs: Any, input_lists: Any, opts: Any = None) -> Work:
        """Each tensor of the list is reduced to its rank, where it lies in the output."""
        output, op = _one(outputs), _op(opts)
        parts = list(input_lists if isinstance(outputs, Tensor) else _one(input_lists))
        self._check_list(parts)
        own = parts[self.rank()]
        if own.numel() != output.numel() or any(part.dtype != output.dtype for part in parts):
            raise ValueError("the output must have the inputs' type, and the size of this rank's")
        written = [tensor_memory(output)]
        parts = [
            part if part is output and root == self.rank() else _apart(part, written)
            for root, part in enumerate(parts)
        ]
        _replace(output, parts[self.rank()].detach().reshape(output.shape))
        parts[self.rank()] = output
        reduce, later = OPERATION["reduce"], _is_async(opts)
        handles = [self._reduce(reduce, part, op, root, later) for root, part in enumerate(parts)]
        return Work(handles, [output])

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        opts: Any = None,
    ) -> Work:
        # Ranks with even splits may meet ranks with uneven ones, so there are always counts.
        memories = tensor_memory(output), _given(input)
        wanted = self._counts(output, memories[0], output_splits)
        sent = self._counts(input, memories[1], input_splits)
        all_to_all, later = OPERATION["all_to_all"], _is_async(opts)
        handle = self._gang.collective(all_to_all, later, *memories, 0, 0, (wanted, sent))
        return Work([handle], [output]) if handle else DONE

    def _counts(self, tensor: Tensor, memory: Memory, splits: Sequence[int]) -> list[int]:
        rows, size = len(tensor) if tensor.dim() else 1, self._gang.size
        if not len(splits) and rows % size:
            raise ValueError(f"{rows} rows do not divide among {size} ranks: give split sizes")
        if len(splits) and (sum(splits) != rows or min(splits) < 0):
            raise ValueError(f"the split sizes {splits} do not make the tensor's {rows} rows")
        row = memory.elements // max(rows, 1)
        return [int(split) * row for split in splits] or [rows // size * row] * size

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        self._check_list(outputs)
        self._check_list(inputs)
        return self._exchange(
            "all_to_all", 0, dict(enumerate(outputs)), dict(enumerate(inputs)), opts
        )

    def gather(self, output_lists: Any, inputs: Any, opts: Any = None) -> Work:
        outputs, root = self._roots_list(output_lists, inputs, opts)
        return self._exchange("gather", root, outputs, {root: _one(inputs)}, opts)

    def scatter(self, outputs: Any, input_lists: Any, opts: Any = None) -> Work:
        inputs, root = self._roots_list(input_lists, outputs, opts)
        return self._exchange("scatter", root, {root: _one(outputs)}, inputs, opts)

    def _roots_list(self, lists: Any, single: Any, opts: Any) -> tuple[dict[int, Tensor], int]:
        root = _root(opts)
        if root >= self.size():
            raise ValueError(f"root {root} is out of range: the ranks are 0 to {self.size() - 1}")
        if root != self.rank():
            return {}, root
        tensors = lists if isinstance(single, Tensor) else _one(lists)
        self._check_list(tensors)
        return dict(enumerate(tensors)), root

    def _check_list(self, items: Sequence[object]) -> None:
        if len(items) != self.size():
            raise ValueError(f"the list has {len(items)} entries, but needs {self.size()}")

    def _exchange(
        self, name: str, root: int, outputs: dict[int, Tensor], inputs: dict[int, Tensor], opts: Any
    ) -> Work:
        wanted = {peer: tensor_memory(tensor) for peer, tensor in outputs.items()}
        sent = {peer: _given(_apart(tensor, wanted.values())) for peer, tensor in inputs.items()}
        # An empty call of the same name takes its place in the order, and shows a mismatch.
        gang, nothing = self._gang, Memory.of(bytearray())
        handles = [gang.collective(OPERATION[name], True, nothing, nothing, 0, root)]
        handles += [gang.recv(True, each, peer, _LIST_TAG, True) for peer, each in wanted.items()]
        handles += [gang.send(True, each, peer, _LIST_TAG) for peer, each in sent.items()]
        return Work(handles, list(outputs.values()))

    def send(self, tensors: Tensors, dst: int, tag: int = 0) -> Work:
        tensor, dst, tag = _one(tensors), natural(dst, "the rank"), natural(tag, "the tag")
        return Work([self._gang.send(True, _given(tensor), dst, tag)], [tensor])

    def recv(self, tensors: Tensors, src: int | None, tag: int = 0) -> Work:
        tensor, src, tag = _one(tensors), src and natural(src, "the rank"), natural(tag, "the tag")
        return Work([self._gang.recv(True, tensor_memory(tensor), src, tag)], [tensor])

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self.recv(tensors, None, tag)

    # Their names before PyTorch 2.13.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced


def _replace(tensor: Tensor, values: Tensor) -> Work:
    with torch.no_grad():
        tensor.copy_(values)
    return Work([], [tensor])
