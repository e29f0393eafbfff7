"""Asks a Mooncake store, behind SGLang's HiCache, which pages of a prompt it holds."""

import math
from collections import Counter
from hashlib import sha256
from itertools import groupby
from urllib.parse import quote

import msgspec
import numpy as np
import structlog
import trio

from actors.blockkeys import TOKEN_BYTES
from messages.config import SharedCache
from router.http.client import HttpClient, HttpError
from router.process.metrics import Timings
from router.process.threads import SharedThreads, in_thread
from router.prompts.cooldowns import Cooldowns

Runs = tuple[tuple[int, int], ...]  # the first token of each, and the one after its last

_KEYS_A_CALL = 128
_MOST_KEYS = 4 * _KEYS_A_CALL  # a longer prompt is sampled
_INLINE_PAGES = 1024  # about a millisecond of hashing
_MOST_PAGES = 2**18
_REST_SECS = 1.0  # after a failure, so that a dead store does not delay every request
_WARN_EVERY_SECS = 60.0
_SECONDS_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1)
_SHARE_BUCKETS = (0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1)

log = structlog.get_logger()


class _Object(msgspec.Struct):
    ok: bool = False


class _Found(msgspec.Struct):
    success: bool
    data: dict[str, _Object] = {}


def page_hashes(tokens: bytes, page_size: int, eagle: bool = False) -> list[bytes]:
    if eagle:  # its pages are made of pairs of neighbours
        tokens = np.frombuffer(tokens, np.uint32).repeat(2)[1:-1].tobytes()
    size, digest = page_size * TOKEN_BYTES * (1 + eagle), b""
    starts = range(0, len(tokens) - size + 1, size)[:_MOST_PAGES]
    return [digest := sha256(digest + tokens[at : at + size]).digest() for at in starts]


def key_suffixes(store: SharedCache) -> list[str]:
    stages = [str(stage) for stage in range(store.pp_size)] if store.pp_size > 1 else [""]
    if store.mla:
        return [f"_{stage}_k" for stage in stages]
    shards = [f"_{rank}_{stage}".rstrip("_") for rank in range(store.tp_size) for stage in stages]
    return [f"{shard}_{half}" for shard in shards for half in "kv"]


async def _hash_in_time(
    store: SharedCache, tokens: bytes, threads: SharedThreads
) -> list[bytes] | None:
    """A prompt that is too long for that is no failure of the store's."""
    hashing = (tokens, store.page_size, store.eagle)
    if len(tokens) <= _INLINE_PAGES * store.page_size * TOKEN_BYTES:
        return page_hashes(*hashing)
    with trio.move_on_after(store.timeout_secs):
        return await in_thread(page_hashes, *hashing, abandon_on_cancel=True, limiter=threads)
    return None


class Mooncake:
    def __init__(self, client: HttpClient) -> None:
        self.lookups: Counter[str] = Counter(hit=0, miss=0, failed=0, skipped=0)
        self.seconds = Timings(_SECONDS_BUCKETS)  # of those that reached the store, or failed to
        self.hit_rates = Timings(_SHARE_BUCKETS)  # of those that it answered
        self._client = client
        self._threads = SharedThreads(2)
        self._resting, self._warned = Cooldowns(_REST_SECS), Cooldowns(_WARN_EVERY_SECS)

    async def look_up(self, store: SharedCache, tokens: bytes) -> Runs:
        """Never raises, and gives the hashing and then the store `timeout_secs` each."""
        if len(tokens) < store.page_size * TOKEN_BYTES:
            return ()
        began = trio.current_time()
        if (
            not self._resting.allows(store)
            or (pages := await _hash_in_time(store, tokens, self._threads)) is None
        ):
            self.lookups["skipped"] += 1
            return ()
        runs = None
        try:
            with trio.fail_after(store.timeout_secs):
                runs = await self._find(store, pages)
            self._resting.end(store)
        except* (HttpError, trio.TooSlowError) as errors:
            self._failed(store, str(errors.exceptions[0]) or "no answer within timeout_secs")
        self.lookups["failed" if runs is None else "hit" if runs else "miss"] += 1
        self.seconds.observe(trio.current_time() - began)
        if runs is not None and pages:
            held = sum(end - start for start, end in runs)
            self.hit_rates.observe(held / (len(pages) * store.page_size))
        return runs or ()

    async def _find(self, store: SharedCache, pages: list[bytes]) -> Runs:
        suffixes = key_suffixes(store)
        stride = math.ceil(len(pages) / max(1, _MOST_KEYS // len(suffixes))) or 1
        # A sampled page stands for those since the last.
        sampled = [
            [f"{store.key_prefix}{page.hex()}{suffix}" for suffix in suffixes]
            for page in pages[stride - 1 :: stride]
        ]
        keys = [key for page in sampled for key in page]
        held: set[str] = set()
        async with trio.open_nursery() as calls:
            for at in range(0, len(keys), _KEYS_A_CALL):
                calls.start_soon(self._ask, store, keys[at : at + _KEYS_A_CALL], held)
        runs, start = [], 0
        for present, alike in groupby(map(held.issuperset, sampled)):
            end = start + len(list(alike)) * stride * store.page_size
            if present:
                runs.append((start, end))
            start = end
        return tuple(runs)

    async def _ask(self, store: SharedCache, keys: list[str], held: set[str]) -> None:
        # The master would take an escaped comma for a part of a key.
        url = f"{store.url}/batch_query_keys?keys={quote(','.join(keys), safe=',')}"
        reply = await self._client.fetch("GET", url, timeout=store.timeout_secs, max_bytes=2**20)
        if reply.status != 200:
            raise HttpError(f"it answered {reply.status}")
        try:
            found = msgspec.json.decode(reply.body, type=_Found)
        except (ValueError, RecursionError):
            raise HttpError("its answer is not a Mooncake master's") from None
        if not found.success:
            raise HttpError("it reported a failure")
        held.update(key for key, entry in found.data.items() if entry.ok)

    def _failed(self, store: SharedCache, cause: str) -> None:
        self._resting.begin(store, _REST_SECS)
        if self._warned.once(store):
            log.warning("routing without the shared cache", url=store.url, cause=cause)
