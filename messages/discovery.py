"""What a source of workers has found, and how it is doing."""

from typing import Literal

from msgspec import Struct

from messages.config import WorkerSpec
from messages.findings import Finding
from messages.fleet import Origin

SourceState = Literal["starting", "live", "failing"]


class Listing(Struct, frozen=True):
    """A source's last good list. It stands while the source fails."""

    workers: tuple[WorkerSpec, ...] = ()
    # The URLs of those that must get no new request, and the Unix time when their streams move.
    withdrawn: dict[str, float | None] = {}
    state: SourceState = "starting"
    finding: Finding | None = None


class SourceStatus(Struct, frozen=True, kw_only=True):
    name: str  # of its actor
    origin: Origin
    place: str  # the file, the DNS name, or the pods' namespace and selector
    state: SourceState
    workers: int
    finding: Finding | None


class SourceList(Struct, frozen=True):
    sources: list[SourceStatus]
