"""Workers and pools, as the registry publishes them, and the messages that change them."""

from typing import Any, Literal

from msgspec import Struct

from messages.address import Address, Reply, ToIndexer, ToTracker
from messages.cache import CacheEvents, Checkpoints, FeedCheckpoints, PingBridge, Resynchronise
from messages.config import Count, Role, TransportName, WorkerSpec

SUBSCRIBER_STOPPED = "the subscriber was stopped"  # why a feed is down, when that is on purpose
ANONYMOUS = "anonymous"

Origin = Literal["config", "api", "file", "dns", "kubernetes"]
EditKind = Literal["added", "configured", "removed"]


class EventSource(Struct, frozen=True):
    """Where one rank publishes KV events over ZeroMQ, or a gRPC worker's URL for all ranks."""

    rank: int
    endpoint: str
    replay_endpoint: str | None = None
    topic: str = ""


class TokenFacts(Struct, frozen=True, kw_only=True):
    """What the router must know of a model to speak to its worker in tokens, as over gRPC."""

    tokenizer: str = ""  # a checksum of the files that it hands out; empty if it gives none
    generates: bool | None = None  # else it embeds; None if it does not tell
    vocabulary: int | None = None  # its size
    eos_tokens: tuple[int, ...] = ()
    sampling_defaults: dict[str, Any] = {}  # the model's own
    reasoning_parser: str | None = None  # the engine's name for the one that it runs
    constrains_after_reasoning: bool = False  # else structured output starts at the first token


class WorkerFacts(Struct, frozen=True, kw_only=True):
    """What an engine tells about itself."""

    framework: str = ANONYMOUS
    models: tuple[str, ...] = ()
    adapters: dict[str, str] = {}  # adapter name to base model
    aliases: dict[str, str] = {}  # a further name that the engine lists, to its model
    model_cards: tuple[dict[str, Any], ...] = ()  # its entries in /v1/models
    block_size: int | None = None
    kv_capacity_tokens: int | None = None  # of one rank
    context_tokens: int | None = None  # the longest sequence that it takes
    version: str | None = None
    process: str | None = None  # changes when it restarts; None if nothing tells
    ranks: int = 1  # that a request can choose among; the router counts them from 0
    first_rank: int = 0  # the engine's number for the first, if its group spans servers
    pins_by_group: bool = False  # requests too must name a rank by the engine's number
    unpinnable_ranks: int = 0  # it deals requests out among these itself, so it is one target
    event_sources: tuple[EventSource, ...] = ()
    role: Role | None = None
    bootstrap_port: int | None = None
    tokens: TokenFacts | None = None  # only of a gRPC worker
    caches_prompts: bool = True  # False if it says that its prefix cache is off
    checkpoints: Checkpoints | None = None  # None for a dense model
    prefixes_adapters: bool = False  # requests name an adapter as `base:adapter`
    reads_shared_store: bool = True  # it can load KV from its model's `shared_cache`
    decodes_alone: bool = True  # as a decode worker, it can answer without a prefill worker
    takes_transfer_hints: bool = False  # it can copy KV from a peer, once it has `kv_p2p`

    def pin(self, rank: int) -> int:
        """How a request names this rank."""
        return rank + self.first_rank if self.pins_by_group else rank


class Worker(Struct, frozen=True, kw_only=True):
    id: int  # never reused
    incarnation: int  # grows when what was known of its cache stops being valid
    spec: WorkerSpec
    origin: Origin
    facts: WorkerFacts  # `discovered` and the feed's shape, overridden by `spec`
    discovered: WorkerFacts | None = None
    feed_block_size: int | None = None
    feed_checkpoints: FeedCheckpoints | None = None
    remote_feed: bool = False  # the router at `indexer_url` reads its feed
    draining: bool = False  # for either of the next two reasons
    drained: bool = False  # by an operator
    withdrawn: bool = False  # by its source, as a terminating pod is
    moving: bool = False  # an operator wants its streams moved; it lasts while it is `drained`
    moves_at: float | None = None  # the Unix time from which its source wants that
    tracker: Address[ToTracker]
    subscriber: Address[Resynchronise | PingBridge] | None = None  # None without a feed

    @property
    def url(self) -> str:
        return self.spec.url

    @property
    def transport(self) -> TransportName:
        return self.spec.transport

    @property
    def role(self) -> Role:
        return self.facts.role or "regular"

    def is_vacated(self, now: float) -> bool:
        """Whether its streams are to go on elsewhere. `now` is Unix time."""
        return self.moving or (self.moves_at is not None and now >= self.moves_at)

    def has_label(self, label: str) -> bool:
        """Given as "name" or "name=value"."""
        name, has_value, value = label.partition("=")
        return self.spec.labels.get(name) == value if has_value else name in self.spec.labels

    def can_stand_in_for(self, other: "Worker") -> bool:
        """For some requests at least."""
        if self.id == other.id or self.draining or self.role != other.role:
            return False
        if self.role == "regular":  # gRPC carries only some of what HTTP does
            return self.transport in ("http", other.transport)
        return (self.facts.framework, self.transport) == (other.facts.framework, other.transport)


