"""The life of a request: asked, matched, booked, answered, released."""

from typing import Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from messages.address import Reply, ToIndexer, ToTracker
from messages.config import Role, TransportName
from messages.fleet import Target, Worker
from messages.requests import MoveCause

Column = NDArray[np.float64]
Rows = NDArray[np.intp]
Mask = NDArray[np.bool_]

DEFAULT_BLOCK_SIZE = 16  # for counting in blocks where an engine does not tell
# A request weighs as no more than an engine runs at once. Most that claim more are refused.
MOST_SEQUENCES = 256
DECODE_BLOCKS = "decode_blocks"  # the cost term of a policy that counts active blocks itself
MODELS_SHARE = 0.5  # of an index's memory, at most, for the selector's models of the caches


class Prompt(Struct, frozen=True, kw_only=True):
    """All that routing keeps of a prompt: sizes and hashes, never text or tokens."""

    tokens: int  # all that the engine prefills: counted, else x-prompt-tokens, else estimated
    counted: bool = False
    stated_tokens: int | None = None  # x-prompt-tokens
    characters: int = 0  # 0 for a prompt given as token ids
    longest: int | None = None  # tokens of one prompt of a batch, whose first alone has keys
    chains: dict[int, list[int]] = {}  # keys of whole blocks, by block size; for feeds
    rough: list[int] = []  # keys of stand-in blocks; for the approximate index
    tokens_per_rough_block: float = 64.0
    head: int | None = None  # hash of the first 256 tokens, else 1,024 characters
    shared_runs: tuple[tuple[int, int], ...] = ()  # ranges of tokens that a shared store holds
    feature_set: int = 0  # a hash of the features of its API that it uses; 0 if it is plain


def reusable_keys(prompt: Prompt, block_size: int) -> list[int]:
    """An engine always computes the last token, so a checkpoint after that is of no use."""
    keys = prompt.chains[block_size]
    return keys[:-1] if len(keys) * block_size == prompt.tokens else keys


class Constraints(Struct, frozen=True, kw_only=True):
    pinned_worker: int | None = None
    pinned_rank: int | None = None
    allowed_workers: frozenset[int] | None = None
    required_labels: tuple[str, ...] = ()  # "name" or "name=value"
    preferred_labels: dict[str, float] = {}  # the same, each with a weight

    def allow(self, worker: Worker) -> bool:
        return (
            self.pinned_worker in (None, worker.id)
            and (self.allowed_workers is None or worker.id in self.allowed_workers)
            and all(map(worker.has_label, self.required_labels))
        )


class Agent(Struct, frozen=True, kw_only=True):
    """What a coding agent's headers say of its request. It informs, and ties it to no worker."""

    client: str  # claude_code, codex, opencode or dynamo
    session: str  # a keyed hash of the id of one conversation; a subagent has its own
    parent: str | None = None  # likewise, of the conversation that started it
    subagent: bool = False
    starts_afresh: bool = False  # the conversation's earlier context is finished
    is_last: bool = False  # this context will not be sent again, as when it is being compacted


class Request(Struct, frozen=True, kw_only=True):
    """What is known of a request, whichever leg or attempt is being routed."""

    id: str
    model: str
    prompt: Prompt
    adapter: str | None = None
    tenant: str = ""  # the name of the client's key; sessions and stored responses are its own
    streamed: bool = False  # the caller will report the first token
    generates: bool = True  # False for embeddings and the like, which wait only for other keys
    sequences: int = 1  # that the engine runs for it: its prompts times `copies`, within bounds
    copies: int = 1  # of the answer to each prompt; they share one prefill
    takes_hint: bool = False  # the caller can pass a `TransferHint` on with it
    session: str | None = None
    agent: Agent | None = None
    body_bytes: int = 0  # what the gateway keeps of it while it waits
    routing_key: str | None = None  # for hashing policies; the session stands in for it
    conversation: int | None = None  # hash of what its user said first; for `shares` and traces
    follows_response: str | None = None  # must reach the worker that stored this response
    constraints: Constraints | None = None
    priority_jump: float = 0.0  # seconds of waiting to credit it with
    strict_priority: int = 0
    queue_class: str | None = None
    max_wait_secs: float | None = None  # shortens queue_timeout_secs
    expected_output_tokens: int | None = None
    stated_cached_tokens: int | None = None  # on its pinned target; booked in the index's place
    overrides: dict[str, float] = {}  # policy settings for this request alone
    moved: MoveCause | None = None  # why it goes on with an answer that another worker began
    began: float | None = None  # when the gateway had its head; it tells apart those with one id
    asked_at: float | None = None  # when it had its body too; None if no client awaits its start


