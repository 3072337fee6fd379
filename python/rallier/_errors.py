"""The exception for failures of communication."""

from collections.abc import Sequence


class GangError(RuntimeError):
    """A gang, or a call to a server, has failed. A refused argument is a `ValueError` instead.

    Attributes:
        kind: What happened, such as "Died", "Unresponsive", "Mismatch" or "Timeout".
        operation: The call that failed.
        rank: The first rank at fault, counted within the gang, or None.
        ranks: Every rank at fault.
    """

    __module__ = "rallier"

    def __init__(
        self, message: str, kind: str = "", operation: str = "", ranks: Sequence[int] = ()
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.operation = operation
        self.ranks = tuple(ranks)
        self.rank = ranks[0] if ranks else None
