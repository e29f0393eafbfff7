"""The tokens that an engine will make of a prompt, from a local tokenizer or from a worker."""

import math
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, TypeVar

import structlog
import trio

from actors.blockkeys import TOKEN_BYTES, chain
from actors.runtime.snapshots import Published
from messages.config import Config
from messages.fleet import Fleet, ModelPools
from router.engines import engine_for
from router.engines.chat_format import Json, Traits, UnknownShape
from router.http.client import HttpClient
from router.process.threads import SharedThreads, in_thread
from router.prompts.cooldowns import Cooldowns
from router.prompts.exact.calibration import Calibrator
from router.prompts.exact.features import shape_of
from router.prompts.exact.remote import RemoteTokenizer
from router.prompts.exact.splicing import Splicer, is_worth_splicing
from router.prompts.exact.token_sources import TokenSources, token_sources
from router.prompts.exact.tokenizers import Tokenizers
from router.prompts.rough.flatten import FlatPrompt
from router.prompts.turn_cache import Recall, chain_in_pieces
from router.prompts.turns import with_turns_decoded

if TYPE_CHECKING:
    from router.prompts.exact.local import LocalTokenizer

T = TypeVar("T")
Chains = dict[int, list[int]]
KeysOf = Callable[[bytes, int, int], list[int]]  # as `chain`
Exact = tuple[bytes, Chains, int]  # the engine's tokens, their block keys, and the request's shape

INLINE_BYTES = 2**18  # well under a millisecond of hashing; more goes to a thread
_INLINE_BLOCKS = 4096
_MAX_TOKENIZED_BYTES = 16 * 2**20  # some four million tokens
MAX_REMOTE_BYTES = 2 * 2**20  # more would stall the worker, and parsing its answer stall us
_MAX_BLOCKS = 2**20  # in one chain
_THREADS = 4
_MAX_WAITING = 256  # of one tenant, for a tokenizer thread; more could not be served in time
_MAX_MODELS = 1024
_WARN_EVERY_SECS = 60.0
CAUSES = ("opaque", "unknown_shape", "extra_key", "too_large", "tokenize_failed", "render_failed")

log = structlog.get_logger()


class Inexact(Exception):
    """The engine's tokens cannot be had. The argument is one of `CAUSES`."""


