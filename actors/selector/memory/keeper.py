"""Answers those who read the selector's memories, and takes in those of an earlier selector."""

import math
from collections import deque
from collections.abc import Iterator
from itertools import chain

from cachetools import LRUCache
from msgspec.structs import replace

from actors.runtime.replies import answer
from actors.runtime.told_time import ToldTime
from actors.selector.loads.cache_follower import CacheFollower
from actors.selector.loads.table import Table
from actors.selector.memory.recollection import Recollection
from actors.selector.memory.restoration import is_of_same_engine, restore_model, restore_target
from actors.selector.pressure.capacity import Capacity
from actors.selector.replicas.succession import Succession
from messages.address import Reply
from messages.fleet import Worker
from messages.memory import (
    Audience,
    Memory,
    ModelMemory,
    Recollect,
    SessionsMemory,
    TakeMemories,
    TargetMemory,
)

_AWAITED_SECS = 600.0  # for a piece's worker or model to appear
_MOST_AWAITING = 65536
_MOST_READERS = 16

_Taken = tuple[Memory, float]  # and when


class MemoryKeeper:
    """It works on one piece at a time, so that requests are served in between."""

    def __init__(self, table: Table, caches: CacheFollower, succession: Succession) -> None:
        self.due_at = math.inf
        self._table, self._caches, self._succession = table, caches, succession
        self._time = ToldTime()
        self._readers = LRUCache[int, Iterator[list[Memory]]](_MOST_READERS)
        self._for_successor = Recollection(table, self._time)
        self._salvaged: Iterator[list[Memory]] = iter(())
        self._due = deque[_Taken]()
        self._awaiting = deque[_Taken](maxlen=_MOST_AWAITING)
        self._givers: list[Reply[None]] = []
        self._workers: dict[str, Worker] = {}  # by URL, once they have been discovered

    def follow(self) -> None:
        """The table has a new fleet."""
        before = self._workers
        self._workers = {w.url: w for w in self._table.fleet.workers.values() if w.discovered}
        for url, worker in self._workers.items():
            if before.get(url, worker).facts.process not in (None, worker.facts.process):
                for target in self._table.targets[worker.id]:
                    target.cache.forget_contexts()
                    target.cache.capacity = Capacity()  # it may have lost its host tier, say
        if self._awaiting:
            self._due.extendleft(reversed(self._awaiting))
            self._awaiting.clear()
            self.due_at = -math.inf

    def salvage(self, table: Table) -> None:
        """Of a selector that crashed. If that fails too, the next one gets only what was read."""
        recollection = Recollection(table, self._time)
        self._salvaged = chain(recollection.of_models(), recollection.of_targets())
        self.due_at = -math.inf

    def tell(self, question: Recollect, now: float) -> None:
        self._time.now = now
        if question.begin:
            self._readers[question.reader] = self._pieces(question.begin)
        if not (pieces := self._readers.get(question.reader)):
            question.reply.close()  # it began before a crash, and must not think that it has all
            return
        if (some := next(pieces, None)) is None:
            del self._readers[question.reader]
        answer(question.reply, some)

    def take(self, given: TakeMemories, now: float) -> None:
        self._due.extend((memory, now) for memory in given.memories)
        self._givers.append(given.reply)
        self.due_at = -math.inf

    def restore_some(self, now: float, max_sessions: int) -> None:
        self._time.now = now
        while self._due:
            memory, taken_at = taken = self._due.popleft()
            if self._restore(_aged(memory, now - taken_at), now, max_sessions):
                return
            if now < taken_at + _AWAITED_SECS:
                self._awaiting.append(taken)
        if (some := next(self._salvaged, None)) is not None:
            self._due.extend((memory, now) for memory in some)
            return
        for reply in self._givers:
            answer(reply, None)
        self._givers, self.due_at = [], math.inf

    def _restore(self, memory: Memory, now: float, max_sessions: int) -> bool:
        """False if it has to wait."""
        match memory:
            case SessionsMemory():
                self._succession.take(memory.bound, None, now - memory.age_secs, max_sessions)
            case ModelMemory():
                if not (contexts := self._table.contexts.get(memory.model)):
                    return False
                restore_model(memory, contexts, now)
            case TargetMemory():
                if not (worker := self._workers.get(memory.url)):
                    return False
                target = self._table.target(worker.id, memory.rank)
                if target and is_of_same_engine(memory, worker.facts):
                    restore_target(memory, target, self._table, self._caches, now)
        return True

    def _pieces(self, audience: Audience) -> Iterator[list[Memory]]:
        if audience == "news":
            yield from self._for_successor.of_targets()
            return
        recollection = Recollection(self._table, self._time)
        if audience == "successor":
            self._for_successor = recollection
        else:
            for bound in self._succession.sessions(self._time):
                yield [SessionsMemory(bound)]
        yield from recollection.of_models()
        # What has yet to be put back is passed on, or two quick restarts would lose it.
        unplaced = [
            x for x in (*self._awaiting, *self._due) if self._time.now < x[1] + _AWAITED_SECS
        ]
        for memory, taken_at in unplaced:
            yield [_aged(memory, self._time.now - taken_at)]
        urls = {memory.url for memory, _ in unplaced if isinstance(memory, TargetMemory)}
        yield from recollection.of_targets(urls)


def _aged(memory: Memory, secs: float) -> Memory:
    return replace(memory, age_secs=memory.age_secs + secs)
