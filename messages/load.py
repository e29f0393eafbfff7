"""What the selector, a worker's load tracker and its subscriber tell each other."""

from typing import Literal

from msgspec import Struct, field

from messages.address import Reply, ToTracker
from messages.cache import FeedCheckpoints
from messages.findings import Finding
from messages.fleet import WorkerFacts
from messages.routing import BookedWork, HoldReason, Outcome, Prompt, Usage
from messages.service import Symptoms
from messages.tallies import Side, Tally

Health = Literal["pending", "ready", "unhealthy", "asleep"]
BreakerState = Literal["closed", "open", "half_open"]

UNAUTHORISED = ("401", "403")  # replies


class RankLoad(Struct, frozen=True, kw_only=True):
    """An engine's own report on one rank."""

    rank: int = 0
    running: int = 0
    waiting: int = 0
    waiting_tokens: int = 0
    kv_usage: float = 0.0
    tokens_per_second: float = 0.0


class FeedStatus(ToTracker, frozen=True, kw_only=True):
    """Subscriber to tracker: on every change of state, else at most once a second."""

    state: Literal["connecting", "syncing", "live", "down"]
    detail: str = ""
    block_size: int | None = None
    heard_ranks: tuple[int, ...] = ()  # ranks that have published anything
    incomplete_ranks: tuple[int, ...] = ()  # ranks that may hold blocks the feed never showed
    stored_blocks: int = 0  # counters run from the subscriber's start
    malformed_events: int = 0
    gaps: int = 0
    lag_secs: float = 0.0
    unusable_cache: str | None = None  # the kind, if no stored block is of one that holds prefixes
    checkpoints: FeedCheckpoints | None = None
    pinging: bool = False  # the bridge has yet to show that it has not stalled


class Prefill(Struct, frozen=True):
    """A streamed booking has brought its first token."""

    booked: BookedWork
    at: float
    token_secs: float  # what the reference engine would have spent on its new tokens,
    attention_secs: float = 0.0  # on their attention to the context,
    decoding_secs: float = 0.0  # and on others meanwhile
    overtook: bool = False  # an earlier one on its rank is still waiting for its own
    behind_unstreamed: bool = False  # it may have waited for a prefill whose end nobody saw


class Ended(Struct, frozen=True):
    booked: BookedWork
    outcome: Outcome
    at: float
    usage: Usage | None = None
    reference_secs: float | None = None  # the reference engine's time for it, under that load
    reply: str | None = None  # as in `Finished`, unless it was to a bad request
    tokens_ahead: int = 0  # that its target had yet to prefill when it was booked


class Activity(ToTracker, frozen=True):
    """Selector to tracker, when bookings end or the tracker asks: all since the last one."""

    busy_since: float | None  # when its oldest open booking was made
    prefills: list[Prefill] = field(default_factory=list)
    ended: list[Ended] = field(default_factory=list)


class InspectActivity(Struct, frozen=True):
    worker_id: int
    reply: Reply[Activity]


class Speed(Struct, frozen=True):
    slowness: float = 1.0  # prefill time there over that on the reference engine
    evidence: float = 0.0  # roughly, how many observations stand behind it
    queues: bool = False  # a prefill has been seen to delay the next
    answer_slowness: float = 1.0  # the same two, going by the times of whole answers
    answer_evidence: float = 0.0
    # The shape of its costs. Both ratios are to the cost of a new token, and 1 on the reference.
    attention: float = 1.0  # to the context, in a prefill
    attention_evidence: float = 0.0  # in multiples of the belief that it is like the reference
    decoding: float = 1.0  # of other requests, beside a prefill
    decoding_evidence: float = 0.0
    attention_share: float = 0.0  # of the reference's time, for the prefills behind `slowness`
    overhead_secs: float = 0.02  # of any first token


