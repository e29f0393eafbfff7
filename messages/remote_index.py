"""What a replica and the router that serves its index say to each other, and how that is going."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from messages.config import Count, Name
from messages.findings import Finding
from messages.load import FeedStatus
from messages.routing import Overlaps
from messages.selection import Body

INDEX_VERSION = 1
FEEDS_PATH, OVERLAPS_PATH = "/index/feeds", "/index/overlaps"
MAX_PROMPTS = 64  # in one query
MAX_KEYS = 65536  # in one query, and so of one prompt
KEY_TYPE, TOKENS_TYPE = "<u8", "<u4"  # as numpy names them
EXACT_COLUMNS = Overlaps.__struct_fields__[3:]  # those after the approximate ones


class IndexedWorker(Struct, frozen=True):
    url: str
    models: tuple[str, ...]
    ranks: int
    block_size: Count | None
    feed: FeedStatus | None  # None if the router reads none for it


class IndexFeeds(Struct, frozen=True):
    version: int
    key_fingerprint: str
    workers: list[IndexedWorker]  # those whose models are known


class PromptKeys(Body, frozen=True, kw_only=True):
    model: Name
    chains: Annotated[dict[Count, bytes], Meta(max_length=1024)]  # packed keys, by block size


class IndexQuery(Body, frozen=True, kw_only=True):
    version: int
    key_fingerprint: Name
    prompts: Annotated[list[PromptKeys], Meta(max_length=MAX_PROMPTS)]
    layouts: dict[Name, Name]  # by model: the id of the one that the replica has


class Layout(Struct, frozen=True):
    """The order of a model's columns. Workers' ids differ between routers, so it has URLs."""

    id: str
    targets: list[tuple[str, int]]  # URL and rank


class IndexAnswer(Struct, frozen=True):
    layouts: dict[str, Layout]  # by model; only those that the replica lacks
    # For each prompt, packed tokens by the name of the column. None if its model has no index.
    overlaps: list[dict[str, bytes] | None]


class RemoteIndexStatus(Struct, frozen=True, kw_only=True):
    url: str
    state: Literal["connecting", "live", "down"]
    findings: tuple[Finding, ...] = ()
    unindexed_workers: int = 0
