"""Makes a `Prompt` of a body, by the best means that the pool can use and time allows."""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import structlog
import trio
from xxhash import xxh3_64_intdigest

from actors.blockkeys import ROUGH_BLOCK_BYTES, TOKEN_BYTES, chain, root_key
from actors.mailbox import Published
from messages.config import Config
from messages.fleet import ANONYMOUS, ModelPools, Worker
from messages.routing import Constraints, Prompt
from router.http.client import HttpClient
from router.prompts.dialects import Json, as_chat, template_variables
from router.prompts.mooncake import Mooncake, Runs
from router.prompts.outline import Outline, TooLarge, outline
from router.prompts.pieces import Piece, PieceCache, chain_in_pieces
from router.prompts.remote import RemoteTokenizer
from router.prompts.shelf import Shelf

if TYPE_CHECKING:
    from router.prompts.local import LocalTokenizer

T = TypeVar("T")
Chains = dict[int, list[int]]
Exact = tuple[bytes, Chains]  # the engine's tokens, and their block keys

_INLINE_BYTES = 2**18  # well under a millisecond of hashing; more goes to a thread
_INLINE_BLOCKS = 4096
_MAX_TOKENIZED_BYTES = 16 * 2**20  # some four million tokens
_MAX_REMOTE_BYTES = 2 * 2**20  # more would stall the worker, and parsing its answer stall us
_MAX_HASHED_BYTES = 16 * 2**20
_MAX_BLOCKS = 2**20  # in one chain
_PIECE_CACHE_BYTES = 128 * 2**20
_MOST_STATED = 2**20  # tokens
_THREADS = 4
_MAX_WAITING = 256  # for a tokenizer thread; more could not be served in time
_MAX_MODELS = 1024
_WARN_EVERY_SECS = 60.0
_ROOT_FIELDS = frozenset({"cache_salt", "extra_key", "lora_path"})
_NO_PREFILL = ("/tokenize", "/detokenize", "/count_tokens")

log = structlog.get_logger()


class _Fed(NamedTuple):
    """The workers of a model that have a feed: those whose tokens must be matched."""

    pools: ModelPools
    workers: tuple[Worker, ...]
    framework: str
    turn: "count[int]"


