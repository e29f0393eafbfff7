"""/index: this router's exact index, for the replicas that name it as their `indexer_url`."""

from collections import defaultdict
from functools import partial

import msgspec
import numpy as np
from quart import current_app
from xxhash import xxh3_128_hexdigest

from actors.runtime.replies import ask
from actors.subscriber.feed import key_fingerprint
from messages.fleet import Target
from messages.load import FeedStatus, InspectSelector, SelectorStatus
from messages.remote_index import (
    EXACT_COLUMNS,
    FEEDS_PATH,
    INDEX_VERSION,
    KEY_TYPE,
    MAX_KEYS,
    OVERLAPS_PATH,
    TOKENS_TYPE,
    IndexAnswer,
    IndexedWorker,
    IndexFeeds,
    IndexQuery,
    Layout,
)
from messages.routing import MatchKeys, Overlaps
from router.admin.api import Admin, AdminApi, invalid
from router.http.wire import RefusalError

api = AdminApi("index")

_Layouts = dict[str, tuple[tuple[Target, ...], Layout]]  # by model

_KEY_BYTES = np.dtype(KEY_TYPE).itemsize
_CONNECTING = FeedStatus(state="connecting")


@api.operation("GET", FEEDS_PATH)
async def get_index_feeds(admin: Admin) -> IndexFeeds:
    """The workers that this router's index covers, and the state of their feeds."""
    _require_own_index(admin)
    status: SelectorStatus = await ask(admin.core.selector, partial(InspectSelector, workers=True))
    workers = []
    for worker in admin.core.fleet.value.workers.values():
        facts, known = worker.facts, status.workers.get(worker.id)
        feed = ((known and known.load.feed) or _CONNECTING) if worker.subscriber else None
        if facts.models and (worker.discovered or feed):
            indexed = IndexedWorker(worker.url, facts.models, facts.ranks, facts.block_size, feed)
            workers.append(indexed)
    return IndexFeeds(INDEX_VERSION, key_fingerprint(admin.core.shared_key.seed), workers)


@api.operation("POST", OVERLAPS_PATH, only_reads=True)
async def query_index(admin: Admin, body: IndexQuery) -> IndexAnswer:
    """How many leading tokens of each prompt each target holds. It records nothing."""
    _require_own_index(admin)
    _check(admin, body)
    numbers = defaultdict[str, list[int]](list)
    for number, prompt in enumerate(body.prompts):
        numbers[prompt.model].append(number)
    answer = IndexAnswer({}, [None] * len(body.prompts))
    for model, asked in numbers.items():
        if not ((pools := admin.core.fleet.value.models.get(model)) and pools.indexer):
            continue
        chains = [_unpacked(body.prompts[number].chains) for number in asked]
        found: list[Overlaps] = await ask(pools.indexer.queries, partial(MatchKeys, chains))
        if (layout := _layout(admin, model, found[0].targets)).id != body.layouts.get(model):
            answer.layouts[model] = layout
        for number, overlaps in zip(asked, found, strict=True):
            answer.overlaps[number] = {
                name: column.astype(TOKENS_TYPE).tobytes()
                for name in EXACT_COLUMNS
                if (column := getattr(overlaps, name)) is not None
            }
    return answer


def _require_own_index(admin: Admin) -> None:
    """So routers can form no chain, and no loop."""
    if admin.core.remote_index:
        raise RefusalError(409, "index_is_remote", "that router has an indexer_url itself")


def _check(admin: Admin, query: IndexQuery) -> None:
    if query.version != INDEX_VERSION:
        raise invalid(f"version must be {INDEX_VERSION}")
    if query.key_fingerprint != key_fingerprint(admin.core.shared_key.seed):
        raise RefusalError(409, "index_key_mismatch", "the keys were made under another shared key")
    sizes = [len(packed) for prompt in query.prompts for packed in prompt.chains.values()]
    if any(size % _KEY_BYTES for size in sizes) or sum(sizes) // _KEY_BYTES > MAX_KEYS:
        message = f"a query takes at most {MAX_KEYS} keys, of {_KEY_BYTES} bytes each"
        raise invalid(message)


def _unpacked(chains: dict[int, bytes]) -> dict[int, list[int]]:
    return {size: np.frombuffer(keys, KEY_TYPE).tolist() for size, keys in chains.items() if keys}


def _layout(admin: Admin, model: str, targets: tuple[Target, ...]) -> Layout:
    layouts: _Layouts = current_app.extensions.setdefault("index_layouts", {})
    known = layouts.get(model)
    if known is None or known[0] is not targets:
        for gone in layouts.keys() - admin.core.fleet.value.models.keys():
            del layouts[gone]
        named = [(target.worker.url, target.rank) for target in targets]
        layout = Layout(xxh3_128_hexdigest(msgspec.json.encode(named)), named)
        known = layouts[model] = targets, layout
    return known[1]
