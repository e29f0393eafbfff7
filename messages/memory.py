"""What a selector has learned, in pieces that another can take over. Prompts are only hashes.

Times are seconds before the piece was made, and its `age_secs` have passed since then.
"""

from typing import Literal

from msgspec import Struct

from messages.address import Reply
from messages.cluster import Bound
from messages.load import Speed

# Raise it if a field changes its meaning, or a prompt its keys. Other versions are ignored.
MEMORY_VERSION = 1

# The link to a successor carries the sessions anyway. "news" is what that has not been told yet.
Audience = Literal["file", "successor", "news"]


class RememberedContext(Struct, frozen=True, array_like=True, gc=False):
    model: str
    key: int
    tenant: int
    tokens: float
    idle_secs: float
    evicted_since: float | None = None  # tokens that its cache has evicted after it, if it was


class RememberedRun(Struct, frozen=True, array_like=True, gc=False):
    packed: bytes
    block_tokens: float
    tail_tokens: float
    idle_secs: float
    tenant: int
    context: RememberedContext | None


class Learned(Struct, frozen=True):
    speed: Speed
    capacity: float | None  # these three are as in `Capacity`
    nominal_capacity: float
    feed_shows_tiers: bool


class _Piece(Struct, frozen=True, kw_only=True):
    age_secs: float = 0.0


class TargetMemory(_Piece, frozen=True, tag="target"):
    url: str
    rank: int
    process: str | None  # these two are as in `WorkerFacts`
    models: tuple[str, ...]
    runs: list[RememberedRun]  # newest first, so each after the one that holds its start
    evicted: list[RememberedContext] = []
    learned: Learned | None = None  # not in news


class ModelMemory(_Piece, frozen=True, tag="model"):
    model: str
    token_scale: float
    samples: list[tuple[float, float, int]]  # of returns: its end, its gap, its key if it is open
    places: list[tuple[int, float, float]]  # of held prompts: its key, since, until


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