class Overlaps(Struct, frozen=True):
    """Leading prompt tokens that each of `targets` can reuse. The receiver owns the columns."""

    targets: tuple[Target, ...]
    approximate: Column | None = None  # None stands for zeros, here and below
    approximate_blocks: Column | None = None  # as `blocks`
    device: Column | None = None
    host: Column | None = None  # on the device or the host; None: same as `device`
    disk: Column | None = None  # on any tier; None: same as `host`
    host_alone: Column | None = None  # what a peer could copy; only if a worker has `kv_p2p`
    blocks: Column | None = None  # on the device, even past the last checkpoint; None: as `device`
    blocks_anywhere: Column | None = None  # likewise, on any tier; None: as `blocks`


class TransferHint(Struct, frozen=True):
    """The peer from which the chosen worker should copy more of the prompt."""

    worker_id: int
    url: str
    rank: int
    host: str  # where that rank serves its host tier
    port: int
    tokens: int  # beyond those that the chosen worker holds


class Exclusion(Struct, frozen=True):
    reason: str
    positions: Rows  # in `Decision.targets`


HoldReason = Literal["overload", "cache_pressure", "workers_full", "late_binding"]


class Decision(Struct, frozen=True, tag=True):
    """Why one attempt went where it did. Few are asked for, so its figures stay packed."""

    request_id: str
    attempt: int
    at: float  # on trio's clock
    model: str
    role: Role
    prompt_tokens: int
    queued_secs: float
    basis: str  # the policy's name, what overrode it, or the refusal's code
    targets: tuple[Target, ...] = ()  # all of the model's
    excluded: tuple[Exclusion, ...] = ()
    candidates: Rows | None = None  # positions in `targets`: the leading ones, or all if unbooked
    chosen: int | None = None  # a position in `targets`
    fact_names: tuple[str, ...] = ()  # of each candidate's overlap and load
    term_names: tuple[str, ...] = ()  # of what adds up to its cost
    figures: bytes = b""  # a column of doubles for each of those names, in their order
    best_cached_tokens: int = 0  # the most that any candidate held
    cached_tokens: int = 0  # what the chosen one held
    index_fallback: bool = False  # as in `Route`
    session: str | None = None  # as in `Agent`
    held_for: HoldReason | None = None  # if it waited: cache pressure, or else the last reason
    hint: TransferHint | None = None
    rule: str | None = None  # which of its rules a policy without costs applied
    moved: MoveCause | None = None  # these three as in `Request`
    began: float | None = None
    streamed: bool = False

    @property
    def facts(self) -> dict[str, Column]:
        return dict(zip(self.fact_names, self._columns(), strict=False))

    @property
    def terms(self) -> dict[str, Column]:
        return dict(zip(self.term_names, self._columns()[len(self.fact_names) :], strict=True))

    def _columns(self) -> list[Column]:
        names = len(self.fact_names) + len(self.term_names)
        return list(np.frombuffer(self.figures).reshape(names, -1)) if names else []


class BookedWork(Struct, frozen=True, kw_only=True):
    """The work that a booking puts on its target."""

    attempt: int
    model: str
    worker_id: int
    rank: int
    at: float
    prompt_tokens: int
    counted: bool  # `prompt_tokens` came from a tokenizer
    uncached_tokens: int  # to prefill there
    work: float  # seconds of prefill on the reference engine
    streamed: bool
    holds_slot: bool  # counts towards max_concurrent_requests
    repeats: bool = False  # counts towards the retry budget
    feed_cached_tokens: int | None = None  # the feed's prediction, trusted or not
    in_flight_tokens: int = 0  # the prefix that requests just sent may have added to that
    remote: bool = False  # another replica's
    feature_set: int = 0  # as in `Prompt`
    guessed: bool = False  # `work` may be far off, so it teaches nothing about the worker
    hinted_tokens: int = 0  # that it was told to copy from a peer
    sequences: int = 1  # these two as in `Request`
    copies: int = 1
    tenant: int = 0  # a hash of its client key's name; 0 without a key
    forced: bool = False  # a cold prompt, sent although no cache had room for it


class Booking(Struct, frozen=True, kw_only=True):
    attempt: int
    worker: Worker
    rank: int
    cached_tokens: int  # what the engine is expected to report
    credited_tokens: int  # what placement counted on, slower tiers and prefixes in flight too
    queued_secs: float = 0.0
    progress_every: int = 0  # report `Progress` after this many tokens; 0: never
    decision: Decision | None = None  # only when nothing was booked
    booked: BookedWork | None = None  # only when something was; for `Announced`
    hint: TransferHint | None = None


RefusalCode = Literal[
    "model_not_found",
    "no_available_workers",
    "workers_filtered_out",
    "pinned_worker_not_allowed",
    "workers_overloaded",
    "queue_full",
    "queue_timeout",
    "retry_budget_exhausted",
    "request_rejected",
    "shutting_down",
    "router_unavailable",
]


class Refusal(Struct, frozen=True):
    code: RefusalCode
    message: str
    decision: Decision | None = None  # only for a caller that would not have booked


