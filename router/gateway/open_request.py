"""A request that the gateway has not finished with."""

from typing import TYPE_CHECKING

import trio

from actors.attempt import Attempt
from actors.runtime.deadlines import Timer
from messages.limits import Leave
from router.apis import api_for
from router.gateway.headers import request_id
from router.http.exchange import Exchange
from router.http.wire import RefusalError

if TYPE_CHECKING:
    from router.gateway.relay import Relay


class OpenRequest(Timer):
    """How to stop it, and what has become known of it."""

    def __init__(self, exchange: Exchange, timeout: float) -> None:
        self.exchange = exchange
        self.id = request_id(exchange.headers)
        self.began = trio.current_time()
        self.deadline = self.began + timeout
        self.interrupted = False
        self.counted = True  # in the metrics, which are of relayed requests
        self.route = "other"
        self.model = ""
        self.key_name: str | None = None
        self.ticket: Leave | None = None
        self.worker: str | None = None
        self.attempt: Attempt | None = None
        self.relay: Relay | None = None
        self.refusal: str | None = None  # the code of our own error
        self.cause: str | None = None  # its message, if the fault is not the client's

    def interrupt(self) -> None:
        self.interrupted = True
        self.exchange.interrupt()

    def refuse(self, refusal: RefusalError) -> None:
        self.refusal = refusal.code
        self.cause = str(refusal) if refusal.status >= 500 else None
        refusal.headers["x-request-id"] = self.id
        self.use_envelope()

    def use_envelope(self) -> None:
        self.exchange.error_body = api_for(self.exchange.path).error_body

    def expire(self) -> None:
        if self.attempt and not self.relay and (booking := self.attempt.booking):
            # The worker never answered, but the client may have asked for that long an answer.
            self.attempt.finish("declined")
            self.attempt.blame(booking.worker, proven=False)
        self.interrupt()
