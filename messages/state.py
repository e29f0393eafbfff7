"""The state file: workers added through the admin API."""

from typing import Any

from msgspec import Struct

STATE_VERSION = 1


class Versioned(Struct, frozen=True):
    """What every version of the file has."""

    version: int


class SavedWorker(Struct, frozen=True, forbid_unknown_fields=True):
    spec: dict[str, Any]  # a `WorkerSpec` without its defaults, so that older releases can read it
    draining: bool = False


class State(Versioned, frozen=True, forbid_unknown_fields=True):
    workers: list[SavedWorker]