class Queued(Struct, frozen=True):
    """Sent ahead of the answer, so that the caller knows that it was heard.

    It is sent again if the request is then held for longer, for the caches' or other keys' sake.
    """

    max_wait_secs: float
    is_held: bool = False


class Leg(Struct, frozen=True, kw_only=True):
    """Which workers one attempt may use, and what it does there."""

    role: Role = "regular"
    frameworks: tuple[str, ...] | None = None
    transport: TransportName | None = None
    tried: frozenset[int] = frozenset()  # workers to use only if no other is available
    prefills: bool = True  # False for a decode leg that receives its KV
    admitted: bool = False  # a further leg of a request that has its concurrency slot
    books: bool = True  # False only asks, and never waits
    surveys: bool = False  # only asks for the facts of all targets, overloaded or filtered too
    spares_caches: bool = True  # False for a caller that cannot be kept waiting for that

    @property
    def may_be_held(self) -> bool:
        """For the caches' or other keys' sake: only a request's first leg and attempt."""
        return self.spares_caches and self.prefills and not (self.admitted or self.tried)


class Route(ToIndexer, frozen=True):
    """Gateway to indexer, which adds `overlaps` and passes it to the selector."""

    attempt: int
    request: Request
    leg: Leg
    reply: Reply[Booking | Refusal | Queued]
    overlaps: Overlaps | None = None
    refreshes: bool = False  # the selector asking again, for a request in its queue
    skipped_indexer: bool = False  # it was late, so `overlaps` is missing
    index_fallback: bool = False  # the remote index did not answer, so `overlaps` are all guesses


class MatchKeys(ToIndexer, frozen=True):
    """Asks an indexer for the exact overlaps of other routers' prompts."""

    prompts: list[dict[int, list[int]]]  # each as `Prompt.chains`
    reply: Reply[list[Overlaps]]


class PresumedState(Struct, frozen=True):
    """Where a hybrid model has checkpoints in one prompt. Depths count its rough blocks."""

    depths: tuple[int, ...] = ()  # in order
    lost: tuple[int, int] | None = None  # before those: it has none beyond one and up to the other
    resumes_anywhere: bool = False  # its replies show that it needs none


class CacheChange(Struct, frozen=True):
    """What the selector presumes of one target's cache. Keys are those of rough blocks, packed."""

    worker_id: int
    incarnation: int
    rank: int
    stored: bytes  # a whole prompt, or nothing
    evicted: list[tuple[bytes, int]] = []  # after that: runs of keys, and how many of each stay
    model_bytes: int = 0  # what the selector's model of this cache now takes
    presumed: PresumedState | None = None  # of `stored`; None for a dense model


class Routed(ToIndexer, frozen=True):
    """Selector to indexer: keeps the approximate index, as a feed keeps the exact one."""

    changes: list[CacheChange]
    afresh: bool = False  # first forget every guess, since no eviction may ever come for it
    shed_blocks: int = 0  # of those evicted, how many only for want of the router's memory


class FirstToken(Struct, frozen=True, tag=True):
    attempt: int
    at: float


class Progress(Struct, frozen=True):
    attempt: int
    output_tokens: int
    decay: float | None = None  # how much of the request's own KV still counts, 0 to 1


class ResponseStored(Struct, frozen=True):
    response_id: str
    tenant: str
    worker_id: int
    rank: int


# Only "failed" counts against a worker. "declined" is a client's error or a full engine queue.
Outcome = Literal["ok", "failed", "declined", "cancelled"]


class Usage(Struct, frozen=True):
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None


UNSENT = "unsent"  # the `reply` of a booking that was given back unused


class Finished(Struct, frozen=True, tag=True):
    attempt: int
    outcome: Outcome
    at: float
    usage: Usage | None = None
    reply: str | None = None  # the worker's status, or "timeout" or "connection"
    bad_request: bool = False  # that status is the client's doing, and says nothing of the worker
    silent_secs: float = 0.0  # for which its stream had brought nothing, roughly


class Blamed(ToTracker, frozen=True):
    """Caller to tracker: the worker answered with an error that may be its own fault."""

    proven: bool  # another worker then served the same request
    at: float


class Announce(Struct, frozen=True):
    """A new selector asks a caller for the bookings that it holds."""


class Announced(Struct, frozen=True):
    prefilling: list[BookedWork]  # those whose first token is still to come
    decoding: list[BookedWork]


class Abandon(Struct, frozen=True):
    """Tracker to gateway: send elsewhere the requests that await this worker, where possible."""

    worker_url: str
    reason: str


class Vacate(Struct, frozen=True):
    """To the gateway: move this worker's begun streams. It is repeated, for those yet to begin."""

    worker_url: str


class InspectSilence(Struct, frozen=True):
    """Tracker to gateway: how many seconds ago did an open response from there bring a byte?"""

    worker_url: str
    reply: Reply[float | None]


class StopAdmitting(Struct, frozen=True):
    """The daemon is draining: let nothing wait in the queue."""
