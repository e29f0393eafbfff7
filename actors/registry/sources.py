"""The seam for all that lists workers: the configuration file, and discovery."""

from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from actors.runtime.snapshots import Published
from messages.config import Config, WorkerSpec
from messages.discovery import Listing
from messages.fleet import Origin


class WorkerSource(NamedTuple):
    """It publishes its whole list at each change. The last one stands if either side crashes."""

    origin: Origin
    latest: Published[Config] | Published[Listing]
    run: Callable[[], Awaitable[None]] | None = None  # its actor, if it needs one
    place: str = ""  # where it looks

    @property
    def state(self) -> str:
        return self.latest.value.state if isinstance(self.latest.value, Listing) else "live"


class Listed(NamedTuple):
    spec: WorkerSpec
    origin: Origin
    withdrawn: bool


def listed_by(sources: Sequence[WorkerSource]) -> dict[str, Listed]:
    """By URL. A worker belongs to the first source that lists it."""
    listed: dict[str, Listed] = {}
    for source in sources:
        latest = source.latest.value
        withdrawn = latest.withdrawn if isinstance(latest, Listing) else ()
        for spec in latest.workers:
            listed.setdefault(spec.url, Listed(spec, source.origin, spec.url in withdrawn))
    return listed


def relisted(before: dict[str, Listed], now: dict[str, Listed], reloaded: bool) -> list[Listed]:
    """Only these are applied, so news of one worker never undoes the API's edits of another."""
    return [
        each
        for url, each in now.items()
        if each != before.get(url) or (reloaded and each.origin == "config")
    ]
