"""What became of a request: a line of the access log, and the source of the usage counts."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

MoveCause = Literal["worker_failed", "worker_timeout", "worker_error", "worker_unhealthy", "drain"]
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
    attempts: int = 0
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