class ExactTokens:
    def __init__(self, config: Published[Config], client: HttpClient) -> None:
        self._config = config
        self.tokenizers = Tokenizers(config, client)
        self._remote = RemoteTokenizer(client)
        self._sources: dict[str, TokenSources] = {}
        self._calibrator = Calibrator(client)
        # Apart, so that a hung tokenizer cannot hold up the fallback.
        self._tokenizing = SharedThreads(_THREADS)
        self._hashing = SharedThreads(2)
        self._warned = Cooldowns(_WARN_EVERY_SECS)

    def upkeep(self, fleet: Published[Fleet]) -> dict[str, Callable[[], Awaitable[None]]]:
        return {
            "tokenizers": self.tokenizers.run,
            "worker_tokenizers": partial(self.tokenizers.of_workers.run, fleet),
            "calibration": self._calibrator.run,
        }

    def status(self) -> dict[str, str]:
        """By model with a tokenizer here: "loading", "loaded" or "failed: <reason>"."""
        return self.tokenizers.status() | {
            known.model: f"failed: {known.disagreement}"
            for known in self._calibrator.disputed()
            if known.local is self.tokenizers.get(known.model)
        }

    async def of(
        self, found: FlatPrompt, body: Json, sources: TokenSources, root: int, recall: Recall
    ) -> Exact:
        if found.form == "opaque":
            raise Inexact("opaque")
        if found.length > _MAX_TOKENIZED_BYTES:
            raise Inexact("too_large")
        if found.form == "ids":
            return found.data, await self._chains(found.data, sources.pools, root), 0
        deadline = trio.current_time() + self._config.value.tokenize_timeout_secs
        model = sources.pools.name
        local = self.tokenizers.get(model)
        known = self._calibrator.get(model, sources.framework, local)
        if local or found.form in ("messages", "responses"):
            # A client that pins an odd worker must not make it speak for the rest.
            usual = self.sources(sources.pools)
            samplers = usual if usual.framework == sources.framework else sources
            self._calibrator.refresh(known, samplers.workers)
        try:
            if local and not known.disagreement and (found.form == "text" or local.has_template):
                arguments = (local, found, body, sources, root, recall)
                return await self.tokenizing(deadline, _tokenize, *arguments)
            if found.length > MAX_REMOTE_BYTES:
                raise Inexact("too_large")
            request, shape = await self._soon(
                found, _remote_request, found, body, sources, known.traits, recall
            )
            tokenize = partial(
                self._remote.tokenize, sources.workers, sources.turn, deadline=deadline
            )
            if is_worth_splicing(request, found.length):
                splicer = await self._soon(found, Splicer, request, recall, root)
                tokens = await splicer.tokens(tokenize)
            else:
                tokens = await tokenize(request)
            if tokens:
                keys_of = partial(chain_in_pieces, recall=recall)
                return tokens, await self._chains(tokens, sources.pools, root, keys_of), shape
        except Inexact:
            raise
        except UnknownShape:
            raise Inexact("unknown_shape") from None
        except Exception as error:  # a template can raise anything
            if self._warned.once(model):
                # Only the type: the message may quote the prompt.
                log.warning("routed by text", model=model, cause=type(error).__name__)
        raise Inexact("tokenize_failed")

    async def keyed(
        self,
        tokens: bytes,
        found: FlatPrompt,
        body: Json,
        pools: ModelPools,
        root: int,
        recall: Recall,
    ) -> Exact:
        """For a prompt that has been tokenized already."""
        chains = await self._chains(tokens, pools, root, partial(chain_in_pieces, recall=recall))
        if found.form not in ("text", "chat"):
            return tokens, chains, 0
        return tokens, chains, await self._soon(found, shape_of, found.form, body, recall)

    async def tokenizing(self, deadline: float, work: Callable[..., T], *args: object) -> T:
        """In one of the tokenizers' threads. Raises `trio.TooSlowError`."""
        if self._tokenizing.waiting >= _MAX_WAITING:
            raise trio.TooSlowError
        with trio.fail_at(deadline):
            return await in_thread(work, *args, abandon_on_cancel=True, limiter=self._tokenizing)

    async def _chains(
        self, tokens: bytes, pools: ModelPools, root: int, keys_of: KeysOf = chain
    ) -> Chains:
        if len(tokens) <= _INLINE_BLOCKS * TOKEN_BYTES * min(pools.block_sizes, default=math.inf):
            return _chained(tokens, pools, root, keys_of)
        return await self.in_thread(_chained, tokens, pools, root, keys_of)

    async def _soon(self, found: FlatPrompt, work: Callable[..., T], *args: object) -> T:
        if found.length <= INLINE_BYTES:
            return work(*args)
        return await self.in_thread(work, *args)

    async def in_thread(self, work: Callable[..., T], *args: object) -> T:
        return await in_thread(work, *args, abandon_on_cancel=True, limiter=self._hashing)

    def sources(self, pools: ModelPools) -> TokenSources:
        known = self._sources.get(pools.name)
        if known is None or known.pools is not pools:
            if len(self._sources) >= _MAX_MODELS:
                self._sources.clear()
            turn = known.turn if known else count()
            known = self._sources[pools.name] = token_sources(pools, turn, None)
        return known


def _tokenize(
    local: "LocalTokenizer",
    found: FlatPrompt,
    body: Json,
    sources: TokenSources,
    root: int,
    recall: Recall,
) -> Exact:
    if found.form == "text":
        tokens = local.encode(found.text, body.get("add_special_tokens") is not False)
    else:
        template = local.template_for(body)
        chat = _restated(found, body, sources, template.traits)
        tokens = local.encode_chat(template, chat, sources.framework, recall, root)
    if not tokens:
        raise Inexact("tokenize_failed")
    chains = _chained(tokens, sources.pools, root, partial(chain_in_pieces, recall=recall))
    return tokens, chains, shape_of(found.form, body, recall)


def _chained(tokens: bytes, pools: ModelPools, root: int, keys_of: KeysOf) -> Chains:
    return {
        size: keys_of(tokens[: _MAX_BLOCKS * size * TOKEN_BYTES], size * TOKEN_BYTES, root)
        for size in pools.block_sizes
    }


def _remote_request(
    found: FlatPrompt, body: Json, sources: TokenSources, traits: Traits, recall: Recall
) -> tuple[Json, int]:
    """What to ask of /tokenize, and the shape."""
    if found.form == "text":
        special = body.get("add_special_tokens") is not False
        request = {"prompt": found.text, "add_special_tokens": special}
    else:
        chat = _restated(found, body, sources, traits)
        request = engine_for(sources.framework).chat_format.tokenize_request(chat)
    return {"model": sources.pools.name, **request}, shape_of(found.form, body, recall)


def _restated(found: FlatPrompt, body: Json, sources: TokenSources, traits: Traits) -> Json:
    chat_format = engine_for(sources.framework).chat_format
    return chat_format.restate(found.form, with_turns_decoded(body), traits)
