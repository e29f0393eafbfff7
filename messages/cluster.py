"""What replicas tell each other through the store (docs/cluster.md), and how they are doing.

Workers are named by URL, since ids are local. Times are on the sender's own clock.
"""

from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct

from messages.address import Address
from messages.config import Count, CountOrZero, Name, NonNegative
from messages.routing import Outcome

CLUSTER_VERSION = 1
HEARTBEAT_SECS = 1.0
SILENCE_SECS = 3.5  # a replica unheard for this long is taken for dead
MAX_REPLICAS = 256

Time = Annotated[float, Meta(ge=-1e12, le=1e12)]
Key = Annotated[int, Meta(ge=0)]
Amount = Annotated[float, Meta(ge=0, le=1e30)]
Topic = Literal["replicas", "limits", "workers"]  # the store's channels
Waiter = tuple[str, Key]  # a model, and a hash of the name of a client key that waits for it
BindingKind = Literal["session", "response"]


class _Item(Struct, frozen=True, array_like=True):
    """Later releases may append fields within a version."""


class Opened(_Item, frozen=True, tag="opened"):
    attempt: CountOrZero
    at: Time
    url: str
    rank: CountOrZero
    model: str
    prompt_tokens: CountOrZero
    uncached_tokens: CountOrZero
    work: Annotated[float, Meta(ge=0, le=1e30)]  # a client may state any prompt length
    streamed: bool
    repeats: bool
    prefilling: bool
    rough: list[Key] = []  # as in `Prompt`; a summary leaves them out
    tokens_per_rough_block: Annotated[float, Meta(ge=0, le=1e30)] = 64.0
    sequences: Count = 1
    copies: Count = 1
    tenant: Key = 0  # a hash of the client key's name; 0 without a key
    forced: bool = False


class Prefilled(_Item, frozen=True, tag="prefilled"):
    attempt: CountOrZero
    at: Time


class Closed(_Item, frozen=True, tag="closed"):
    attempt: CountOrZero
    at: Time
    outcome: Outcome
    output_tokens: CountOrZero = 0


class Summary(_Item, frozen=True, tag="summary"):
    """All of the sender's open bookings, and its heartbeat."""

    bookings: list[Opened]


class Bound(_Item, frozen=True, tag="bound"):
    kind: BindingKind
    key: Key  # a hash of the session's or the response's id
    at: Time
    url: str
    rank: CountOrZero
    tenant: Key = 0  # a hash of the client key's name; 0 without a key


class SendBindings(_Item, frozen=True, tag="send_bindings"):
    """The sender has missed those of the last `secs`."""

    replica: CountOrZero  # who is asked
    secs: NonNegative


Item = Opened | Prefilled | Closed | Summary | Bound | SendBindings


class Place(_Item, frozen=True):
    """A cold prompt is held. If its client sends it again, to any replica, that wait counts."""

    model: str
    key: Key  # as in `LongPrompt.place`
    since: Time


class Batch(Struct, frozen=True, array_like=True):
    """Selector to cluster actor, and from there to every other replica."""

    seq: CountOrZero
    at: Time
    items: list[Item]
    # These are not items, since a replica that met an unknown kind would skip the batch.
    places: list[Place] = []
    waiters: list[Waiter] = []  # all of the sender's, if it has several keys
    vacated: list[str] = []  # workers whose streams an operator has told the sender to move


class KeyUse(Struct, frozen=True, array_like=True):
    """What one client key holds on the sender, and what it has used."""

    key: Key  # a hash of its name
    open: CountOrZero
    asking: CountOrZero  # requests that are yet to be admitted or refused
    reserved: CountOrZero  # tokens, with those that are yet to be granted
    new_requests: CountOrZero  # since the sender's last report
    new_tokens: CountOrZero
    request_debt: Amount  # of all replicas, as far as the sender knows
    token_debt: Amount


class KeyReport(Struct, frozen=True, array_like=True):
    """Limiter to cluster actor, and on to every limiter. It has a channel of its own."""

    seq: CountOrZero
    keys: list[KeyUse]


class HeardOfKeys(Struct, frozen=True):
    """Cluster actor to limiter."""

    replica: int | None  # None for this one
    report: KeyReport


class Membership(Struct, frozen=True):
    """What a selector needs to be part of a cluster."""

    replica: int
    outbox: Address[Batch]


class Envelope(Struct, frozen=True, array_like=True):
    """One published message. Every version starts with these fields."""

    version: int
    replica: CountOrZero  # drawn afresh by each process
    name: Name
    key_fingerprint: Name
    batch: Raw  # empty of meaning unless both version and fingerprint match


class Heard(Struct, frozen=True):
    """Cluster actor to selector."""

    replica: int
    offset: float  # add it to the sender's times to get ours
    batch: Batch


ReplicaState = Literal["live", "silent", "key_mismatch", "version_mismatch"]


class ReplicaStatus(Struct, frozen=True, kw_only=True):
    name: str
    is_self: bool
    state: ReplicaState
    lag_secs: float  # the longest that its messages took to arrive, of late
    heard_secs_ago: float
    in_flight: int  # in its last summary


class ClusterStatus(Struct, frozen=True, kw_only=True):
    """The store and the replicas, as this replica sees them."""

    name: str
    store: str  # its URL, without credentials
    state: Literal["connecting", "live", "down"]
    detail: str = ""  # why it is down
    replicas: tuple[ReplicaStatus, ...] = ()
    sent_messages: int = 0
    received_messages: int = 0
    skipped_messages: int = 0  # unreadable, or of another version or key
    unreadable_workers: int = 0  # records now in the store
    unshared_workers: int = 0  # they have secrets, and there is no key to seal them with
