"""Asks the workers again for their models, when a request names one that none has listed."""

from contextlib import suppress

import trio

from actors.runtime.replies import NoAnswer, ask
from actors.runtime.snapshots import Published
from messages.fleet import Fleet, Worker, WorkerFacts
from messages.load import Rediscover

_PAUSE_SECS = 1.0  # between rounds of rediscovery
_ROUND_SECS = 0.5
_WORKERS_A_ROUND = 64
_NAMES_A_ROUND = 1024
_LONGEST_NAME = 512  # discovery keeps none longer


def _serves(fleet: Fleet, name: str) -> bool:
    return name in fleet.models or name in fleet.adapters or name in fleet.aliases


class Rediscovery:
    """An unknown name may have been loaded a moment ago. Those who ask for one share a round."""

    def __init__(self, fleet: Published[Fleet]) -> None:
        self.fleet = fleet
        self._wanted: set[str] = set()
        self._just_sought: set[str] = set()
        self._due, self._done = trio.Event(), trio.Event()
        self._turn = 0

    async def look_for(self, name: str) -> None:
        """Return once the fleet has the name, or the workers have been asked for it."""
        hopeless = name in self._just_sought or len(name) > _LONGEST_NAME
        if not (hopeless or _serves(self.fleet.value, name) or len(self._wanted) >= _NAMES_A_ROUND):
            self._wanted.add(name)
            self._due.set()
            with trio.move_on_after(_PAUSE_SECS + 2 * _ROUND_SECS):
                await self._done.wait()

    async def run(self) -> None:
        while True:
            self._just_sought = set()
            await self._due.wait()
            names, done = self._wanted, self._done
            self._wanted, self._due, self._done = set(), trio.Event(), trio.Event()
            with trio.move_on_after(_ROUND_SECS):
                async with trio.open_nursery() as asking:
                    for worker in self._next_workers():
                        asking.start_soon(self._ask, worker, names)
            done.set()
            self._just_sought = names
            await trio.sleep(_PAUSE_SECS)

    def _next_workers(self) -> list[Worker]:
        """A large fleet takes turns. Workers that have never answered are being probed anyway."""
        known = [worker for worker in self.fleet.value.workers.values() if worker.discovered]
        first = self._turn % max(len(known), 1)
        self._turn = first + _WORKERS_A_ROUND
        return (known[first:] + known[:first])[:_WORKERS_A_ROUND]

    async def _ask(self, worker: Worker, names: set[str]) -> None:
        with suppress(NoAnswer):
            facts: WorkerFacts | None = await ask(worker.tracker, Rediscover)
            found = names & {*facts.models, *facts.adapters, *facts.aliases} if facts else ()
            while not all(_serves(self.fleet.value, name) for name in found):
                await trio.sleep(0.005)  # the registry is about to publish them
