"""Compares the workers in the store with this replica's, and says what each side lacks. No I/O."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from actors.edits import supersedes, worth_keeping
from messages.fleet import StoredWorker


class Records(Protocol):
    """A worker's form in the store."""

    def encode(self, worker: StoredWorker) -> bytes | None:
        """None if it has secrets that cannot be sealed."""

    def decode(self, record: bytes) -> StoredWorker:
        """Raises ValueError."""


class Differences(NamedTuple):
    to_merge: list[StoredWorker]
    to_write: dict[bytes, bytes]
    to_delete: list[bytes]


class SharedWorkers:
    def __init__(self, records: Records) -> None:
        self.unreadable = self.unshared = 0
        self._records = records
        self._decoded: dict[bytes, StoredWorker | None] = {}

    def compare(
        self, ours: Mapping[str, StoredWorker], stored: Mapping[bytes, bytes], now: float
    ) -> Differences:
        """It takes long for many new records, so it is run in a thread."""
        theirs: dict[str, StoredWorker] = {}
        decoded, self._decoded = self._decoded, {}
        for field, record in stored.items():
            if record not in decoded:
                try:
                    decoded[record] = self._records.decode(record)
                except ValueError:
                    decoded[record] = None
            worker = self._decoded[record] = decoded[record]
            if worker and worker.spec.url.encode() == field:
                theirs[worker.spec.url] = worker
        self.unreadable = len(stored) - len(theirs)
        newer = {url: edit for url, edit in theirs.items() if supersedes(edit, ours.get(url))}
        kept = worth_keeping({**ours, **newer}, now)
        ahead = {url: edit for url, edit in kept.items() if supersedes(edit, theirs.get(url))}
        encoded = {url.encode(): self._records.encode(edit) for url, edit in ahead.items()}
        to_write = {field: record for field, record in encoded.items() if record}
        self.unshared = len(ahead) - len(to_write)
        to_delete = [url.encode() for url in theirs.keys() - kept.keys()]
        return Differences(list(newer.values()), to_write, to_delete)
