"""One attempt on a prefill and a decode worker, side by side or in turn, as their engine wants."""

import trio
from msgspec import UNSET
from msgspec.structs import replace

from actors.attempt import Attempt
from messages.routing import Usage
from router.apis.usage import token_counts, usage_from
from router.engines import engine_for
from router.gateway.dispatch.blame import note_reply
from router.gateway.dispatch.send import Answer, Result, Sender, discard, silence
from router.gateway.plan.edits import Changes
from router.http.client import HttpClient, HttpError

_GRACE_SECS = 1.0
_UNSTREAMED = {"stream": False, "stream_options": UNSET, "min_tokens": UNSET}


class Pair:
    def __init__(self, sender: Sender, prefill: Attempt, decode: Attempt) -> None:
        assert prefill.booking and decode.booking
        self._sender, self._plan = sender, sender.plan
        self._prefill, self._source = prefill, prefill.booking
        self._decode, self._sink = decode, decode.booking
        self._prefilled = b""  # the prefill worker's reply
        self._usage: Usage | None = None  # in that reply
        self._result: Result | None = None
        framework = self._source.worker.facts.framework
        handoff = engine_for(framework).handoff
        assert handoff  # or its workers would not have been booked as a pair
        self._handoff = handoff(self._source, self._plan.fields.batch)
        self._merges = framework in self._plan.legs.merging

    async def run(self, client: HttpClient) -> Result:
        """The decode worker's result, unless the prefill worker failed first.

        Then the result is that worker's, and the decode attempt has been released without blame.
        """
        try:
            with self._prefill:
                await self._run_legs(client)
        except BaseException:
            discard(self._result)
            raise
        result = self._result
        assert result is not None
        if result.booking is self._source:
            self._decode.finish("cancelled")
        elif isinstance(result, Answer):
            amend = None
            if self._merges and self._prefilled and result.status == 200:
                amend = self._handoff.merger(self._prefilled, result.streamed)
            return replace(result, prefill=self._source, prefill_usage=self._usage, amend=amend)
        return result

    async def _run_legs(self, client: HttpClient) -> None:
        plan, handoff = self._plan, self._handoff
        try:
            fields = await handoff.prefill_fields(
                client, self._sender.config.health_check_timeout_secs
            )
        except HttpError as error:
            self._result = silence(plan, self._source, error)
            note_reply(self._prefill, plan, self._result)
            self._prefill.finish(self._result.outcome)
            return
        if handoff.side_by_side:
            await self._side_by_side(fields)
            return
        one_token = _UNSTREAMED | plan.endpoint.api.one_token(plan.fields.names)
        self._result = await self._send_prefill(one_token | fields) or await self._sender.send(
            self._sink, handoff.decode_fields(self._prefilled)
        )

    async def _side_by_side(self, fields: Changes) -> None:
        merges = self._merges

        async def prefill() -> None:
            failure = await self._send_prefill(fields)
            # Once the decode worker has answered, only a reply to merge can spoil its answer.
            if failure and (self._result is None or (merges and self._result.outcome == "ok")):
                discard(self._result)
                self._result = failure
                legs.cancel_scope.cancel()
            else:
                discard(failure)

        async with trio.open_nursery() as legs:
            legs.start_soon(prefill)
            # While both are silent, the prefill worker's deadline comes first.
            result = await self._sender.send(
                self._sink,
                self._handoff.decode_fields(b""),
                whole=merges and not self._plan.routing.streamed,
                extra_secs=_GRACE_SECS,
            )
            if self._result is not None:  # both ended in the same instant
                discard(result)
                return
            self._result = result
            if result.outcome != "ok":
                legs.cancel_scope.cancel()
            elif not merges:
                legs.cancel_scope.deadline = trio.current_time() + _GRACE_SECS

    async def _send_prefill(self, changes: Changes) -> Result | None:
        """Return only a failure."""
        result = await self._sender.send(self._source, changes, whole=True, answers_soon=True)
        note_reply(self._prefill, self._plan, result)
        if not isinstance(result, Answer) or result.status != 200:
            self._prefill.finish(result.outcome)
            return result
        self._prefilled = result.response.take()
        result.response.release()
        self._prefill.first_token()
        self._usage = usage_from(token_counts(self._prefilled))
        self._prefill.finish("ok", self._usage)
        return None
