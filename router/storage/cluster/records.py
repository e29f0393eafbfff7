"""A worker's record in the store: the state file's JSON, sealed whole if there is a key."""

import base64

import msgspec
from cryptography.fernet import Fernet, InvalidToken

from messages.fleet import StoredWorker
from messages.state import SavedWorker
from router.config.workers import secrets_of
from router.storage.state_file import restored, saved


class WorkerRecords:
    def __init__(self, sealing_key: bytes | None) -> None:
        self._seal = Fernet(base64.urlsafe_b64encode(sealing_key)) if sealing_key else None

    def encode(self, worker: StoredWorker) -> bytes | None:
        record = msgspec.json.encode(saved(worker))
        if self._seal:
            return self._seal.encrypt(record)
        return None if secrets_of(worker.spec) else record

    def decode(self, record: bytes) -> StoredWorker:
        try:
            plain = self._seal.decrypt(record) if self._seal else record
            return restored(msgspec.json.decode(plain, type=SavedWorker), "spec")
        except (InvalidToken, RecursionError):
            raise ValueError("not a record of this cluster") from None