class Prompts:
    def __init__(self, config: Published[Config], client: HttpClient, seed: int = 0) -> None:
        self._config = config
        self._seed = seed
        self._shelf = Shelf(config)
        self._remote = RemoteTokenizer(client)
        self.shared_cache = Mooncake(client)
        self._pieces = PieceCache(_PIECE_CACHE_BYTES)
        self._fed: dict[str, _Fed] = {}
        # Apart, so that a hung tokenizer cannot hold up the fallback.
        self._tokenizing = trio.CapacityLimiter(_THREADS)
        self._hashing = trio.CapacityLimiter(2)
        self._next_warning = -math.inf

    async def run(self) -> None:
        await self._shelf.run()

    @property
    def ready(self) -> bool:
        return "loading" not in self.status().values()

    def status(self) -> dict[str, str]:
        """By model with a configured tokenizer: "loading", "loaded" or "failed: <reason>"."""
        return self._shelf.status()

    async def read(
        self,
        path: str,
        body: dict[str, Any],
        pools: ModelPools,
        *,
        adapter: str | None = None,
        stated_tokens: int | None = None,
        constraints: Constraints | None = None,
    ) -> Prompt:
        """Never raises: judging a body is for the engine, so an odd one is routed by load."""
        if path.endswith(_NO_PREFILL):
            return Prompt(tokens=1)
        root = None if pools.indexer is None else self._root(body, adapter)
        try:
            try:
                found, rough = _survey(path, body, root, _INLINE_BYTES)
            except TooLarge:
                found, rough = await self._in_thread(_survey, path, body, root, math.inf)
        except (TypeError, ValueError, OverflowError, RecursionError):
            return Prompt(tokens=min(stated_tokens or 1, _MOST_STATED), stated_tokens=stated_tokens)

        first = len(found.data) // TOKEN_BYTES if found.form == "ids" else None
        chains: Chains = {}
        shared_runs: Runs = ()
        # The store's hashes for a salt or an adapter start otherwise, in a way that is not known.
        settings = self._config.value.models.get(pools.name) if root == self._seed else None
        store = settings and settings.shared_cache
        wants_tokens = root is not None and (pools.block_sizes or store) and found.form != "opaque"
        if wants_tokens and (exact := await self._exact(found, body, pools, root or 0)):
            first, chains = len(exact[0]) // TOKEN_BYTES, exact[1]
            if store:
                shared_runs = await self.shared_cache.look_up(store, exact[0])
        counted = first is not None and (found.form == "ids" or found.size == len(found.data))
        if first is None:
            tokens = math.ceil(found.size / TOKEN_BYTES) or 1
            if stated_tokens:  # within reason, since it sets the request's place in the queue
                tokens = max(min(stated_tokens, _MOST_STATED), tokens // 4)
        else:  # the rest of a batch is taken to be as dense as its first prompt
            tokens = first * found.size // len(found.data)
        per_block = tokens * ROUGH_BLOCK_BYTES / max(found.size, ROUGH_BLOCK_BYTES)
        head = found.head
        if self._seed and head is not None:
            head = xxh3_64_intdigest(head.to_bytes(8), self._seed)
        return Prompt(
            tokens=tokens,
            counted=counted,
            stated_tokens=stated_tokens,
            characters=found.characters,
            chains=chains,
            rough=rough,
            tokens_per_rough_block=per_block,
            head=head,
            shared_runs=shared_runs,
        )

    def _root(self, body: Json, adapter: str | None) -> int:
        if not adapter and _ROOT_FIELDS.isdisjoint(body):
            return self._seed
        salt, extra_key = _option(body, "cache_salt"), _option(body, "extra_key")
        if extra_key:
            salt = f"{salt or ''}\0{extra_key}"
        return root_key(adapter or _option(body, "lora_path"), salt, self._seed)

    async def _exact(
        self, found: Outline, body: Json, pools: ModelPools, root: int
    ) -> Exact | None:
        """None if they cannot be had in time."""
        if not 0 < len(found.data) <= _MAX_TOKENIZED_BYTES:
            return None
        if found.form == "ids":
            return await self._chains(found.data, pools, root)
        deadline = trio.current_time() + self._config.value.tokenize_timeout_secs
        local = self._shelf.get(pools.name)
        fed = self._fed_workers(pools)
        try:
            if local is None or not (found.form == "text" or local.has_template):
                if len(found.data) > _MAX_REMOTE_BYTES:
                    return None
                request = await self._soon(found, _remote_request, found, body, fed)
                tokens = await self._remote.tokenize(fed.workers, fed.turn, request, deadline)
                return await self._chains(tokens, pools, root) if tokens else None
            if self._tokenizing.statistics().tasks_waiting >= _MAX_WAITING:
                raise trio.TooSlowError
            with trio.fail_at(deadline):
                exact, pieces = await trio.to_thread.run_sync(
                    self._tokenize,
                    *(local, found, body, fed, root),
                    abandon_on_cancel=True,
                    limiter=self._tokenizing,
                )
        except Exception as error:  # a template can raise anything
            if trio.current_time() >= self._next_warning:
                self._next_warning = trio.current_time() + _WARN_EVERY_SECS
                # Only the type: the message may quote the prompt.
                log.warning("routed by text", model=pools.name, cause=type(error).__name__)
            return None
        self._pieces.keep(pieces)
        return exact

    def _tokenize(
        self, local: "LocalTokenizer", found: Outline, body: Json, fed: _Fed, root: int
    ) -> tuple[Exact | None, list[Piece]]:
        pieces: list[Piece] = []
        if found.form == "text":
            tokens = local.encode(found.text, body.get("add_special_tokens") is not False)
        else:
            text = local.render(as_chat(found.form, body), fed.framework)
            if body.get("add_special_tokens"):
                tokens = local.encode(text, add_special_tokens=True)
            else:
                pieces = local.encode_pieces(text, self._pieces.known, root)
                tokens = b"".join(packed for _, packed in pieces)
        keys_of = partial(chain_in_pieces, known=self._pieces.known, pieces=pieces)
        return _chained(tokens, fed.pools, root, keys_of) if tokens else None, pieces

    async def _chains(self, tokens: bytes, pools: ModelPools, root: int) -> Exact:
        if len(tokens) <= _INLINE_BLOCKS * TOKEN_BYTES * min(pools.block_sizes, default=math.inf):
            return _chained(tokens, pools, root)
        return await self._in_thread(_chained, tokens, pools, root)

    async def _soon(self, found: Outline, work: Callable[..., T], *args: object) -> T:
        if len(found.data) <= _INLINE_BYTES:
            return work(*args)
        return await self._in_thread(work, *args)

    async def _in_thread(self, work: Callable[..., T], *args: object) -> T:
        return await trio.to_thread.run_sync(
            work, *args, abandon_on_cancel=True, limiter=self._hashing
        )

    def _fed_workers(self, pools: ModelPools) -> _Fed:
        fed = self._fed.get(pools.name)
        if fed is None or fed.pools is not pools:
            everyone = {target.worker.id: target.worker for target in pools.targets}.values()
            workers = tuple(w for w in everyone if w.subscriber is not None) or tuple(everyone)
            frameworks = Counter(worker.facts.framework for worker in workers)
            commonest = max(frameworks, key=frameworks.__getitem__, default=ANONYMOUS)
            if len(self._fed) >= _MAX_MODELS:
                self._fed.clear()
            turn = fed.turn if fed else count()
            fed = self._fed[pools.name] = _Fed(pools, workers, commonest, turn)
        return fed


def _survey(path: str, body: Json, root: int | None, budget: float) -> tuple[Outline, list[int]]:
    found = outline(path, body, budget)
    if root is None:
        return found, []
    return found, chain(found.data[:_MAX_HASHED_BYTES], ROUGH_BLOCK_BYTES, root)


def _chained(
    tokens: bytes,
    pools: ModelPools,
    root: int,
    keys_of: Callable[[bytes, int, int], list[int]] = chain,
) -> Exact:
    chains = {
        size: keys_of(tokens[: _MAX_BLOCKS * size * TOKEN_BYTES], size * TOKEN_BYTES, root)
        for size in pools.block_sizes
    }
    return tokens, chains


def _remote_request(found: Outline, body: Json, fed: _Fed) -> Json:
    if found.form == "text":
        special = body.get("add_special_tokens") is not False
        return {"model": fed.pools.name, "prompt": found.text, "add_special_tokens": special}
    chat = as_chat(found.form, body)
    # vLLM's /tokenize has no `reasoning_effort` of its own.
    if variables := template_variables(chat, fed.framework):
        chat["chat_template_kwargs"] = variables
    return {"model": fed.pools.name, **chat}


def _option(body: Json, field: str) -> str | None:
    value = body.get(field)
    if isinstance(value, list) and value:  # SGLang takes one for each prompt of a batch
        value = value[0]
    return value[:4096] if isinstance(value, str) else None
