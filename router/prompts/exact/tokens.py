"""The tokens that an engine will make of a prompt, from a local tokenizer or from a worker."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, TypeVar

import structlog
import trio
from cachetools import FIFOCache

from actors.blockkeys import TOKEN_BYTES
from actors.runtime.snapshots import Published
from messages.config import Config
from messages.fleet import ModelPools
from messages.media import MediaSpan
from router.engines import engine_for
from router.engines.chat_format import Json, Traits, UnknownShape
from router.http.client import HttpClient
from router.process.threads import SharedThreads, in_thread
from router.prompts.chains import chain_of_pieces, chains_of
from router.prompts.cooldowns import Cooldowns
from router.prompts.exact.calibration import Calibration, Calibrator
from router.prompts.exact.features import feature_set_of
from router.prompts.exact.reading import Exact, Inexact, Reading
from router.prompts.exact.remote import RemoteTokenizer
from router.prompts.exact.splicing import Splicer, is_worth_splicing
from router.prompts.exact.token_sources import TokenSources, token_sources
from router.prompts.exact.tokenizers import Tokenizers

if TYPE_CHECKING:
    from router.prompts.exact.local import LocalTokenizer

T = TypeVar("T")

_INLINE_BYTES = 2**18  # well under a millisecond of hashing; more goes to a thread
MAX_REMOTE_BYTES = 2 * 2**20  # more would stall the worker, and parsing its answer stall us
_MAX_TOKENIZED_BYTES = 16 * 2**20  # some four million tokens
_INLINE_BLOCKS = 4096
_THREADS = 4
_MAX_WAITING = 256  # of one tenant, for a tokenizer thread; more could not be served in time
_MAX_MODELS = 1024
_WARN_EVERY_SECS = 60.0

log = structlog.get_logger()


class ExactTokens:
    def __init__(self, config: Published[Config], client: HttpClient) -> None:
        self._config = config
        self.tokenizers = Tokenizers(config, client)
        self.calibrator = Calibrator(client)
        self._remote = RemoteTokenizer(client)
        self._sources = FIFOCache[str, TokenSources](_MAX_MODELS)
        # Apart, so that a hung tokenizer cannot hold up the fallback.
        self._tokenizing = SharedThreads(_THREADS)
        self._hashing = SharedThreads(2)
        self._warned = Cooldowns(_WARN_EVERY_SECS)

    def sources(self, pools: ModelPools) -> TokenSources:
        known = self._sources.get(pools.name)
        if known is None or known.pools is not pools:
            turn = known.turn if known else count()
            known = self._sources[pools.name] = token_sources(pools, turn, None)
        return known

    async def of(self, reading: Reading) -> Exact:
        """Raises `Inexact`."""
        if reading.flat.form == "opaque":
            raise Inexact("opaque")
        if reading.flat.length > _MAX_TOKENIZED_BYTES:
            raise Inexact("too_large")
        if reading.flat.form == "ids":
            return await self.with_keys(reading, [reading.flat.data])
        try:
            if (exact := await self._tokenized(reading)).tokens:
                return exact
        except Inexact:
            raise
        except UnknownShape:
            raise Inexact("unknown_shape") from None
        except Exception as error:  # a template can raise anything
            if self._warned.once(model := reading.sources.pools.name):
                # Only the type: the message may quote the prompt.
                log.warning("routed by text", model=model, cause=type(error).__name__)
        raise Inexact("tokenize_failed")

    async def with_keys(self, reading: Reading, pieces: list[bytes]) -> Exact:
        """For a prompt that has been tokenized already."""
        tokens = sum(map(len, pieces)) // TOKEN_BYTES
        if any(tokens > _INLINE_BLOCKS * size for size in reading.sources.pools.block_sizes):
            return await self.in_thread(exact_of, reading, pieces)
        return await self._soon(reading, exact_of, reading, pieces)

    async def tokenizing(self, deadline: float, work: Callable[..., T], *args: object) -> T:
        """In one of the tokenizers' threads. Raises `trio.TooSlowError`."""
        if self._tokenizing.waiting >= _MAX_WAITING:
            raise trio.TooSlowError
        with trio.fail_at(deadline):
            return await in_thread(work, *args, abandon_on_cancel=True, limiter=self._tokenizing)

    async def in_thread(self, work: Callable[..., T], *args: object) -> T:
        return await in_thread(work, *args, abandon_on_cancel=True, limiter=self._hashing)

    async def _soon(self, reading: Reading, work: Callable[..., T], *args: object) -> T:
        if reading.flat.length <= _INLINE_BYTES:
            return work(*args)
        return await self.in_thread(work, *args)

    async def _tokenized(self, reading: Reading) -> Exact:
        deadline = trio.current_time() + self._config.value.tokenize_timeout_secs
        known = self._calibration(reading)
        local = None if known.disagreement else known.local
        if local and (reading.flat.form == "text" or local.has_template):
            return await self.tokenizing(deadline, _tokenized_here, reading, local)
        if reading.flat.length > MAX_REMOTE_BYTES:
            raise Inexact("too_large")
        request = await self._soon(reading, _tokenize_request, reading, known.traits)
        ask = partial(self._remote.tokenize, reading.sources, deadline)
        if not is_worth_splicing(request, reading.flat.length):
            return await self.with_keys(reading, [await ask(request) or b""])
        splicer = await self._soon(reading, Splicer, request, reading.memo, reading.root)
        return await self.with_keys(reading, await splicer.pieces(ask))

    def _calibration(self, reading: Reading) -> Calibration:
        sources, model = reading.sources, reading.sources.pools.name
        known = self.calibrator.get(model, sources.framework, self.tokenizers.get(model))
        if known.local or reading.flat.form in ("messages", "responses"):
            # A client that pins an odd worker must not make it speak for the rest.
            usual = self.sources(sources.pools)
            samplers = usual if usual.framework == sources.framework else sources
            self.calibrator.refresh(known, samplers.workers)
        return known


def exact_of(reading: Reading, pieces: list[bytes], spans: Sequence[MediaSpan] = ()) -> Exact:
    """Of tokens in one piece, or in several that a further turn will have again."""
    body, flat, sources, root, memo = reading
    tokens, sizes = b"".join(pieces), sources.pools.block_sizes
    if len(pieces) == 1:
        chains = chains_of(tokens, sizes, root, spans)
    else:
        chains = {size: chain_of_pieces(pieces, size, root, memo) for size in sizes}
    return Exact(tokens, chains, feature_set_of(flat.form, body, memo))


def _tokenized_here(reading: Reading, local: "LocalTokenizer") -> Exact:
    body, flat, sources, root, memo = reading
    if flat.form == "text":
        special = body.parsed.get("add_special_tokens") is not False
        return exact_of(reading, [local.encode(flat.text, special)])
    template = local.template_for(body.parsed)
    chat_format = engine_for(sources.framework).chat_format
    chat = chat_format.restate(flat.form, body.whole(), template.traits)
    return exact_of(reading, local.encode_chat(template, chat, sources.framework, memo, root))


def _tokenize_request(reading: Reading, traits: Traits) -> Json:
    body, flat, sources = reading.body, reading.flat, reading.sources
    if flat.form == "text":
        special = body.parsed.get("add_special_tokens") is not False
        request = {"prompt": flat.text, "add_special_tokens": special}
    else:
        chat_format = engine_for(sources.framework).chat_format
        request = chat_format.tokenize_request(chat_format.restate(flat.form, body.whole(), traits))
    return {"model": sources.pools.name, **request}
