"""Tells the approximate indexes which prompts were sent where, and which of them have ended."""

import math
from collections.abc import Collection

from actors.selector.loads.table import Table
from messages.fleet import IndexerAddress, Worker
from messages.routing import Booked, Routed, StillRunning

_QUIET_SECS = 1.0


class Recorder:
    """An end travels with the model's next `Routed`, so a request costs no message for it."""

    def __init__(self, table: Table, running: Collection[int]) -> None:
        self._table = table
        self._running = running  # attempts
        self._ended: dict[str, list[int]] = {}  # by model: not yet told
        self._quiet_at = math.inf

    def sent(
        self,
        indexer: IndexerAddress,
        booked: Booked,
        worker: Worker,
        rough: list[int],
        per_block: float,
    ) -> None:
        ended = self._ended.pop(booked.model, [])
        indexer.queries.offer(
            Routed(
                worker.id, worker.incarnation, booked.rank, rough, per_block, booked.attempt, ended
            )
        )

    def ended(self, booked: Booked, now: float) -> None:
        if not self._ended:
            self._quiet_at = now + _QUIET_SECS
        self._ended.setdefault(booked.model, []).append(booked.attempt)

    def settle(self, now: float) -> None:
        """Tell of the ends that no request has followed."""
        if self._ended and now >= self._quiet_at:
            self.reconcile(self._ended)
            self._ended.clear()

    def reconcile(self, models: Collection[str]) -> None:
        """This also makes up for the ends that a full mailbox or a crash has lost."""
        running = StillRunning(frozenset(self._running))
        for model in models:
            if (pools := self._table.fleet.models.get(model)) and pools.indexer:
                pools.indexer.queries.offer(running)
