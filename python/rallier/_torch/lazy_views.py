"""Keeps the result of a call from being lost in a lazily conjugated or negated view.

The dispatcher gives a backend a resolved copy of such a tensor. The operators of c10d do not say
that they write to their arguments, so it never copies the result back.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_any_only, tree_map_only


def _run(operator: Any, is_ours: Callable[[Any], object], *arguments: Any) -> Any:
    """Only calls that have such a view come here. The first argument holds the outputs."""
    group = next(each for each in arguments if isinstance(each, torch.ScriptObject))
    is_lost = tree_any_only(
        torch.Tensor, lambda each: each.is_conj() or each.is_neg(), arguments[0]
    )
    if is_lost and is_ours(dist.ProcessGroup.unbox(group)):
        raise ValueError("the output is a lazy view: call resolve_conj() and resolve_neg() on it")
    resolved = tree_map_only(
        torch.Tensor, lambda each: each.resolve_conj().resolve_neg(), arguments
    )
    return operator(*resolved)


@functools.cache
def refuse_as_outputs(is_ours: Callable[[Any], object]) -> torch.library.Library:
    """It lasts as long as the library that it returns, which the cache keeps."""
    library = torch.library.Library("c10d", "IMPL")
    names = (each.partition("::") for each in torch._C._dispatch_get_all_op_names())
    for name in [name for space, _, name in names if space == "c10d" and name.endswith("_")]:
        kernel = functools.partial(_run, getattr(torch.ops.c10d, name).default, is_ours)
        for key in ("Conjugate", "Negative"):
            library.impl(name, kernel, key)
    return library