class Target(Struct, frozen=True):
    """One data-parallel rank: what a request is routed to."""

    worker: Worker
    rank: int


class IndexerAddress(Struct, frozen=True):
    queries: Address[ToIndexer]
    events: Address[CacheEvents]
    remote_secs: float = 0.0  # how much longer a route may take, for a remote index


class ModelPools(Struct, frozen=True, kw_only=True):
    name: str
    targets: tuple[Target, ...]  # columns of overlaps follow this order
    pools: dict[str, dict[Role, tuple[int, ...]]]  # framework, role, positions in `targets`
    block_sizes: tuple[int, ...] = ()  # of the workers with a feed; empty: do not tokenize
    has_grpc: bool = False
    has_roles: bool = False  # some worker is not a regular one
    indexer: IndexerAddress | None = None  # None when no policy of this model reads the cache
    has_p2p: bool = False  # some worker has `kv_p2p`
    is_hybrid: bool = False  # some worker resumes only at checkpoints
    releases: frozenset[tuple[str, str | None]] = frozenset()  # each framework with each version


class StoredWorker(Struct, frozen=True):
    """The last edit of a worker through the API. Only a cluster keeps other kinds than "added"."""

    spec: WorkerSpec  # only the URL, unless it was added
    draining: bool = False
    kind: EditKind = "added"
    changed_at: float = 0.0  # Unix time, in a cluster


class Identity(Struct, frozen=True, omit_defaults=True):
    id: Count
    draining: bool = False  # by an operator


class Identities(Struct, frozen=True):
    """What a worker keeps through a restart or an upgrade, whichever source lists it."""

    next_id: Count = 1
    by_url: dict[str, Identity] = {}


class Fleet(Struct, frozen=True, kw_only=True):
    """An immutable snapshot. A model's `ModelPools` is the same object until it changes."""

    workers: dict[int, Worker] = {}
    models: dict[str, ModelPools] = {}
    adapters: dict[str, tuple[str, str]] = {}  # name in a request to (model, adapter)
    aliases: dict[str, str] = {}  # a further name in a request to its model
    next_worker_id: int = 1
    edits: dict[str, StoredWorker] = {}  # by URL; the same object until it changes
    awaited: dict[str, Identity] = {}  # the last daemon's workers that no source has listed yet
    departed: dict[str, float] = {}  # names whose last worker left, to when they are forgotten

    def has_just_lost(self, name: str, now: float) -> bool:
        """`now` is Unix time."""
        return now < self.departed.get(name, 0.0)


class EditRefusal(Struct, frozen=True):
    code: Literal["worker_not_found", "worker_exists", "invalid_worker", "state_not_saved"]
    message: str


class AddWorker(Struct, frozen=True):
    spec: WorkerSpec
    reply: Reply[Worker | EditRefusal]


class UpdateWorker(Struct, frozen=True):
    worker_id: int
    reply: Reply[Worker | EditRefusal]
    settings: dict[str, Any] = {}  # checked fields of its `WorkerSpec`; the others stay
    draining: bool | None = None
    moving: bool | None = None


class RemoveWorker(Struct, frozen=True):
    worker_id: int
    reply: Reply[Worker | EditRefusal]


class MergeWorkers(Struct, frozen=True):
    """Edits that were made through other replicas."""

    edits: list[StoredWorker]
    reply: Reply[None]


class Discovered(Struct, frozen=True):
    worker_id: int
    facts: WorkerFacts


class FeedShape(Struct, frozen=True):
    """What a worker's events show of its cache."""

    worker_id: int
    incarnation: int
    block_size: int
    checkpoints: FeedCheckpoints | None = None


class RemoteFeed(Struct, frozen=True):
    """Whether the router at `indexer_url` reads a worker's feed."""

    worker_id: int
    exists: bool


class Changed(Struct, frozen=True):
    """Wakes an actor to read a newly published fleet or configuration."""
