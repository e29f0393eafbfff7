"""Keeps the admin API's workers, and all workers' identities, across restarts and `kill -9`."""

from pathlib import Path

import msgspec
import structlog
import trio

from messages.config import WorkerSpec
from messages.fleet import Identities, StoredWorker
from messages.state import STATE_VERSION, SavedWorker, State, StateHead
from router.config.convert import convert
from router.config.schema import stated
from router.config.workers import checked_worker
from router.storage.state_folder import set_aside, write_privately

log = structlog.get_logger()


class StateFile:
    """The registry's `WorkerStore`."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "workers.json"
        self.problem: str | None = None  # why the file was last found unusable
        self.write_error: str | None = None  # until a write succeeds
        self.identities = Identities()
        self._known_good: bytes | None = None
        self._unread = False

    async def load(self) -> list[StoredWorker]:
        self._unread = False
        try:
            return await trio.to_thread.run_sync(self._read)
        except OSError as error:
            self._unread = True
            self.problem = f"{self.path} can neither be used nor set aside: {error.strerror}"
            log.error("state file unusable", problem=self.problem)
            return []

    async def save(self, workers: list[StoredWorker], identities: Identities) -> None:
        try:
            await trio.to_thread.run_sync(self._write, workers, identities)
        except OSError as error:
            self.write_error = str(error)
            raise
        self.identities, self.write_error = identities, None

    def _read(self) -> list[StoredWorker]:
        try:
            data = self.path.read_bytes()
            state = _parse(data)
            workers = [restored(w, f"workers[{i}].spec") for i, w in enumerate(state.workers)]
        except (FileNotFoundError, NotADirectoryError):
            return []
        except (ValueError, RecursionError) as error:
            self._set_aside(str(error))
            return []
        self._known_good, self.identities = data, state.identities
        return workers

    def _set_aside(self, reason: str) -> None:
        aside = set_aside(self.path)
        self.problem = f"{self.path} was set aside as {aside.name}: {reason}"
        log.error("state file set aside", path=str(self.path), kept_as=str(aside), reason=reason)

    def _changed_by_others(self) -> bool:
        try:
            return self.path.read_bytes() != self._known_good
        except OSError:
            return True

    def _write(self, workers: list[StoredWorker], identities: Identities) -> None:
        if self._unread and self.path.exists():  # it may hold workers that would be lost
            raise OSError(f"{self.problem}; mend that, and restart the registry or the router")
        self._unread = False
        if self._changed_by_others():
            self._read()  # sets it aside if it is damaged
        state = State(STATE_VERSION, [saved(worker) for worker in workers], identities)
        data = msgspec.json.format(msgspec.json.encode(state)) + b"\n"
        write_privately(self.path, data)
        self._known_good = data


def _parse(data: bytes) -> State:
    document = data.decode("utf-8-sig")
    version = msgspec.json.decode(document, type=StateHead).version
    if not 1 <= version <= STATE_VERSION:
        raise ValueError(f"it has version {version}, and this release reads 1 to {STATE_VERSION}")
    state = msgspec.json.decode(document, type=State)
    ids = [identity.id for identity in state.identities.by_url.values()]
    if len(set(ids)) < len(ids) or max(ids, default=0) >= state.identities.next_id:
        raise ValueError("the ids in identities must all differ, and be below next_id")
    return state


def saved(worker: StoredWorker) -> SavedWorker:
    return SavedWorker(stated(worker.spec), worker.draining, worker.kind, worker.changed_at or None)


def restored(worker: SavedWorker, key: str) -> StoredWorker:
    """Raises `ConfigError`."""
    spec = checked_worker(convert(worker.spec, WorkerSpec, key), key)
    return StoredWorker(spec, worker.draining, worker.kind, worker.changed_at or 0.0)
