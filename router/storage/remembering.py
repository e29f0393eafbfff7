"""Where the selector's memories come from when the router starts, and where they go."""

from pathlib import Path

import trio

from actors.runtime.snapshots import Published
from actors.runtime.supervisor import Run
from messages.config import Config
from router.storage.memories import SealedMemories
from router.storage.memory_file import MemoryFile
from router.storage.shared_key import SharedKey


class Remembering:
    """A predecessor knows best, then a running replica, and then the file."""

    def __init__(
        self,
        memories: SealedMemories,
        folder: Path | None,
        config: Published[Config],
        key: SharedKey,
    ) -> None:
        self._memories, self._replicas = memories, None
        if settings := config.value.cluster:
            from router.storage.cluster import other_replicas  # its libraries take time and memory

            self._replicas = other_replicas(config, settings, key, memories)
        self._file = MemoryFile(folder, memories) if folder else None
        self._loaded = trio.Event()
        self._saving = trio.CancelScope()

    def upkeep(self, has_predecessor: bool) -> dict[str, Run]:
        if has_predecessor or not (self._file or self._replicas):
            self._loaded.set()
        return {"memory": self._run} if self._file or self._replicas else {}

    async def found_any(self) -> bool:
        await self._loaded.wait()
        return self._memories.any_given

    def stop_saving(self) -> None:
        self._saving.cancel()

    async def save_at_last(self) -> None:
        self.stop_saving()
        if self._file and self._loaded.is_set():  # else the file has more
            await self._file.save()

    async def _run(self) -> None:
        if not self._loaded.is_set():
            try:
                if not (self._replicas and await self._replicas.fetch()) and self._file:
                    await self._file.load()
            finally:
                self._loaded.set()
        async with trio.open_nursery() as nursery:
            if self._replicas:
                nursery.start_soon(self._replicas.serve)
            if self._file and not self._saving.cancel_called:
                with trio.CancelScope() as self._saving:
                    await self._file.keep_saving()
            await trio.sleep_forever()
