"""What a stream keeps so that it can be moved: its plan, and the events that its client has."""

import zlib
from collections import Counter

from messages.config import Config
from messages.requests import Obstacle
from router.apis.splices import SPLICES
from router.gateway.plan.plan import Plan

_PACKED_AT_BYTES = 32768  # events repeat each other, and so shrink to about a twentieth
_MAX_BODY_BYTES = 16 * 2**20
_KEY_BYTES = 40  # of a block's key in a list


class KeptRoom:
    """The memory that one process's streams share."""

    def __init__(self) -> None:
        self.total = 0
        self._by_tenant = Counter[str | None]()

    def take(self, tenant: str | None, size: int, limit: int) -> bool:
        """A tenant leaves as much free as it holds, so there is room for the next."""
        own = self._by_tenant[tenant] + size if tenant else 0
        if self.total + size + own > limit:
            return False
        self.total += size
        self._by_tenant[tenant] += size
        return True

    def give_back(self, tenant: str | None, size: int) -> None:
        self.total -= size
        self._by_tenant[tenant] -= size
        if not self._by_tenant[tenant]:
            del self._by_tenant[tenant]


class Kept:
    """It has a `plan` for as long as it has no `obstacle`."""

    plan: Plan | None = None
    obstacle: Obstacle | None = None
    _size = 0

    def __init__(self, plan: Plan, room: KeptRoom, tenant: str | None, config: Config) -> None:
        self._room, self._tenant, self._limit = room, tenant, config.move_memory_mb * 2**20
        self._packed: list[bytes] = []
        self._recent = bytearray()
        self.obstacle = _obstacle_of(plan) if self._limit else "turned_off"
        if not self.obstacle:
            self.plan, prompt = plan, plan.routing.prompt
            keys = len(prompt.rough) + sum(map(len, prompt.chains.values()))
            copies = 2 if plan.tokenized else 1
            self._grow(len(plan.body) * copies + keys * _KEY_BYTES + _PACKED_AT_BYTES)

    def add(self, events: bytes) -> None:
        self._recent += events
        if len(self._recent) > _PACKED_AT_BYTES:
            if self.plan:
                self._packed.append(packed := zlib.compress(self._recent, 1))
                self._grow(len(packed))
            self._recent.clear()

    def snapshot(self) -> tuple[list[bytes], bytes]:
        """For `unpacked`, which may run in a thread."""
        return self._packed.copy(), bytes(self._recent)

    def give_up(self, obstacle: Obstacle | None = None) -> None:
        if self._size:
            self._room.give_back(self._tenant, self._size)
        self.plan, self.obstacle, self._size, self._packed = None, obstacle, 0, []

    def _grow(self, size: int) -> None:
        if self._room.take(self._tenant, size, self._limit):
            self._size += size
        else:
            self.give_up("no_memory")


def unpacked(packed: list[bytes], recent: bytes) -> bytes:
    return b"".join([*map(zlib.decompress, packed), recent])


def _obstacle_of(plan: Plan) -> Obstacle | None:
    fields = plan.fields
    if plan.endpoint.name not in SPLICES:
        return "route"
    if fields.copies > 1 or fields.batch or fields.searches_beams:
        return "several_answers"
    if fields.stores or fields.follows or fields.background:
        return "stored_response"
    return "no_memory" if len(plan.body) > _MAX_BODY_BYTES else None
