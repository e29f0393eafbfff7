"""Finds workers in a file, in DNS and in Kubernetes. Each source is an actor."""

from collections.abc import Sequence

import trio

from actors.registry import WorkerSource
from actors.runtime.failure import open_helpers
from messages.config import DiscoverySettings
from messages.discovery import Listing, SourceStatus
from router.discovery.dns import DnsSource
from router.discovery.file import FileSource
from router.discovery.kubernetes import KubernetesSource
from router.discovery.source import Source

__all__ = ["Discovery", "list_once", "statuses_of"]

_KINDS: tuple[type[Source], ...] = (FileSource, DnsSource, KubernetesSource)


class Discovery:
    """The sources that the configuration names, from one reload to the next."""

    def __init__(self) -> None:
        self._running: list[Source] = []

    def sources_for(self, tables: Sequence[DiscoverySettings]) -> list[Source]:
        """A source that was moved or edited keeps its workers until it has answered."""
        before = self._running
        wanted = [next(k for k in _KINDS if getattr(table, k.origin))(table) for table in tables]
        by_place = {source.place: source for source in before}
        places = {source.place for source in wanted}
        replaced = (source for source in before if source.place not in places)
        for position, source in enumerate(wanted):
            if position < len(before) and before[position].settings == source.settings:
                wanted[position] = before[position]
            elif earlier := by_place.get(source.place) or next(replaced, None):
                listing = earlier.latest.value
                source.latest.publish(Listing(listing.workers, listing.withdrawn))
        self._running = wanted
        return wanted


def statuses_of(sources: Sequence[WorkerSource]) -> list[SourceStatus]:
    return [
        SourceStatus(
            name=f"source:{number}",
            origin=source.origin,
            place=source.place,
            state=source.state,
            workers=len(source.latest.value.workers),
            finding=source.latest.value.finding,
        )
        for number, source in enumerate(sources, 1)
    ]


async def list_once(sources: Sequence[WorkerSource]) -> None:
    """Run them until each has answered or failed, which their own deadlines see to."""
    async with open_helpers() as helpers:
        for source in sources:
            helpers.start_soon(source.run)
        while any(source.state == "starting" for source in sources):
            await trio.sleep(0.02)
