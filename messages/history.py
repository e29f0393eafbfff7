"""What the historian keeps of decisions, and the explanations that are made from it."""

from typing import Literal

from msgspec import Struct

from messages.address import Reply
from messages.config import Role
from messages.fleet import Target
from messages.load import CachePressure, WaitingRequest
from messages.requests import Move, MoveCause, RequestEnded, RequestView
from messages.routing import Decision, Finished, FirstToken, HoldReason, Outcome, TransferHint

RoutingEvent = Decision | FirstToken | Finished | RequestEnded


class Record(Struct, frozen=True):
    """A decision that holds only the targets that it names, and not the whole fleet."""

    decision: Decision  # without `targets` and `excluded`
    candidates: list[Target]  # in the order of its columns
    excluded: list[tuple[str, int, list[Target]]]  # a reason, how many, and the first few
    targets: int  # how many the model had
    first_token_at: float | None = None
    end: Finished | None = None


class HistoryTotals(Struct, kw_only=True):
    """Sums since the historian started. Tokens are those of attempts that prefill."""

    decisions: int = 0  # these two measure the queue, so they leave out holds for the cache
    queued_secs: float = 0.0
    prompt_tokens: int = 0
    best_cached_tokens: int = 0  # the most that any candidate held
    chosen_cached_tokens: int = 0


class Recall(Struct, frozen=True):
    """Asks for the latest records, newest first."""

    reply: Reply[list[Record]]
    limit: int
    request_id: str | None = None
    notable: bool = False  # only those of slow, failed and refused requests


class RecallEnds(Struct, frozen=True):
    reply: Reply[tuple[RequestEnded, ...]]
    request_id: str


class InspectHistory(Struct, frozen=True):
    reply: Reply[HistoryTotals]


class CollectDecisions(Struct, frozen=True):
    """Historian to selector: hand over those made since the last time, and what came of any."""

    reply: Reply[list[RoutingEvent]]


class NamedTarget(Struct, frozen=True):
    worker_id: int
    url: str
    rank: int


class Candidate(NamedTarget, frozen=True):
    chosen: bool
    facts: dict[str, float]  # its overlap and load
    terms: dict[str, float]  # they add up to `cost`
    cost: float | None  # None if the policy does not score


class Excluded(Struct, frozen=True):
    reason: str
    count: int
    examples: list[NamedTarget]


class AttemptOutcome(Struct, frozen=True, kw_only=True):
    """Times count from the decision. Tokens are the engine's own figures, if it gave them."""

    result: Outcome | Literal["running"]
    reply: str | None = None  # the worker's status, or "timeout" or "connection"
    first_token_secs: float | None = None
    duration_secs: float | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None


class DecisionSummary(Struct, frozen=True, kw_only=True):
    """One attempt, or one leg, of a request."""

    request_id: str
    at: float  # Unix time
    model: str
    role: Role
    basis: str  # the policy's name, what overrode it, or the refusal's code
    prompt_tokens: int
    queued_secs: float
    chosen: NamedTarget | None  # None if it was refused
    cached_tokens: int  # held by the chosen target
    best_cached_tokens: int
    index_fallback: bool  # the remote index did not answer, so those two are guesses
    session: str | None  # a keyed hash of a coding agent's conversation id
    held_for: HoldReason | None  # why it waited
    outcome: AttemptOutcome | None  # None if it was refused, or is a dry run
    moved: MoveCause | None = None  # why it was to go on with an answer that another worker began


class ExplainedDecision(DecisionSummary, frozen=True, kw_only=True):
    targets: int  # how many the model had
    candidates: list[Candidate]  # the leading ones: the chosen, then the cheapest
    excluded: list[Excluded]
    refusal: str | None = None  # in a dry run, what the client would be told
    transfer_hint: TransferHint | None = None
    timeline: int | None = None  # its request's place in `Explanation.timelines`
    attempt: int = 1  # legs and moves share it; it starts again if a client reuses the id
    further_leg: bool = False  # of the same attempt as the one before it
    why: str = ""  # in a sentence, for people
    rule: str | None = None  # the one that `cache_aware` applied
    cost_unit: str | None = None
    term_meanings: dict[str, str] = {}


class DecisionList(Struct, frozen=True):
    decisions: list[DecisionSummary]


PhaseName = Literal[
    "reading", "waiting", "prefill", "decoding", "answering", "failed_attempt", "retrying", "moving"
]


class Phase(Struct, frozen=True):
    name: PhaseName
    secs: float


class Timeline(Struct, frozen=True, kw_only=True):
    """One request, as its client saw it."""

    began: float  # Unix time
    total_secs: float
    phases: list[Phase]  # they add up to that
    is_open: bool
    status: int | None  # these two as in the access log, if it moved or was not served
    error: str | None


class Explanation(Struct, frozen=True):
    request_id: str
    attempts: list[ExplainedDecision]  # oldest first
    waiting: WaitingRequest | None = None  # if it is in the router now
    pressure: CachePressure | None = None  # on its model's caches now
    moves: tuple[Move, ...] = ()  # each try, oldest first
    open: tuple[RequestView, ...] = ()  # the requests with this id that have yet to end
    timelines: list[Timeline] = []  # one for each request with this id, oldest first
