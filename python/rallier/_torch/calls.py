"""The collectives and messages of a c10d backend, on a gang."""

from collections.abc import Sequence
from datetime import timedelta
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import Backend, ReduceOp
from torch.autograd.graph import increment_version

from .. import _native
from .._arrays import OPERATION, REDUCTION, natural, tensor_memory, widened_memory
from .._native import Handle
from .work import Work

_OPS = {
    ReduceOp.SUM: REDUCTION["Sum"],
    ReduceOp.AVG: REDUCTION["Mean"],
    ReduceOp.PRODUCT: REDUCTION["Product"],
    ReduceOp.MIN: REDUCTION["Min"],
    ReduceOp.MAX: REDUCTION["Max"],
    ReduceOp.BAND: REDUCTION["BitAnd"],
    ReduceOp.BOR: REDUCTION["BitOr"],
    ReduceOp.BXOR: REDUCTION["BitXor"],
}
_ALL_REDUCE, _ALL_GATHER = OPERATION["all_reduce"], OPERATION["all_gather"]
_REDUCE_SCATTER = OPERATION["reduce_scatter"]
_SUM, _SUM_CODE = ReduceOp.SUM, REDUCTION["Sum"]
_NO_TIME = timedelta()

Tensors = Sequence[Tensor]


def _one(items: Sequence[Any]) -> Any:
    """PyTorch passes a list with one entry for each device."""
    if len(items) != 1:
        raise ValueError(f"rallier takes one tensor for each rank, but {len(items)} were given")
    return items[0]


def _op(opts: Any) -> int:
    given = opts.reduceOp
    # This comparison takes a quarter of the time of the look-up.
    if given == _SUM:
        return _SUM_CODE
    op = given.op
    try:
        return _OPS[op]
    except KeyError:
        known = ", ".join(each.name for each in _OPS)
        raise ValueError(f"rallier reduces with {known}, not {op.name}") from None


def _root(opts: Any) -> int:
    return natural(opts.rootRank, "the root")


def _timeout(opts: Any) -> float | None:
    timeout = opts.timeout
    return timeout.total_seconds() if timeout > _NO_TIME else None


def _work(opts: Any, handles: Sequence[Handle | None], result: Tensors) -> Work | None:
    """A synchronous call has ended already. As with NCCL, it has no work, which saves time."""
    return Work(handles, result) if opts.asyncOp else None


def _is_narrow_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize == 1


def _check_blocks(whole: Tensor, block: Tensor, size: int) -> None:
    """`whole` is flat, or has the blocks stacked or joined along its first dimension."""
    outer, inner = whole.shape, block.shape
    if len(outer) < 2 or outer[1:] == inner[1:] or not whole.numel():
        return
    if outer[0] != size or not (len(inner) < 2 or _axes(outer[1:]) == _axes(inner)):
        raise ValueError(
            f"a tensor of shape {list(outer)} is not {size} of shape {list(inner)}, stacked or "
            "joined along the first dimension"
        )


def _check_shapes(tensors: Tensors, own: Tensor) -> None:
    """Ranks may differ in size, but the same elements in another shape would be scrambled."""
    shape, count = own.shape, own.numel()
    for each in tensors:
        if each.shape != shape and each.numel() == count > 0 and _axes(each.shape) != _axes(shape):
            raise ValueError(f"the tensors' shapes differ: {list(each.shape)} and {list(shape)}")


def _axes(shape: Sequence[int]) -> list[int]:
    return [length for length in shape if length != 1]


def _overlap(tensors: Tensors) -> bool:
    """Whether some of them may share memory, as the gradients of tied weights do."""
    spans = sorted(
        tensor_memory(each).span() for each in tensors if not each.is_sparse and each.numel()
    )
    return any(start < end for (_, end), (start, _) in pairwise(spans))


def _check_apart(outputs: Tensors) -> None:
    if _overlap([each for each in outputs if each.is_contiguous()]):
        raise ValueError("two of the outputs overlap: give each call a tensor of its own")


def _replace(tensor: Tensor, values: Tensor) -> None:
    with torch.no_grad():
        tensor.copy_(values)


