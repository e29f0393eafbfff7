"""What a selector has learned, in pieces that another can take over. Prompts are only hashes.

Times are seconds before the piece was made, and its `age_secs` have passed since then.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from messages.address import Reply
from messages.cluster import Amount, Bound, Key, Time
from messages.config import CountOrZero
from messages.load import Speed

# Raise it if a field changes its meaning, or a prompt its keys. Other versions are ignored.
MEMORY_VERSION = 1

# A later daemon, or another replica, gets everything. A successor has the sessions anyway, and
# "news" is what it has not been told yet.
Audience = Literal["later", "successor", "news"]

_Size = Annotated[float, Meta(gt=0)]  # may be infinite, as a gap may
_Gap = Annotated[float, Meta(ge=-1e12)]


class RememberedContext(Struct, frozen=True, array_like=True, gc=False):
    model: str
    key: Key
    tenant: Key
    tokens: Amount
    idle_secs: Time
    evicted_since: Amount | None = None  # tokens that its cache has evicted after it, if it was


class RememberedRun(Struct, frozen=True, array_like=True, gc=False):
    packed: bytes
    block_tokens: Amount
    tail_tokens: Amount
    idle_secs: Time
    tenant: Key
    context: RememberedContext | None


class Learned(Struct, frozen=True):
    speed: Speed
    capacity: _Size | None  # these three are as in `Capacity`
    nominal_capacity: _Size
    feed_shows_tiers: bool


class _Piece(Struct, frozen=True, kw_only=True):
    age_secs: Time = 0.0


class TargetMemory(_Piece, frozen=True, tag="target"):
    url: str
    rank: CountOrZero
    process: str | None  # these two are as in `WorkerFacts`
    models: Annotated[tuple[str, ...], Meta(min_length=1)]
    runs: list[RememberedRun]  # newest first, so each after the one that holds its start
    evicted: list[RememberedContext] = []
    learned: Learned | None = None  # not in news


class ModelMemory(_Piece, frozen=True, tag="model"):
    model: str
    token_scale: Annotated[float, Meta(gt=0.01, lt=100)]
    samples: list[tuple[Time, _Gap, Key]]  # of returns: its end, its gap, its key if it is open
    places: list[tuple[Key, Time, Time]]  # of held prompts: its key, since, until


class SessionsMemory(_Piece, frozen=True, tag="sessions"):
    bound: list[Bound]  # as in `SharedBindings`


Memory = TargetMemory | ModelMemory | SessionsMemory


class Recollect(Struct, frozen=True):
    """Asks for the next few pieces. None is the answer after the last."""

    reader: int  # any number that is new with each beginning
    begin: Audience | None
    reply: Reply[list[Memory] | None]


class TakeMemories(Struct, frozen=True):
    """Answered once the selector has put back all that it can. The rest wait for their workers."""

    memories: list[Memory]
    reply: Reply[None]
