"""What outlives a daemon: it goes to a successor during an upgrade, and to the ledger.

A daemon and its successor are of different releases. So `Inheritance` and `Handover` may gain
fields, which an older release skips, but must not change the ones they have.
"""

from typing import Any, Literal

from msgspec import Struct

from messages.address import Address, Reply
from messages.cluster import BindingKind, Bound
from messages.fleet import Identities
from messages.processes import MetricFamily
from messages.state import SavedWorker


class SharedBindings(Struct, frozen=True):
    """Sessions and stored responses. Here a `Bound.at` is the seconds since its last use."""

    bound: list[Bound]
    complete: bool  # all that the sender had so far has now been sent


class ShareBindings(Struct, frozen=True):
    """Asks the selector for all its bindings of these kinds, and then for each new one."""

    to: Address[SharedBindings]
    kinds: tuple[BindingKind, ...]  # none ends that


class TakeBindings(Struct, frozen=True):
    """The selector adopts them, and shares them with all who have asked, but for their source."""

    bound: list[Bound]
    source: Address[SharedBindings]


class TokenDebt(Struct, frozen=True):
    """The tokens that a key has used, and that its rate has not yet paid back."""

    key_name: str
    owed: float
    rate: float = 0.0  # tokens a second
    charged: int = 0  # from the limiter: all so far; to it: what it has not yet heard of
    age_secs: float = 0.0


class InspectDebts(Struct, frozen=True):
    reply: Reply[list[TokenDebt]]


class TakeDebts(Struct, frozen=True):
    debts: list[TokenDebt]


class SyncLedger(Struct, frozen=True):
    """Answered once the ledger has been read, and has tried to write all that it was told."""

    reply: Reply[None]


class KeyUsage(Struct, frozen=True):
    """What the old daemon's clients have used, with what it inherited itself."""

    debts: list[TokenDebt] = []
    token_counts: list[MetricFamily] = []


class Inheritance(Struct, frozen=True, kw_only=True):
    """JSON in the successor's environment. The numbers are descriptors that it inherits."""

    link: int
    sockets: dict[str, list[int]]  # the listeners of "gateway" and "admin"
    socket_activated: bool
    was_ready: bool
    had_keys: bool | None = None
    timeout_secs: float = 120.0
    tells_memories: bool = False


class Handover(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One line of JSON on the link, in either direction."""

    workers: list[SavedWorker] = []
    identities: Identities | None = None  # in the old daemon's first line
    bindings: SharedBindings | None = None
    # The successor asks for the selector's memories, and hears when the first lot is complete.
    recollection: Literal["asked", "told"] | None = None
    memories: list[bytes] = []  # sealed, so that those of another version do no harm
    step: Literal["ready", "go"] | None = None  # the successor says the first, and hears the second
    pid: int | None = None  # the successor's, with "ready"
    usage: KeyUsage | None = None
    keys: list[dict[str, Any]] = []  # the successor's `ClientKey`s, after each reload
    reload: bool = False  # the old daemon got a SIGHUP that was meant for the router
