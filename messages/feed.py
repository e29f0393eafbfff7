"""KV-event wire formats: what engines publish, and the feed protocol (docs/apis.md)."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from messages.cache import CacheEvent, FeedCheckpoints
from messages.config import Count, CountOrZero, NonNegative

FEED_VERSION = 1
MAX_FEED_MESSAGE_BYTES = 2**20
MAX_RANKS = 1024
MAX_KIND_LENGTH = 64

RankList = Annotated[
    tuple[Annotated[int, Meta(ge=0, lt=MAX_RANKS)], ...], Meta(max_length=MAX_RANKS)
]


class FeedHead(Struct, frozen=True):
    """The part of a hello that every version of the protocol keeps."""

    version: int


class Hello(Struct, frozen=True, kw_only=True, tag="hello"):
    version: int
    key_fingerprint: str
    heartbeat_secs: Annotated[float, Meta(gt=0, le=300)]


class PublisherStatus(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How well the sender hears its engine."""

    state: Literal["connecting", "syncing", "live", "down"]
    detail: Annotated[str, Meta(max_length=1024)] = ""
    block_size: Count | None = None
    heard_ranks: RankList = ()
    incomplete_ranks: RankList = ()
    malformed_events: CountOrZero = 0
    gaps: CountOrZero = 0
    lag_secs: NonNegative = 0.0
    unusable_cache: Annotated[str, Meta(max_length=MAX_KIND_LENGTH)] | None = None
    checkpoints: FeedCheckpoints | None = None  # None if the events name no cache group


class Update(Struct, frozen=True, kw_only=True, tag="update"):
    """Part of a snapshot, a delta or, without events, a heartbeat."""

    epoch: CountOrZero  # a new one voids all that came before, and starts with a snapshot
    seq: CountOrZero  # from 0 in each epoch
    status: PublisherStatus
    events: list[CacheEvent] = []


class EngineEvent(Struct, frozen=True, kw_only=True):
    """The fields that vLLM's and SGLang's block events have had. Missing and nil are alike."""

    block_hashes: list[int | bytes]
    medium: str | None = None
    group_idx: int | None = None
    locality: str | None = None
    ownership: Any = None


class EngineStored(EngineEvent, frozen=True, kw_only=True):
    parent_block_hash: int | bytes | None = None
    token_ids: list[Any] | None = None  # pairs under EAGLE
    block_size: Annotated[int, Meta(ge=0, le=2**24)] | None = None
    lora_id: int | None = None
    lora_name: str | None = None
    cache_salt: str | None = None
    extra_keys: list[list[Any] | None] | None = None
    kv_cache_spec_kind: str | None = None
    kv_cache_spec_sliding_window: int | None = None
