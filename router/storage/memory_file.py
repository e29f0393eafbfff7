"""Keeps the selector's memories in the state folder. Losing the file only costs a cold start.

It has a head, and then sealed pieces, each after its length. A length of 0 ends it. A thread reads
or writes one piece at a time, so the whole is never in memory.
"""

import struct
import time
from pathlib import Path
from typing import BinaryIO

import structlog
import trio

from actors.runtime.replies import NoAnswer
from messages.memory import MEMORY_VERSION
from router.storage.memories import SealedMemories
from router.storage.state_folder import replacing

log = structlog.get_logger()

_MAGIC = b"warmroute memory"
_HEAD = struct.Struct("<16sIQ")  # that, the version, and Unix time in milliseconds
_LENGTH = struct.Struct("<I")
_MOST_BYTES, _MOST_PIECE_BYTES = 256 * 2**20, 8 * 2**20
_STALE_SECS = 24 * 3600.0
_CLOCK_STEP_SECS = 60.0  # a file from further in the future has an unknown age
# A larger file is written less often, to spare the disk.
_SHORTEST_PAUSE_SECS, _LONGEST_PAUSE_SECS, _BYTES_A_SECOND = 10.0, 40.0, 50_000


class MemoryFile:
    def __init__(self, folder: Path, memories: SealedMemories) -> None:
        self.path = folder / "memory.bin"
        self._memories = memories
        self._size = 0
        self._failed = False

    async def load(self) -> None:
        try:
            await trio.to_thread.run_sync(self._read, abandon_on_cancel=True)
        except FileNotFoundError:
            pass
        except (OSError, ValueError, struct.error) as error:
            log.warning("memory file ignored", path=str(self.path), reason=str(error))

    async def keep_saving(self) -> None:
        while True:
            pause = max(_SHORTEST_PAUSE_SECS, self._size / _BYTES_A_SECOND)
            await trio.sleep(min(pause, _LONGEST_PAUSE_SECS))
            await self.save()

    async def save(self) -> None:
        """After a failure, the last file stands."""
        try:
            self._size = await trio.to_thread.run_sync(self._write, abandon_on_cancel=True)
            self._failed = False
        except (OSError, NoAnswer) as error:
            if not self._failed:
                log.error("memory file not written", path=str(self.path), error=str(error))
            self._failed = True

    def _write(self) -> int:
        reader = self._memories.reader("later")
        with replacing(self.path) as file:
            file.write(_HEAD.pack(_MAGIC, MEMORY_VERSION, int(time.time() * 1000)))
            while (pieces := trio.from_thread.run(reader.read)) is not None:
                trio.from_thread.check_cancelled()
                for piece in pieces:
                    if len(piece) <= _room_in(file):
                        file.write(_LENGTH.pack(len(piece)) + piece)
            file.write(_LENGTH.pack(0))
            return file.tell()

    def _read(self) -> None:
        """The pieces before any damage are whole, and are kept."""
        with open(self.path, "rb") as file:
            magic, version, written_at = _HEAD.unpack(file.read(_HEAD.size))
            age_secs = time.time() - written_at / 1000
            if magic != _MAGIC:
                raise ValueError("it is damaged")
            if version != MEMORY_VERSION:
                raise ValueError(f"it has version {version}, and not {MEMORY_VERSION}")
            if not -_CLOCK_STEP_SECS < age_secs < _STALE_SECS:
                raise ValueError("it was not written within the last day")
            while length := _LENGTH.unpack(file.read(_LENGTH.size))[0]:
                if length > _room_in(file) + _LENGTH.size:
                    raise ValueError("it is damaged")
                memory = self._memories.unseal(file.read(length), max(age_secs, 0.0))
                trio.from_thread.check_cancelled()
                trio.from_thread.run(self._memories.give, memory)


def _room_in(file: BinaryIO) -> int:
    return min(_MOST_PIECE_BYTES, _MOST_BYTES - file.tell())
