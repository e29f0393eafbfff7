"""The selector's memories as sealed bytes, for the state folder, a successor or a replica."""

from contextlib import suppress
from functools import partial
from itertools import count

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from actors.runtime.replies import NoAnswer, ask
from messages.address import Address
from messages.inboxes import SelectorInbox
from messages.memory import MEMORY_VERSION, Audience, Memory, Recollect, TakeMemories

_SEAL_BYTES = 8
_DECODER = msgspec.msgpack.Decoder[Memory](Memory)
_readers = count()


class SealedMemories:
    """A seal breaks with damage, and under another version or shared key, whose hashes differ."""

    def __init__(self, selector: Address[SelectorInbox], key_seed: int) -> None:
        self.any_given = False
        self._selector = selector
        self._seed = xxh3_64_intdigest(b"memory %d" % MEMORY_VERSION, key_seed)

    def reader(self, audience: Audience) -> "MemoryReader":
        return MemoryReader(self._selector, audience, self._seed)

    def unseal(self, piece: bytes, age_secs: float = 0.0) -> Memory:
        """Raises ValueError."""
        body = memoryview(piece)[_SEAL_BYTES:]
        if piece[:_SEAL_BYTES] != xxh3_64_digest(body, self._seed):
            raise ValueError("it is damaged, or was made with another shared key")
        memory = _DECODER.decode(body)
        return replace(memory, age_secs=memory.age_secs + age_secs)

    async def give(self, *memories: Memory) -> None:
        """Returns once the selector has put back all that it can, of earlier ones too."""
        self.any_given |= bool(memories)
        with suppress(NoAnswer):
            await ask(self._selector, partial(TakeMemories, list(memories)))


class MemoryReader:
    def __init__(self, selector: Address[SelectorInbox], audience: Audience, seed: int) -> None:
        self._selector, self._seed, self._number = selector, seed, next(_readers)
        self._begin: Audience | None = audience

    async def read(self) -> list[bytes] | None:
        """The next few pieces, or None after the last. Raises `NoAnswer`."""
        question, self._begin = partial(Recollect, self._number, self._begin), None
        memories: list[Memory] | None = await ask(self._selector, question)
        if memories is None:
            return None
        bodies = map(msgspec.msgpack.encode, memories)
        return [xxh3_64_digest(body, self._seed) + body for body in bodies]