class Load(Struct, frozen=True, kw_only=True):
    """Tracker to selector: the worker's whole condition, superseding the last."""

    worker_id: int
    health: Health = "pending"
    breaker: BreakerState = "closed"
    responsive: bool = True  # error responses opened its breaker, so it can be a last resort
    last_error: str | None = None
    speed: Speed = Speed()
    report: tuple[RankLoad, ...] = ()
    reported_at: float | None = None  # bookings from then on are not in `report`
    feed: FeedStatus | None = None
    feed_trusted: bool = False
    doubted_feature_sets: frozenset[int] = frozenset()  # prompts for which the feed is not believed
    transfers_fail: bool = False  # its replies show that transfer hints bring it nothing
    rejects_with: str | None = None  # the error status of all its latest replies
    hits: Literal["missing", "unreported"] | None = None  # in replies where some were expected
    hits_short: float | None = None  # the share of its predicted hits that is not there, if large
    keeps_failing: bool = False  # its errors opened its breaker, and no trial has passed since
    degraded: Finding | None = None
    predicted_cached_tokens: int = 0  # both summed over the replies that reported a figure
    reported_cached_tokens: int = 0
    prediction_accuracy: float | None = None


class Republish(ToTracker, frozen=True):
    """A new selector asks a tracker for its `Load`."""


class ResumeSpeed(ToTracker, frozen=True):
    """Gives a tracker what an earlier daemon had learned of its worker."""

    speed: Speed


class WorkerLoad(Struct, frozen=True):
    load: Load
    available: bool
    in_flight: int
    active_tokens: int
    backlog_secs: float
    kept_tokens: int | None = None  # what a rank really keeps over all its tiers, if that is known


class CachePressure(Struct, frozen=True, kw_only=True):
    """How one model's contexts fit into its available workers' KV caches."""

    capacity_tokens: int  # 0 if no worker tells
    working_set_tokens: int  # running, held, or expected back
    held_requests: int
    workers_needed: int  # more, for its compute and its caches; negative if some can go


class WaitingRequest(Struct, frozen=True, kw_only=True):
    request_id: str
    model: str
    session: str | None  # as in `Agent`
    prompt_tokens: int
    waited_secs: float
    reason: HoldReason | None  # None if it has only been behind others
    eviction_harm: float  # the least that it would do on any target


class SelectorStatus(Struct, frozen=True, kw_only=True):
    available_workers: int
    serving: bool = True  # some model has all the roles that a request needs, and is admitting
    unserved: list[str] = []  # the models that lack one; it comes with `workers`
    in_flight: int  # this replica's own; a worker's count includes the others'
    queued: int
    queued_tokens: dict[str, tuple[int, int]]  # by model: requests and prompt tokens
    plugin_failures: dict[str, int]
    pressure: dict[str, CachePressure] = {}  # by model; these three come with `workers`
    symptoms: dict[str, Symptoms] = {}
    longest_waiting: list[WaitingRequest] = []
    cache_holds: dict[str, int] = {}  # by how they ended
    approximated: dict[str, int] = {}  # bookings made without a feed's overlaps, by cause
    workers: dict[int, WorkerLoad]  # empty unless asked for
    sides: list[Side] = []  # of the models with `shares`; they come with `workers`
    tallies: dict[int, Tally] = {}  # by worker, likewise, if `metrics_by_worker` is set


class InspectSelector(Struct, frozen=True):
    reply: Reply[SelectorStatus]
    workers: bool = False
    request_id: str | None = None  # list only this one as waiting


class Branch(Struct, frozen=True):
    """A prompt of a session's, and the target that it was sent to."""

    model: str
    worker_id: int
    rank: int
    prompt: Prompt


class InspectLineage(Struct, frozen=True):
    reply: Reply[list[Branch]]
    session: str


class Rediscover(ToTracker, frozen=True):
    """Asks a tracker to read its worker's models again. It does so once a second at most."""

    reply: Reply[WorkerFacts | None] | None = None  # None is the answer if the worker gives none
