"""The options of one gang."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Options:
    """Options for a gang, or as ``pg_options`` for a process group. Members choose alike.

    One that is not set is the parent gang's, or else the default.

    Attributes:
        timeout: The seconds that a call may go without progress.
        high_priority: Its asynchronous calls and its traffic go ahead of other gangs'.
        reproducible: Reductions give the same bits whatever the backend, algorithm or bucketing.
        monitored: A barrier goes before every collective, so all absent ranks are named.
        compression: ``"bf16"`` or ``"int8"`` shrinks long floating-point sums and means between
            hosts. ``"none"`` turns a parent's off.
    """

    timeout: float | None = None
    high_priority: bool | None = None
    reproducible: bool | None = None
    monitored: bool | None = None
    compression: str | None = None
