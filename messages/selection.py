"""The selection API's bodies, in Dynamo's shapes, and the messages of its reservations actor."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from messages.address import Reply
from messages.cache import HeldBlocks
from messages.config import CountOrZero, Fraction, Name, NonNegative
from messages.media import Features
from messages.routing import Booking, Leg, Request, TransferHint

DEFAULT = "default"

Small = Annotated[int, Meta(ge=0, lt=2**32)]
Hashes = Annotated[list[int], Meta(max_length=2**18)]
Weight = Annotated[float, Meta(ge=-1e9, le=1e9)]
# It has to fit in one segment of a path.
SelectionId = Annotated[str, Meta(pattern=r"^(?!\.\.?$)[!-.0-~]{1,256}$(?!\n)")]


class Body(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class Overrides(Body, frozen=True, kw_only=True):
    overlap_score_credit: NonNegative | None = None
    prefill_load_scale: NonNegative | None = None
    router_temperature: NonNegative | None = None
    shared_cache_multiplier: NonNegative | None = None
    track_prefill_tokens: bool | None = None


class PromptBody(Body, frozen=True, kw_only=True):
    """A prompt is `token_ids`, or `sequence_hashes` with `isl_tokens`, or a `chat`."""

    model_name: Name = DEFAULT
    routing_group: Name = DEFAULT
    token_ids: Annotated[list[Small], Meta(min_length=1, max_length=2**22)] | None = None
    features: Features | None = None  # the media among `token_ids`
    chat: dict[str, Any] | None = None  # a body for /v1/chat/completions
    block_hashes: Hashes | None = None
    sequence_hashes: Hashes | None = None
    isl_tokens: Annotated[int, Meta(gt=0, lt=2**31)] | None = None
    lora_name: Name | None = None
    cache_salt: Name | None = None
    router_config_override: Overrides | None = None
    is_eagle: bool | None = None  # ignored: block keys are the same either way


class PinnedWorker(Body, frozen=True, kw_only=True):
    worker_id: CountOrZero
    dp_rank: Small | None = None


class Taints(Body, frozen=True, kw_only=True):
    required_taints: Annotated[tuple[Name, ...], Meta(max_length=64)] = ()
    preferred_taints: Annotated[dict[Name, Weight], Meta(max_length=64)] = {}


class SelectBody(PromptBody, frozen=True, kw_only=True):
    selection_id: SelectionId | None = None
    expected_output_tokens: Small | None = None
    priority_jump: Weight | None = None
    strict_priority: Small | None = None
    queue_class: Name | None = None
    session_id: Name | None = None
    pinned_worker: PinnedWorker | None = None
    allowed_worker_ids: Annotated[frozenset[CountOrZero], Meta(max_length=65536)] | None = None
    routing_constraints: Taints | None = None


class ReservationBody(PromptBody, frozen=True, kw_only=True):
    """`selection_id` alone books a remembered selection; with `worker_id`, the given prompt."""

    selection_id: SelectionId | None = None
    worker_id: CountOrZero | None = None
    dp_rank: Small | None = None
    expected_output_tokens: Small | None = None
    effective_prefill_tokens: Small | None = None
    track_prefill_tokens: bool | None = None


class OutputBlockBody(Body, frozen=True, kw_only=True):
    decay_fraction: Fraction | None = None


class Overlap(Struct, frozen=True):
    """Leading prompt tokens. The tiers are cumulative; `dp` is the device's, by rank."""

    longest_matched: int
    gpu: int
    cpu: int
    disk: int
    dp: dict[int, int]


class Selected(Struct, frozen=True, kw_only=True, omit_defaults=True):
    selection_id: str | None = None
    model_name: str
    routing_group: str
    worker_id: int
    dp_rank: int
    endpoint: str
    block_size: int
    effective_prefill_tokens: int
    overlap: Overlap | None = None
    transfer_hint: TransferHint | None = None
    request_fields: dict[str, Any] | None = None  # to add to the request's body, for that hint
    attempt: int | None = None  # this and the rest: only for a reservation
    sequence_hashes: list[int] | None = None
    isl_tokens: int | None = None
    track_prefill_tokens: bool | None = None


class Done(Struct, frozen=True):
    status: Literal["ok"] = "ok"


class PotentialLoad(Struct, frozen=True, kw_only=True):
    worker_id: int
    dp_rank: int
    potential_prefill_tokens: int
    potential_decode_blocks: int
    active_requests: int


class PartitionLoads(Struct, frozen=True, kw_only=True):
    model_name: str
    routing_group: str
    loads: list[PotentialLoad]
    pending_count: int
    pending_isl_tokens: int


class WorkerOverlap(Struct, frozen=True):
    worker_id: int
    dp_rank: int
    device_blocks: int
    host_pinned_blocks: int
    disk_blocks: int
    shared_beyond_device_blocks: int


class SharedOverlap(Struct, frozen=True):
    enabled: bool
    total_hit_blocks: int
    ranges: list[tuple[int, int]]  # of blocks, the end excluded


class OverlapScores(Struct, frozen=True, kw_only=True):
    block_size: int
    num_blocks: int
    shared_cache: SharedOverlap
    workers: list[WorkerOverlap]


class IndexDump(Struct, frozen=True, kw_only=True):
    version: Literal[1] = 1
    block_size: int
    truncated: bool
    events: list[HeldBlocks]


class Readiness(Struct, frozen=True):
    ready: bool
    schedulable_workers: int
    workers: list[dict[str, Any]]


class BranchHolder(Struct, frozen=True):
    worker_id: int
    dp_rank: int
    endpoint: str
    cached_tokens: int


class Lineage(Struct, frozen=True):
    session_id: str
    branches: list[list[int]]
    holders: list[BranchHolder]  # one for each branch


# The reservations actor.


Problem = Literal[
    "reservation_exists",
    "reservation_not_found",
    "selection_not_found",
    "stale_attempt",
    "too_many_reservations",
]


class Selection(Struct, frozen=True):
    """What it takes to book a choice later. `request` is pinned to the chosen target."""

    request: Request
    leg: Leg
    routing_group: str


class Remember(Struct, frozen=True):
    id: str
    selection: Selection


class RecallSelection(Struct, frozen=True):
    id: str
    reply: Reply[Selection | Problem]


class Claim(Struct, frozen=True):
    """Takes the id while its attempt waits for a worker. `Reserved` or `Abandoned` must follow."""

    id: str
    ticket: int
    reply: Reply[Done | Problem]


class Reserved(Struct, frozen=True):
    """The booking is the reservations actor's to release from now on."""

    id: str
    ticket: int
    booking: Booking


class Abandoned(Struct, frozen=True):
    id: str
    ticket: int


class ReportProgress(Struct, frozen=True):
    id: str
    event: Literal["prefill_complete", "output_block", "free"]
    attempt: int | None  # if given, it must be the reservation's
    decay: float | None
    reply: Reply[Done | Problem]


class InspectOutput(Struct, frozen=True):
    reply: Reply[dict[tuple[int, int], float]]  # output blocks, by worker and rank