class Calls(Backend):
    """The methods have the names and arguments with which PyTorch's PyBackend.hpp calls them.

    Outputs get a new version where Gloo's do, so that autograd notices one that it had saved.
    """

    def __init__(self, gang: _native.Gang) -> None:
        super().__init__(gang.rank, gang.size)
        self.gang = gang

    def barrier(self, opts: Any) -> Work | None:
        barrier = OPERATION["barrier"]
        handle = self.gang.collective(barrier, opts.asyncOp, None, timeout=_timeout(opts))
        return _work(opts, [handle], [])

    def broadcast(self, tensors: Tensors, opts: Any) -> Work | None:
        handle = self.gang.collective(
            OPERATION["broadcast"],
            opts.asyncOp,
            _one(tensors),
            None,
            0,
            _root(opts),
            _timeout(opts),
        )
        return Work([handle], tensors) if handle else None

    def allreduce(self, tensors: Tensors, opts: Any) -> Work | None:
        # The commonest call of all, so the usual arguments take no call of a helper.
        later, timeout = opts.asyncOp, opts.timeout
        op = _SUM_CODE if opts.reduceOp == _SUM else _op(opts)
        tensor = tensors[0] if len(tensors) == 1 else _one(tensors)
        timeout = timeout.total_seconds() if timeout > _NO_TIME else None
        handle = self._reduce(_ALL_REDUCE, later, tensor, op, 0, timeout)
        return Work([handle], tensors) if later else None

    allreduce_sparse = allreduce

    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> Work | None:
        later, op, timeout = opts.asyncOp, _op(opts), _timeout(opts)
        if _overlap(tensors):
            # What they share would be reduced twice, so each is reduced from a copy, at once.
            self.gang.wait_for_earlier_calls()
            copies = [each.detach().clone() for each in tensors]
            self._reduce_many(False, copies, op, timeout)
            for tensor, copy in zip(tensors, copies, strict=True):
                _replace(tensor, copy)
            return _work(opts, [], tensors)
        return _work(opts, self._reduce_many(later, tensors, op, timeout), tensors)

    def _reduce_many(
        self, later: bool, tensors: Tensors, op: int, timeout: float | None
    ) -> list[Handle | None]:
        """One call for each dtype, and one for each tensor that must be converted first."""
        converted = []
        by_dtype: dict[torch.dtype, list[_native.Memory]] = {}
        for each in tensors:
            if each.is_sparse or _is_narrow_float(each):
                converted.append(each)
            else:
                by_dtype.setdefault(each.dtype, []).append(tensor_memory(each))
        handles = [self._reduce(_ALL_REDUCE, later, each, op, 0, timeout) for each in converted]
        return handles + [
            self.gang.collective_on_lists(_ALL_REDUCE, later, memories, [], op, 0, timeout)
            for memories in by_dtype.values()
        ]

    def reduce(self, tensors: Tensors, opts: Any) -> Work | None:
        handle = self._reduce(
            OPERATION["reduce"], opts.asyncOp, _one(tensors), _op(opts), _root(opts), _timeout(opts)
        )
        return _work(opts, [handle], tensors)

    def _reduce(
        self, operation: int, later: bool, tensor: Tensor, op: int, root: int, timeout: float | None
    ) -> Handle | None:
        try:
            return self.gang.collective(operation, later, tensor, None, op, root, timeout)
        except ValueError:
            is_sparse = tensor.is_sparse and operation == _ALL_REDUCE
            if not tensor.is_cpu or not (is_sparse or _is_narrow_float(tensor)):
                raise
        # These were refused before any byte moved. They are converted, and reduced at once.
        self.gang.wait_for_earlier_calls()
        if is_sparse:
            _replace(tensor, self._sparse_reduction(tensor, op, timeout))
        else:
            tensor_memory(tensor)  # It refuses a tensor whose storage is gone.
            wide = tensor.detach().float().contiguous()
            self.gang.collective(
                operation, False, widened_memory(wide, tensor), None, op, root, timeout
            )
            _replace(tensor, wide)
        return None

    def _sparse_reduction(self, tensor: Tensor, op: int, timeout: float | None) -> Tensor:
        if op not in (REDUCTION["Sum"], REDUCTION["Mean"]):
            raise ValueError("sparse tensors take SUM and AVG")

        def gather(outputs: Tensors, input: Tensor) -> None:
            memories = [*map(tensor_memory, outputs)], [tensor_memory(input)]
            self.gang.collective_on_lists(_ALL_GATHER, False, *memories, timeout=timeout)

        own, size = tensor.detach().coalesce(), self.gang.size
        shapes = torch.empty(size, 2 + own.dim(), dtype=torch.int64)
        gather(shapes.unbind(), torch.tensor([own._nnz(), own.sparse_dim(), *own.shape]))
        if (shapes[:, 1:] != shapes[0, 1:]).any():
            raise ValueError(f"the ranks' sparse tensors differ in shape: {shapes[:, 2:].tolist()}")
        counts = shapes[:, 0].tolist()
        indices = own.indices().new_empty(sum(counts), own.sparse_dim())
        values = own.values().new_empty(sum(counts), *own.values().shape[1:])
        gather(indices.split(counts), own.indices().t())
        gather(values.split(counts), own.values())
        total = torch.sparse_coo_tensor(indices.t(), values, own.shape, check_invariants=True)
        return total.coalesce() / size if op == REDUCTION["Mean"] else total.coalesce()

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work | None:
        handle = self._all_gather(output, input, opts)
        return Work([handle], [output]) if handle else None

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any
    ) -> Work | None:
        pairs = list(zip(outputs, inputs, strict=True))
        _check_apart(outputs)
        return _work(opts, [self._all_gather(*pair, opts) for pair in pairs], outputs)

    def _all_gather(self, output: Tensor, input: Tensor, opts: Any) -> Handle | None:
        memories = tensor_memory(output), tensor_memory(input)
        _check_blocks(output, input, self.gang.size)
        increment_version(output)
        return self.gang.collective(_ALL_GATHER, opts.asyncOp, *memories, 0, 0, _timeout(opts))

    def allgather(self, output_lists: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work | None:
        return self.allgather_coalesced(
            [[each] for each in _one(output_lists)], [_one(inputs)], opts
        )

    def allgather_coalesced(
        self, output_lists: Sequence[Tensors], inputs: Tensors, opts: Any
    ) -> Work | None:
        """`output_lists[r][i]` gets rank r's `inputs[i]`."""
        if any(len(outputs) != len(inputs) for outputs in output_lists):
            raise ValueError(f"each list of outputs must have {len(inputs)} tensors, as the input")
        handles = []
        for input, *outputs in zip(inputs, *output_lists, strict=True):
            _check_shapes(outputs, input)
            handles.append(self._on_lists("all_gather", outputs, [input], opts))
        return _work(opts, handles, [tensor for outputs in output_lists for tensor in outputs])

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any) -> Work | None:
        return _work(opts, [self._reduce_scatter(output, input, opts)], [output])

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any
    ) -> Work | None:
        pairs = list(zip(outputs, inputs, strict=True))
        _check_apart(outputs)
        return _work(opts, [self._reduce_scatter(*pair, opts) for pair in pairs], outputs)

    def _reduce_scatter(self, output: Tensor, input: Tensor, opts: Any) -> Handle | None:
        memories = tensor_memory(output), tensor_memory(input)
        _check_blocks(input, output, self.gang.size)
        increment_version(output)
        if _is_narrow_float(input):
            self._reduce_scatter_widened(
                output, input.detach().flatten().chunk(self.gang.size), opts
            )
            return None
        op, timeout = _op(opts), _timeout(opts)
        return self.gang.collective(_REDUCE_SCATTER, opts.asyncOp, *memories, op, 0, timeout)

    def reduce_scatter(
        self, outputs: Tensors, input_lists: Sequence[Tensors], opts: Any
    ) -> Work | None:
        output, inputs = _one(outputs), _one(input_lists)
        _check_shapes(inputs, output)
        if _is_narrow_float(output):
            self._reduce_scatter_widened(output, inputs, opts)
            return _work(opts, [], outputs)
        handle = self._on_lists("reduce_scatter", outputs, inputs, opts, op=_op(opts))
        return _work(opts, [handle], outputs)

    def _reduce_scatter_widened(self, output: Tensor, inputs: Tensors, opts: Any) -> None:
        self.gang.wait_for_earlier_calls()
        wide = torch.empty(output.shape, dtype=torch.float32)
        parts = [widened_memory(each.detach().float().contiguous(), each) for each in inputs]
        memories = [widened_memory(wide, output)], parts
        self.gang.collective_on_lists(
            _REDUCE_SCATTER, False, *memories, _op(opts), 0, _timeout(opts)
        )
        _replace(output, wide)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        opts: Any,
    ) -> Work | None:
        # Ranks with even splits may meet ranks with uneven ones, so there are always counts.
        memories = tensor_memory(output), tensor_memory(input)
        counts = self._counts(output, output_splits), self._counts(input, input_splits)
        handle = self.gang.collective(
            OPERATION["all_to_all"], opts.asyncOp, *memories, 0, 0, _timeout(opts), counts
        )
        return Work([handle], [output]) if handle else None

    def _counts(self, tensor: Tensor, splits: Sequence[int]) -> list[int]:
        rows, size = tensor.size(0) if tensor.dim() else 1, self.gang.size
        if not splits and rows % size:
            raise ValueError(f"{rows} rows do not divide among {size} ranks: give split sizes")
        if splits and (sum(splits) != rows or min(splits) < 0):
            raise ValueError(f"the split sizes {splits} do not make the tensor's {rows} rows")
        row = tensor.numel() // max(rows, 1)
        return [split * row for split in splits] or [rows // size * row] * size

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work | None:
        if (rank := self.gang.rank) < min(len(outputs), len(inputs)):
            _check_shapes([outputs[rank]], inputs[rank])
        return _work(opts, [self._on_lists("all_to_all", outputs, inputs, opts)], outputs)

    def gather(self, output_lists: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work | None:
        outputs = self._list_at_root(output_lists, _one(inputs), opts)
        handle = self._on_lists("gather", outputs, inputs, opts, root=_root(opts))
        return _work(opts, [handle], outputs)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work | None:
        memories = tensor_memory(output), tensor_memory(input)
        _check_blocks(output, input, self.gang.size)
        increment_version(output)
        handle = self.gang.collective(
            OPERATION["gather"], opts.asyncOp, *memories, 0, _root(opts), _timeout(opts)
        )
        return Work([handle], [output]) if handle else None

    def scatter(self, outputs: Tensors, input_lists: Sequence[Tensors], opts: Any) -> Work | None:
        inputs = self._list_at_root(input_lists, _one(outputs), opts)
        handle = self._on_lists("scatter", outputs, inputs, opts, root=_root(opts))
        return _work(opts, [handle], outputs)

    def _list_at_root(self, lists: Sequence[Tensors], own: Tensor, opts: Any) -> Tensors:
        tensors: Tensors = _one(lists) if opts.rootRank == self.gang.rank else []
        _check_shapes(tensors, own)
        return tensors

    def _on_lists(
        self, name: str, outputs: Tensors, inputs: Tensors, opts: Any, op: int = 0, root: int = 0
    ) -> Handle | None:
        memories = [*map(tensor_memory, outputs)], [*map(tensor_memory, inputs)]
        if name != "scatter":
            increment_version(outputs)
        return self.gang.collective_on_lists(
            OPERATION[name], opts.asyncOp, *memories, op, root, _timeout(opts)
        )

    def send(self, tensors: Tensors, dst: int, tag: int) -> Work:
        message = tensor_memory(_one(tensors)), natural(dst, "the rank")
        return Work([self.gang.start_message(message, None, natural(tag, "the tag"))], tensors)

    def recv(self, tensors: Tensors, src: int | None, tag: int) -> Work:
        """`dist.recv` gives no length, so the message must fill the tensor."""
        message = tensor_memory(_one(tensors)), src and natural(src, "the rank")
        handle = self.gang.start_message(None, message, natural(tag, "the tag"), exact=True)
        return Work([handle], tensors)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self.recv(tensors, None, tag)
