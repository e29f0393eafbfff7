"""Finds workers in a file, in DNS and in Kubernetes. Each source is an actor."""

from collections.abc import Sequence

import trio

from actors.registry import WorkerSource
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
        self._running: list[tuple[Source, WorkerSource]] = []

    def sources_for(self, tables: Sequence[DiscoverySettings]) -> list[WorkerSource]:
        """A source that was moved or edited keeps its workers until it has answered."""
        before, self._running = self._running, []
        wanted = [next(k for k in _KINDS if getattr(table, k.origin))(table) for table in tables]
        by_place = {source.place: source for source, _ in before}
        places = {source.place for source in wanted}
        replaced = (source for source, _ in before if source.place not in places)
        for position, source in enumerate(wanted):
            if position < len(before) and before[position][0].settings == source.settings:
                self._running.append(before[position])
                continue
            if earlier := by_place.get(source.place) or next(replaced, None):
                listing = earlier.latest.value
                source.latest.publish(Listing(listing.workers, listing.withdrawn))
            seam = WorkerSource(source.origin, source.latest, source.run, source.place)
            self._running.append((source, seam))
        return [seam for _, seam in self._running]


def statuses_of(sources: Sequence[WorkerSource]) -> list[SourceStatus]:
    actors = (source for source in sources if source.run)
    return [
        SourceStatus(
            name=f"source:{number}",
            origin=source.origin,
            place=source.place,
            state=listing.state,
            workers=len(listing.workers),
            finding=listing.finding,
        )
        for number, source in enumerate(actors, 1)
        if isinstance(listing := source.latest.value, Listing)
    ]


async def list_once(sources: Sequence[WorkerSource]) -> None:
    """Run them until each has answered or failed, which their own deadlines see to."""
    async with trio.open_nursery() as nursery:
        for run in filter(None, (source.run for source in sources)):
            nursery.start_soon(run)
        while any(source.state == "starting" for source in sources):
            await trio.sleep(0.02)
        nursery.cancel_scope.cancel()
