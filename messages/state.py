"""The state file: workers added through the admin API, and every worker's id and draining."""

from typing import Any

from msgspec import Struct

from messages.config import NonNegative
from messages.fleet import EditKind, Identities

STATE_VERSION = 2


class StateHead(Struct, frozen=True):
    """What every version of the file has."""

    version: int


class SavedWorker(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    spec: dict[str, Any]  # a `WorkerSpec` without its defaults, which a release may change
    draining: bool = False
    kind: EditKind = "added"
    changed_at: NonNegative | None = None


class State(StateHead, frozen=True, forbid_unknown_fields=True):
    workers: list[SavedWorker]
    identities: Identities = Identities()  # since version 2
