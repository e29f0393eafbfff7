"""What all sources share: the last good list stands, and a failure is reported and tried again."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import ClassVar

import structlog
import trio
from msgspec.structs import replace

from actors.findings import Cause
from actors.registry import WorkerSource
from messages.config import DiscoverySettings, WorkerSpec
from messages.discovery import Listing

log = structlog.get_logger()

MOST_WORKERS = 10_000  # of one source
ANSWER_SECS = 10.0
_DETAIL_CHARACTERS = 400


class SourceError(Exception):
    def __init__(self, cause: Cause, detail: str) -> None:
        super().__init__(detail[:_DETAIL_CHARACTERS])
        self.cause = cause


def require_at_most(count: int) -> None:
    if count > MOST_WORKERS:
        raise SourceError(Cause.source_too_large, f"it lists over {MOST_WORKERS:,} workers")


class Source(WorkerSource, ABC):
    """Its `origin` is also the name of its setting."""

    pause_secs: ClassVar[float]  # between two looks

    def __init__(self, settings: DiscoverySettings) -> None:
        super().__init__(str(getattr(settings, self.origin)))
        self.settings = settings

    @abstractmethod
    async def look(self) -> None:
        """Call `found`, once or at each change. Raises `SourceError`."""

    async def run(self) -> None:
        while True:
            try:
                await self.look()
            except SourceError as error:
                self._failed(error.cause, str(error))
            except Exception:
                self._failed(Cause.crash, "its actor crashed")
                raise
            await trio.sleep(self.pause_secs)

    def found(
        self,
        workers: Iterable[WorkerSpec],
        withdrawn: Mapping[str, float | None] = {},
        *,
        live: bool = True,
    ) -> None:
        """Unless `live`, the list is used but does not end a failure."""
        listing, before = Listing(tuple(workers), dict(withdrawn), "live"), self.latest.value
        if not live:
            listing = replace(listing, state=before.state, finding=before.finding)
        if listing != before:
            log.info("workers discovered", source=self.place, workers=len(listing.workers))
            self.latest.publish(listing)

    def _failed(self, cause: Cause, reason: str) -> None:
        before = self.latest.value
        detail = f"{self.place}: {reason.rstrip('.')}. Its last list stands."
        finding = cause(detail, title="A source of workers is failing")
        if finding != before.finding:
            log.warning("discovery failed", source=self.place, error=reason, remedy=finding.remedy)
            self.latest.publish(replace(before, state="failing", finding=finding))
