"""Compares the workers in the store with this replica's, and says what each side lacks. No I/O."""

from collections.abc import Iterator, Mapping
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
        self,
        ours: Mapping[str, StoredWorker],
        stored: Mapping[bytes, bytes],
        now: float,
        found: Differences,
    ) -> Iterator[None]:
        """Fills `found`, pausing after each record that had to be decoded or encoded."""
        theirs: dict[str, StoredWorker] = {}
        decoded, self._decoded = self._decoded, {}
        for field, record in stored.items():
            if record not in decoded:
                try:
                    decoded[record] = self._records.decode(record)
                except ValueError:
                    decoded[record] = None
                yield
            worker = self._decoded[record] = decoded[record]
            if worker and worker.spec.url.encode() == field:
                theirs[worker.spec.url] = worker
        self.unreadable = len(stored) - len(theirs)
        newer = {url: edit for url, edit in theirs.items() if supersedes(edit, ours.get(url))}
        kept = worth_keeping({**ours, **newer}, now)
        found.to_delete.extend(url.encode() for url in theirs.keys() - kept.keys())
        found.to_merge.extend(newer.values())
        unshared = 0
        for url, edit in kept.items():
            if supersedes(edit, theirs.get(url)):
                if encoded := self._records.encode(edit):
                    found.to_write[url.encode()] = encoded
                unshared += not encoded
                yield
        self.unshared = unshared
