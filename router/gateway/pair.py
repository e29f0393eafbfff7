"""One attempt on a prefill and a decode worker: side by side for SGLang, in turn for vLLM."""

import secrets
from typing import Any
from urllib.parse import urlsplit

import msgspec
import trio
from msgspec import UNSET, Raw, Struct
from msgspec.structs import replace

from actors.attempt import Attempt
from messages.config import Config
from router.apis.usage import token_counts, usage_from
from router.gateway.body import Changes
from router.gateway.logprobs import prepending
from router.gateway.plan import Plan
from router.gateway.send import Answer, Result, discard, send, silence
from router.http.client import HttpClient, HttpError

_DEFAULT_BOOTSTRAP_PORT = 8998
_GRACE_SECS = 1.0
_KV = "kv_transfer_params"


class _Prefilled(Struct):
    kv_transfer_params: Raw = Raw(b"null")


class _MooncakeRank(Struct):
    engine_id: str


class Pair:
    def __init__(
        self,
        client: HttpClient,
        config: Config,
        plan: Plan,
        prefill: Attempt,
        decode: Attempt,
        retries: int,
    ) -> None:
        assert prefill.booking and decode.booking
        self._client = client
        self._config = config
        self._plan = plan
        self._retries = retries
        self._prefill, self._source = prefill, prefill.booking
        self._decode, self._sink = decode, decode.booking
        self._prefilled: bytes | None = None  # the prefill worker's reply
        self._result: Result | None = None
        worker = self._source.worker
        self._host = urlsplit(worker.url).hostname or ""
        self._port = worker.facts.bootstrap_port or _DEFAULT_BOOTSTRAP_PORT

    async def run(self) -> Result:
        """The decode worker's result, unless the prefill worker failed first.

        Then the result is that worker's, and the decode attempt has been released without blame.
        """
        try:
            with self._prefill:
                if self._source.worker.facts.framework == "sglang":
                    await self._side_by_side()
                else:
                    await self._in_turn()
        except BaseException:
            discard(self._client, self._result)
            raise
        result = self._result
        assert result is not None
        if result.booking is self._source:
            self._decode.finish("cancelled")
        elif isinstance(result, Answer):
            amend = None
            if self._plan.legs.input_logprobs and self._prefilled and result.status == 200:
                amend = prepending(self._prefilled, result.streamed)
            return replace(result, prefill=self._source, amend=amend)
        return result

    async def _side_by_side(self) -> None:
        rendezvous, merges = self._rendezvous(), self._plan.legs.input_logprobs

        async def prefill() -> None:
            failure = await self._send_prefill(rendezvous)
            # Once the decode worker has answered, only missing logprobs can spoil its answer.
            if failure and (self._result is None or (merges and self._result.outcome == "ok")):
                discard(self._client, self._result)
                self._result = failure
                legs.cancel_scope.cancel()
            else:
                discard(self._client, failure)

        async with trio.open_nursery() as legs:
            legs.start_soon(prefill)
            # While both are silent, the prefill worker's deadline comes first.
            result = await send(
                *(self._client, self._config, self._plan, self._sink, self._retries, rendezvous),
                whole=merges and not self._plan.request.streamed,
                extra_secs=_GRACE_SECS,
            )
            if self._result is not None:  # both ended in the same instant
                discard(self._client, result)
                return
            self._result = result
            if result.outcome != "ok":
                legs.cancel_scope.cancel()
            elif not merges:
                legs.cancel_scope.deadline = trio.current_time() + _GRACE_SECS

    def _rendezvous(self) -> Changes:
        ranks, batch = self._source.worker.facts.ranks, self._plan.legs.batch
        # SGLang expects a room's remainder to be the prefill rank.
        room = secrets.randbelow(2**62 // ranks) * ranks + self._source.rank
        rooms = list(range(room, room + batch * ranks, ranks))
        return {
            "bootstrap_host": [self._host] * batch or self._host,
            "bootstrap_port": [self._port] * batch or self._port,
            "bootstrap_room": rooms or room,
            "disagg_prefill_dp_rank": self._source.rank if ranks > 1 else UNSET,
        }

    async def _in_turn(self) -> None:
        offer: dict[str, Any] = {"do_remote_decode": True, "do_remote_prefill": False}
        handoff: object = None
        if self._source.worker.spec.kv_connector == "mooncake":
            offer["transfer_id"] = f"xfer-{secrets.token_hex(16)}"
            try:
                handoff = await self._mooncake_handoff(offer["transfer_id"])
            except HttpError as error:
                self._result = silence(self._plan, self._source, error)
                self._prefill.finish(self._result.outcome)
                return
        self._result = await self._send_prefill({**self._one_token(), _KV: offer})
        if self._result is None:
            changes = {_KV: handoff or _nixl_handoff(self._prefilled or b"")}
            self._result = await send(
                self._client, self._config, self._plan, self._sink, self._retries, changes
            )

    def _one_token(self) -> Changes:
        unstreamed = {"stream": False, "stream_options": UNSET, "min_tokens": UNSET}
        return unstreamed | self._plan.endpoint.api.one_token(self._plan.fields)

    async def _mooncake_handoff(self, transfer_id: str) -> Changes:
        host = f"[{self._host}]" if ":" in self._host else self._host
        address, rank = f"http://{host}:{self._port}", self._source.rank
        try:
            # Asked every time, since an engine that restarts has a new id.
            reply = await self._client.fetch(
                "GET", f"{address}/query", timeout=self._config.health_check_timeout_secs
            )
            engine = msgspec.json.decode(reply.body, type=dict[int, _MooncakeRank])[rank]
        except HttpError as error:
            raise type(error)(f"its bootstrap server {address} gave no answer: {error}") from None
        except (ValueError, KeyError, RecursionError):
            raise HttpError(f"{address}/query names no engine for rank {rank}") from None
        return {
            "do_remote_decode": False,
            "do_remote_prefill": True,
            "transfer_id": transfer_id,
            "remote_engine_id": engine.engine_id,
            "remote_bootstrap_addr": address,
        }

    async def _send_prefill(self, changes: Changes) -> Result | None:
        """Return only a failure."""
        result = await send(
            *(self._client, self._config, self._plan, self._source, self._retries, changes),
            whole=True,
            answers_soon=True,
        )
        if not isinstance(result, Answer) or result.status != 200:
            self._prefill.finish(result.outcome)
            return result
        self._prefilled = result.upstream.take()
        self._client.release(result.upstream)
        self._prefill.first_token()
        self._prefill.finish("ok", usage_from(token_counts(self._prefilled)))
        return None


def _nixl_handoff(reply: bytes) -> object:
    """Without one, the decode worker computes the prompt itself."""
    try:
        handoff = msgspec.json.decode(reply, type=_Prefilled).kv_transfer_params
    except (ValueError, RecursionError):
        return UNSET
    return handoff if memoryview(handoff)[0] == ord("{") else UNSET
