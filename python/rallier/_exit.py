"""What becomes of the calls that are under way when the program ends."""

import atexit
import os
import sys

from . import _native


def _end_calls_at_exit(owner: int) -> None:
    """Peers may need the calls that nobody has waited for. After a crash they must hear at once."""
    if os.getpid() == owner and not hasattr(sys, "last_value"):
        _native.end_tasks()


atexit.register(_end_calls_at_exit, os.getpid())
