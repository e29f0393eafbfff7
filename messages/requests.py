"""What became of a request: a line of the access log, and the source of the usage counts."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from messages.address import Reply

MoveCause = Literal["worker_failed", "worker_timeout", "worker_error", "worker_unhealthy", "drain"]
WHILE_FLOWING: tuple[MoveCause, ...] = ("worker_unhealthy", "drain")  # the others are breaks
# Why a stream was not moved. docs/gateway.md explains each.
Obstacle = Literal[
    "turned_off",
    "route",
    "several_answers",
    "stored_response",
    "grammar",
    "special_prompt",
    "hidden_reasoning",
    "tool_call",
    "unproven",
    "no_memory",
    "no_worker",
    "refused",
    "failed_again",
]


class Move(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One try at going on with a stream elsewhere. It has a gap, or else an obstacle."""

    cause: MoveCause
    left: str  # the worker's URL
    to: str | None = None  # None also if nothing was left to generate
    gap_secs: float | None = None  # for which the client got nothing
    obstacle: Obstacle | None = None


class RequestEnded(Struct, frozen=True, tag=True):
    """Gateway to historian, by way of the selector. Only for one that moved, or was not served."""

    request_id: str
    began: float  # these two on trio's clock
    at: float
    status: int  # these two as in `FinishedRequest`
    error: str | None
    was_planned: bool  # else it was refused before its model was known
    moves: tuple[Move, ...]


class RequestView(Struct, frozen=True, kw_only=True):
    """A request that is open in the gateway."""

    request_id: str
    handle: str  # tells it from others to which clients gave the same id
    key: str | None
    model: str | None
    worker: str | None  # None while it waits for its first
    age_secs: float
    began: float  # on the router's own clock, as in its explanation's attempts
    moves: tuple[Move, ...]


class RequestList(Struct, frozen=True):
    total: int
    requests: list[RequestView]  # the admin API gives only the oldest


class RequestFilter(Struct, frozen=True, kw_only=True):
    """None matches any."""

    request_id: str | None = None
    worker: str | None = None
    handles: frozenset[str] | None = None


class FindRequests(Struct, frozen=True):
    """To a gateway process."""

    wanted: RequestFilter
    ends_them: bool
    reply: Reply[RequestList]


class FinishedRequest(Struct, frozen=True, kw_only=True):
    """Never a prompt or a secret. The names are public, and docs/operations.md explains each."""

    time: datetime  # when its head arrived
    id: str
    key: str | None = None  # the name of the client's key
    method: str
    route: str
    model: str | None = None
    streamed: bool = False
    status: int  # as sent; 499 if the client left before one
    error: str | None = None  # the code of the router's refusal, or of what cut the response short
    worker: str | None = None  # the last one that it was sent to
    attempts: int = 0  # without its moves
    queue_secs: float = 0.0
    first_token_secs: float | None = None  # only streams show one
    duration_secs: float
    predicted_prompt_tokens: int | None = None
    predicted_cached_tokens: int | None = None
    # What it used. All three are None if no engine worked on it.
    prompt_tokens: int | None = None  # the cached ones included
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    estimated: bool = False  # those three are the router's, for want of the engine's
    moves: tuple[Move, ...] = ()
