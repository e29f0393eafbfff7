"""What a daemon and its successor share during an upgrade.

The two are of different releases. So `Inheritance` and `Handover` may gain fields, which an older
release skips, but must not change the ones they have.
"""

from typing import Literal

from msgspec import Struct

from messages.address import Address
from messages.cluster import Bound
from messages.fleet import Identities
from messages.state import SavedWorker


class SharedBindings(Struct, frozen=True):
    """Sessions and stored responses. Here a `Bound.at` is the seconds since its last use."""

    bound: list[Bound]
    complete: bool  # all that the sender had so far has now been sent


class ShareBindings(Struct, frozen=True):
    """Asks the selector for all its bindings, and then for each new one."""

    to: Address[SharedBindings]
    wanted: bool = True  # False ends that


class Inheritance(Struct, frozen=True, kw_only=True):
    """JSON in the successor's environment. The numbers are descriptors that it inherits."""

    link: int
    sockets: dict[str, list[int]]  # the listeners of "gateway" and "admin"
    socket_activated: bool
    was_ready: bool
    timeout_secs: float = 120.0


class Handover(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One line of JSON on the link, in either direction."""

    workers: list[SavedWorker] = []
    identities: Identities | None = None  # in the old daemon's first line
    bindings: SharedBindings | None = None
    step: Literal["ready", "go"] | None = None  # the successor says the first, and hears the second
