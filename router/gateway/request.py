"""The one record of a request. Each step adds what it learns, and the last step reports it."""

import random
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

import trio

from actors.attempt import Attempt
from messages.config import ClientKey
from messages.requests import Move
from router.apis import Api, Endpoint
from router.gateway.relay.keep_alive import KeepAlive
from router.gateway.relay.meter import Meter
from router.gateway.report.trace import Outline
from router.http.exchange import Exchange
from router.http.wire import Headers, RefusalError

if TYPE_CHECKING:
    from router.gateway.report.spans import Spans

_SAFE_ID = re.compile(r"[\w.:/=+@-]{1,128}", re.ASCII)


def request_id(headers: Headers) -> str:
    given = headers.get("x-request-id")
    return given if given and _SAFE_ID.fullmatch(given) else f"{random.getrandbits(96):024x}"


class OpenRequest:
    """It holds no body: a stream that may be moved keeps that apart, within a budget."""

    spans: "Spans | None" = None  # if tracing is on

    # accept
    endpoint = Endpoint("other", Api())
    counted = True  # in the metrics, which are of relayed requests
    key: ClientKey | None = None
    ticket: int | None = None  # with the limiter, if its key has limits

    # plan
    model = ""
    streamed = False
    stores = False  # its worker keeps the response, so the router keeps its owner
    meter: Meter | None = None  # if something wants its token counts
    outline: Outline | None = None  # if the traffic is being recorded

    # dispatch
    queued_secs = 0.0
    stream_keep_alive: KeepAlive | None = None  # set if the response began while it waited
    attempts = 0
    worker: str | None = None
    predicted_cached_tokens: int | None = None
    hides_usage = False  # the router asked that worker for counts, and the client did not

    # relay
    answer_status = 0  # the worker's; 0 until an answer is being relayed
    first_token_secs: float | None = None
    had_last_event = False
    on_tick: Callable[[], None] | None = None  # called now and then, for a stream's keep-alives
    moves: tuple[Move, ...] = ()

    # any step
    interruption: RefusalError | None = None  # why it was told to stop
    error_code: str | None = None
    error_message: str | None = None  # unless the fault is the client's
    refusal_status = 0

    def __init__(self, exchange: Exchange, attempt: Attempt) -> None:
        self.exchange = exchange  # the client's request, and the response to it
        self.attempt = attempt  # its booking of the worker that answers
        self.id = request_id(exchange.headers)
        self.began = trio.current_time()

    @property
    def key_name(self) -> str | None:
        return self.key.name if self.key else None

    def interrupt(self, reason: RefusalError) -> None:
        """Cancel its task, which then tells the client why."""
        self.interruption = reason
        self.exchange.interrupt()
