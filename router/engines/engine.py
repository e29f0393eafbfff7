"""Any OpenAI-compatible server. The other engines add what they can tell beyond this."""

from collections.abc import Mapping
from typing import Any, Literal

from actors.probe import NotReady, ProbeFailed
from messages.fleet import WorkerFacts
from messages.load import RankLoad
from messages.routing import TransferHint
from router.engines.chat_format import ChatFormat
from router.engines.client import EngineClient, NotOffered, as_table
from router.engines.handoff import Amend, Handoff
from router.engines.vllm_chat import VllmChat

EVENT_SOCKETS = '"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5657"'


class Engine:
    health_paths: tuple[str, ...] = ("/health", "/v1/models")  # the first one offered decides
    failing_paths: tuple[str, ...] = ()  # a 503 there means broken, and not merely unready
    details_required = False  # whether routing there without `describe` would be wrong
    # What its 500s say when they mean something else, each with the status that it stands for.
    misreported_errors: tuple[tuple[bytes, int], ...] = ()
    chat_format: ChatFormat = VllmChat()  # most servers follow vLLM
    # These four are as in `WorkerFacts`.
    prefixes_adapters = reads_shared_store = takes_transfer_hints = False
    decodes_alone = True
    render_fields: Mapping[str, Any] = {}  # to ask ROUTE/render with; empty if it has none
    handoff: type[Handoff] | None = None  # without one, its workers cannot form pairs
    # Where a chat's stream gets counts: "unasked", or with `include_usage`, in a chunk of their
    # own. OpenAI's way also gives every other chunk a field.
    stream_usage: Literal["unasked", "last_chunk", "every_chunk"] = "every_chunk"
    partly_counted_routes: tuple[str, ...] = ()  # a batch's reply has one sequence's counts there
    uncached_routes: tuple[str, ...] = ("/v1/audio/", "/v1/images/")  # they keep no prompts
    reuses_in_isolation = True  # else it keeps keys apart by computing every prompt anew
    trusts_media_ids = True  # it caches an item under the client's id for it, without the salt
    health_generates = False  # the check for a `stalled` engine passes on any step's end
    restates_exactly = False  # its `chat_format` is its own, and not only the likeliest
    extra_arguments = ""  # the field of a request that passes anything on to its plugins
    mirrors_reasoning = False  # asked for a summary of its reasoning, it streams all of it so
    default_completion_tokens: int | None = 16  # of a completion that gives no limit
    detokenized_field = "prompt"  # in the reply of /detokenize
    calls_encoders = False  # itself, so that the router need not
    id_field: str | None = None  # holds the client's own ids, which a retry may not repeat
    # The flags that `check` advises, for KV events, for `cached_tokens` and for load reports.
    events_flag: str | None = None
    usage_flag: str | None = None
    load_flag: str | None = None
    # What it advises where the prefix cache is off: a flag to add, or else words.
    cache_flag: str | None = None
    cache_remedy = ""

    async def describe(self, client: EngineClient) -> WorkerFacts:
        """The facts that /v1/models does not give."""
        return WorkerFacts()

    async def identify(self, client: EngineClient) -> None:
        """Tell `client.history` which process this is, if health checks do not show it."""

    async def check_health(self, client: EngineClient, stalled: bool) -> None:
        reasons = []
        for path in self.health_paths:
            try:
                await self._ask_health(client, path)
            except NotOffered as error:
                reasons.append(str(error))
            else:
                return
        raise ProbeFailed(", and ".join(reasons))

    async def _ask_health(self, client: EngineClient, path: str) -> None:
        try:
            await client.get(path)
        except NotReady as error:
            if path in self.failing_paths:
                raise ProbeFailed(str(error)) from None
            raise

    async def read_load(self, client: EngineClient) -> tuple[RankLoad, ...]:
        return ()

    async def tokenize(self, client: EngineClient, request: dict[str, Any]) -> list[Any]:
        """Tokens for a request in the form of vLLM's /tokenize: `prompt`, or `messages`."""
        return tokens_in(await client.post_json("/tokenize", request))

    async def detokenize(self, client: EngineClient, model: str, tokens: list[int]) -> str:
        """With the special tokens."""
        request = {"model": model, "tokens": tokens, "skip_special_tokens": False}
        reply = as_table(await client.post_json("/detokenize", request))
        if not isinstance(text := reply.get(self.detokenized_field), str):
            raise NotOffered("/detokenize answered without text")
        return text

    def chat_from_ids(self, tokens: list[int]) -> dict[str, Any] | None:
        """Fields that give a chat these tokens, and have its first chunk list those it used."""
        return None

    def kept_of_billing(self, text: str) -> str:
        """What reaches the prompt of a text that starts with `BILLING_LINE`."""
        return text

    def rank_fields(self, rank: int) -> dict[str, Any]:
        """Body fields that choose a rank, beside the x-data-parallel-rank header."""
        return {}

    def with_hint(self, fields: Mapping[str, Any], hint: TransferHint) -> dict[str, Any]:
        """These body fields, and those that have it copy a prefix from the hint's peer."""
        raise NotImplementedError  # unless it `takes_transfer_hints`

    def error_status(self, status: int, error: bytes) -> int:
        """The status that an error's body or event stands for: 400 if the request is at fault."""
        meant = (meant for words, meant in self.misreported_errors if words in error)
        return next(meant, status) if status == 500 else status

    def cannot_hand_over(self, path: str, facts: WorkerFacts) -> str | None:
        """Why this worker cannot be in a prefill and decode pair on this route, if it cannot."""
        return None

    def isolating_fields(
        self, path: str, given: frozenset[str], version: str | None, salt: str | None
    ) -> dict[str, Any] | None:
        """Body fields that keep a request from the prompts of other salts; None if none can.

        `given` names the body's own fields. There is no salt for a key that is not isolated.
        """
        if salt is None or path.startswith(self.uncached_routes):
            return {}
        return {"cache_salt": salt} if self.takes_salt(path, given, version) else None

    def takes_salt(self, path: str, given: frozenset[str], version: str | None) -> bool:
        return True

    def caches_prompts(self, facts: WorkerFacts) -> bool:
        return facts.caches_prompts

    def trace_remover(self, path: str) -> Amend | None:
        """Takes out of a reply whatever would tell of other keys' prompts."""
        return None


def tokens_in(reply: object) -> list[Any]:
    tokens = as_table(reply).get("tokens")
    if not isinstance(tokens, list) or not tokens:
        raise ProbeFailed("/tokenize answered without tokens")
    return tokens
