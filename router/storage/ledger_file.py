"""The ledger's file. It is SQLite, since the daemons of an upgrade write to it at once."""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec

from actors.runtime.failure import ActorFailure
from messages.cluster import Bound
from messages.upgrade import TokenDebt
from router.storage.state_folder import set_aside

VERSION = 1

_BUSY_SECS = 5.0
_TRIM_EVERY = 4096  # rows
# Hashes are text, since SQLite's integers are signed. Times are seconds since the epoch.
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS responses (
    id_hash TEXT PRIMARY KEY, key_hash TEXT, worker_url TEXT, rank INTEGER, stored_at REAL
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS debts (key_name TEXT PRIMARY KEY, tokens REAL, rate REAL, owed_at REAL);
PRAGMA user_version = {VERSION};
"""
# As in the selector, the keys that have the most lose their oldest.
_TRIM = """
DELETE FROM responses WHERE id_hash IN (
    SELECT id_hash FROM responses
    ORDER BY row_number() OVER (PARTITION BY key_hash ORDER BY stored_at DESC), stored_at DESC
    LIMIT -1 OFFSET ?
)
"""
# The daemon before an upgrade may write last, and knows nothing of its successor's charges.
_OWE = """
INSERT INTO debts VALUES (?, ?, ?, ?) ON CONFLICT (key_name) DO UPDATE
SET tokens = excluded.tokens, rate = excluded.rate, owed_at = excluded.owed_at
WHERE excluded.tokens > tokens - (excluded.owed_at - owed_at) * max(rate, excluded.rate)
"""
_FORGET_PAID = "DELETE FROM debts WHERE tokens <= (? - owed_at) * rate"
_OWNERS = "SELECT * FROM responses ORDER BY stored_at"


class LedgerFile:
    """The ledger's `LedgerStore`. The file appears with the first thing to keep."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "ledger.sqlite3"
        self._untrimmed = 0

    def load(self, limit: int) -> tuple[list[Bound], list[TokenDebt]]:
        if not os.path.exists(self.path):
            return [], []
        with self._opened() as database:
            database.execute(_TRIM, (limit,))
            now = time.time()
            owners = [
                ("bound", "response", int(key, 16), max(now - at, 0), url, rank, int(tenant, 16))
                for key, tenant, url, rank, at in database.execute(_OWNERS)
            ]
            debts = [
                TokenDebt(name, float(tokens), float(rate), age_secs=max(now - at, 0))
                for name, tokens, rate, at in database.execute("SELECT * FROM debts")
            ]
            return msgspec.convert(owners, list[Bound]), debts

    def save(self, owners: list[Bound], debts: list[TokenDebt], limit: int) -> None:
        now = time.time()
        with self._opened() as database:
            database.executemany(
                "INSERT OR REPLACE INTO responses VALUES (?, ?, ?, ?, ?)",
                ((f"{x.key:x}", f"{x.tenant:x}", x.url, x.rank, now - x.at) for x in owners),
            )
            self._untrimmed += len(owners)
            if self._untrimmed >= _TRIM_EVERY:
                self._untrimmed = 0
                database.execute(_TRIM, (limit,))
            database.executemany(_OWE, ((x.key_name, x.owed, x.rate, now) for x in debts))
            database.execute(_FORGET_PAID, (now,))

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        """One transaction."""
        try:
            self.path.touch(0o600)
            with closing(sqlite3.connect(self.path, _BUSY_SECS)) as database, database:
                if not (version := database.execute("PRAGMA user_version").fetchone()[0]):
                    database.executescript(_SCHEMA)
                elif version > VERSION:
                    raise ValueError(f"it has version {version}, and this release reads {VERSION}")
                yield database
        except (OSError, sqlite3.OperationalError) as error:  # such as a full disk
            raise ActorFailure("unwritable", f"{self.path}: {error}") from None
        except (sqlite3.DatabaseError, ValueError, TypeError) as error:
            aside = set_aside(self.path)
            detail = f"{self.path} was set aside as {aside.name}: {error}"
            raise ActorFailure("damaged", detail) from None
