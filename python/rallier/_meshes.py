"""Gangs for data, tensor and pipeline parallelism."""

from dataclasses import dataclass

from ._arrays import natural
from ._gang import Gang


@dataclass(frozen=True)
class HybridGangs:
    """The two halves of a dp gang: ranks that share one copy, and those with the same shard."""

    sharded: Gang
    replicated: Gang


@dataclass(frozen=True)
class Mesh:
    """This rank's gangs. In the root's ranks, tp varies fastest and pp slowest."""

    root: Gang
    dp: Gang
    tp: Gang
    pp: Gang

    def hybrid(self, shard_size: int) -> HybridGangs:
        """Splits the dp gang for hybrid sharding. Every member calls it."""
        gangs = self.dp._native.hybrid(natural(shard_size, "the shard size"))
        return HybridGangs(*map(self.root._child, gangs))


def setup_parallel_gangs(root: Gang, tp: int = 1, pp: int = 1) -> Mesh:
    """Divides `root` into a mesh. Every member calls it."""
    return Mesh(root, *map(root._child, root._native.mesh(natural(tp, "tp"), natural(pp, "pp"))))


def fake_gangs() -> Mesh:
    """A mesh for a process that runs alone."""
    return setup_parallel_gangs(Gang.fake())
