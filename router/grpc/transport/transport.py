"""gRPC: the worker gets tokens and sends tokens, and the router writes the reply."""

import re
from functools import partial
from typing import Protocol

import trio

from messages.fleet import Worker
from messages.routing import Booking, Request
from router.grpc.client.channel import Channel
from router.grpc.requests.preparer import Prepared
from router.grpc.services import service_for
from router.grpc.transport.calls import Calls, Changes, calls_for
from router.grpc.transport.receivers import ReplyReceiver
from router.grpc.transport.response import GrpcResponse
from router.http.client import HttpClient, HttpError
from router.http.response import Errand
from router.http.wire import Headers

_CALLS_A_TURN = 8  # of a batch, before other tasks run
_CHANNELS_KEPT = 8192
_TRACE_HEADERS = ("traceparent", "tracestate", "baggage")
_METADATA = re.compile(r"[ -~]{1,1024}")


class GrpcPlan(Protocol):
    """What this needs of the gateway's `Plan`."""

    routing: Request
    headers: Headers
    tokenized: Prepared | None


class GrpcTransport:
    def __init__(self, client: HttpClient) -> None:
        self._client = client
        self._channels: dict[str, Channel] = {}

    async def send(
        self,
        plan: GrpcPlan,
        booking: Booking,
        retries: int,
        changes: Changes,
        deadline: float,
        errand: Errand,
    ) -> GrpcResponse:
        assert plan.tokenized  # or only HTTP workers would have been booked
        if (tokenized := plan.tokenized.for_worker(worker := booking.worker)) is None:
            raise HttpError("its tokenizer was not known when the request came")
        try:
            calls = calls_for(tokenized, plan.routing, booking, changes, deadline)
        except ValueError as error:
            return GrpcResponse.refusing(400, str(error))
        calls.response.errand = errand
        try:
            await self._start(calls, plan, worker, deadline)
            await calls.response.begun()
        except BaseException:
            calls.response.release()
            raise
        return calls.response

    async def _start(self, calls: Calls, plan: GrpcPlan, worker: Worker, deadline: float) -> None:
        channel, key = self._channel(worker.url), worker.spec.api_key
        service, response = service_for(worker.facts.framework), calls.response
        head = [*channel.head(service.method(calls.method), key), *_trace_context(plan.headers)]
        owners = (plan.routing.tenant, calls.ids[0]) if len(calls.ids) > 1 else ()
        for number, request in enumerate(calls.requests):
            if number and not number % _CALLS_A_TURN:
                await trio.lowlevel.checkpoint()
            receiver = calls.receiver(number)
            call = await channel.call(head, request, receiver, deadline, owners, further=number > 0)
            response.calls.append(call)
            if abort := service.abort(calls.ids[number]):
                response.aborts[number] = partial(channel.tell, *abort, key)

    def responses_from(self, worker: str) -> list[GrpcResponse]:
        connections = self._channels[worker].connections if worker in self._channels else {}
        receivers = (call.receiver for each in connections for call in each.calls.values())
        return [each.response for each in receivers if isinstance(each, ReplyReceiver)]

    def _channel(self, url: str) -> Channel:
        if url not in self._channels:
            if len(self._channels) >= _CHANNELS_KEPT:
                self._channels = {at: one for at, one in self._channels.items() if one.connections}
            self._channels[url] = Channel(self._client, url)
        return self._channels[url]


def _trace_context(headers: Headers) -> list[tuple[bytes, bytes]]:
    """A value that gRPC does not allow would fail the call, or the connection that others share."""
    values = ((name, headers.get(name, "").strip()) for name in _TRACE_HEADERS)
    return [(name.encode(), value.encode()) for name, value in values if _METADATA.fullmatch(value)]
