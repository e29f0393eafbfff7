"""The seam for all that lists workers, such as the configuration file."""

from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple, Protocol

from messages.address import Address
from messages.config import WorkerSpec
from messages.fleet import Changed, Origin


class WorkerList(Protocol):
    @property
    def workers(self) -> Sequence[WorkerSpec]: ...


class PublishedList(Protocol):
    @property
    def value(self) -> WorkerList: ...

    def watch(self, watcher: Address[Changed]) -> None: ...


class WorkerSource(NamedTuple):
    """It publishes its whole list at each change. The last one stands if either side crashes."""

    origin: Origin
    latest: PublishedList
    run: Callable[[], Awaitable[None]] | None = None  # its actor, if it needs one


class Listed(NamedTuple):
    spec: WorkerSpec
    origin: Origin
    within: WorkerList


def listed_by(sources: Sequence[WorkerSource]) -> dict[str, Listed]:
    """By URL. A worker belongs to the first source that lists it."""
    listed: dict[str, Listed] = {}
    for origin, latest, _ in sources:
        for spec in latest.value.workers:
            listed.setdefault(spec.url, Listed(spec, origin, latest.value))
    return listed


def relisted(before: dict[str, Listed], now: dict[str, Listed]) -> list[Listed]:
    """Only these are applied, so one source's news never undoes edits of another's workers."""
    return [e for url, e in now.items() if url not in before or before[url].within is not e.within]
