"""Training that outlives lost ranks, and takes new ones in.

`State` holds what must survive. A function under `run` is called again after every change of
members, with every rank at the last `State.commit` that all of them reached.
"""

from ._run import run
from ._state import State

__all__ = ["State", "run"]
