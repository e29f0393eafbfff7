"""A replica that starts asks a running one for its memories, which are newer than any file.

It asks for a few pieces at a time, so the store never has to buffer many.
"""

import secrets
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractAsyncContextManager, aclosing, suppress
from typing import Literal

import msgspec
import trio
from cachetools import LRUCache
from coredis.exceptions import RedisError
from msgspec import Struct

from actors.runtime.failure import ActorFailure
from actors.runtime.replies import NoAnswer
from messages.memory import TargetMemory
from router.storage.cluster.store import RedisStore
from router.storage.memories import MemoryReader, SealedMemories

_OFFER_SECS, _ANSWER_SECS, _FETCH_SECS = 1.0, 5.0, 60.0
_RECONNECT_SECS = 2.0
_MOST_ASKERS = 16
_FAILURES = (ActorFailure, RedisError, OSError)  # the cluster actor reports the store's


class _Note(Struct, frozen=True):
    """One says "wanted", and all who can "offered". Then "next" and "told" take turns."""

    step: Literal["wanted", "offered", "next", "told"]
    asker: int
    teller: int = 0
    pieces: list[bytes] | None = None  # None after the last


class MemoryChannel:
    def __init__(
        self,
        connect: Callable[[], AbstractAsyncContextManager[RedisStore]],
        memories: SealedMemories,
    ) -> None:
        self._connect, self._memories = connect, memories
        self._id = secrets.randbits(53)
        self._has_prompts = False

    async def fetch(self) -> bool:
        """Whether another replica told of any prompt."""
        try:
            with trio.move_on_after(_OFFER_SECS) as waiting:
                async with self._connect() as store:
                    await self._ask(store, waiting)
                    waiting.cancel()
        except* _FAILURES:
            pass
        return self._has_prompts

    async def serve(self) -> None:
        while True:
            try:
                async with self._connect() as store:
                    await self._answer(store)
            except* _FAILURES:
                pass
            await trio.sleep(_RECONNECT_SECS)

    async def _ask(self, store: RedisStore, waiting: trio.CancelScope) -> None:
        if await _say(store, _Note("wanted", self._id)) < 2:  # only this one listens
            return
        teller, give_up_at = 0, trio.current_time() + _FETCH_SECS
        async with aclosing(_notes(store)) as notes:
            async for note in notes:
                awaited = ("told", teller) if teller else ("offered", note.teller)
                if (note.asker, note.step, note.teller) != (self._id, *awaited):
                    continue
                if teller and note.pieces is None:
                    return
                teller = note.teller
                waiting.deadline = min(trio.current_time() + _ANSWER_SECS, give_up_at)
                await self._take(note.pieces or [])
                await _say(store, _Note("next", self._id, teller))

    async def _take(self, pieces: list[bytes]) -> None:
        for piece in pieces:
            with suppress(ValueError):
                await self._memories.give(memory := self._memories.unseal(piece))
                self._has_prompts |= isinstance(memory, TargetMemory) and bool(memory.runs)

    async def _answer(self, store: RedisStore) -> None:
        readers = LRUCache[int, MemoryReader](_MOST_ASKERS)
        async with aclosing(_notes(store)) as notes:
            async for note in notes:
                if note.step == "wanted":
                    readers[note.asker] = self._memories.reader("later")
                    await _say(store, _Note("offered", note.asker, self._id))
                elif (note.step, note.teller) == ("next", self._id):
                    pieces = None
                    with suppress(NoAnswer, KeyError):
                        pieces = await readers[note.asker].read()
                    await _say(store, _Note("told", note.asker, self._id, pieces))


async def _say(store: RedisStore, note: _Note) -> int:
    return await store.announce(msgspec.msgpack.encode(note))


async def _notes(store: RedisStore) -> AsyncGenerator[_Note, None]:
    async for _, message in store.messages():
        try:
            note = msgspec.msgpack.decode(message, type=_Note)
        except (ValueError, RecursionError):
            continue
        yield note
