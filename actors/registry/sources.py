"""What lists workers: the configuration file, and the sources that discover them."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from actors.runtime.snapshots import Published
from messages.config import WorkerSpec
from messages.discovery import Listing, SourceState
from messages.fleet import Origin


class WorkerSource:
    """It publishes its whole list at each change. The last one stands if either side crashes."""

    origin: ClassVar[Origin]

    def __init__(self, place: str) -> None:
        self.place = place  # where it looks
        self.latest = Published(Listing())

    @property
    def state(self) -> SourceState:
        return self.latest.value.state

    async def run(self) -> None:
        raise NotImplementedError


class Listed(NamedTuple):
    spec: WorkerSpec
    origin: Origin
    withdrawn: bool = False
    moves_at: float | None = None


def listed_by(
    sources: Sequence[WorkerSource], configured: Sequence[WorkerSpec] = ()
) -> dict[str, Listed]:
    """By URL. A worker belongs to the configuration, or else to the first source that lists it."""
    listed = {spec.url: Listed(spec, "config") for spec in configured}
    for source in sources:
        latest = source.latest.value
        for spec in latest.workers:
            leaving = spec.url in latest.withdrawn, latest.withdrawn.get(spec.url)
            listed.setdefault(spec.url, Listed(spec, source.origin, *leaving))
    return listed


def relisted(before: dict[str, Listed], now: dict[str, Listed], reloaded: bool) -> list[Listed]:
    """Only these are applied, so news of one worker never undoes the API's edits of another."""
    return [
        each
        for url, each in now.items()
        if each != before.get(url) or (reloaded and each.origin == "config")
    ]
