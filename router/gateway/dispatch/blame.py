"""Whose fault an error response is: the worker's, or the request's. Another worker tells."""

from actors.attempt import Attempt
from messages.fleet import Worker
from messages.load import Rediscover
from messages.routing import Outcome, Request
from router.gateway.dispatch.send import Answer, Result, Silence, reply_of
from router.gateway.plan.plan import Plan

FAULTS = (500, 502, 504)
OVERLOADS = (408, 429, 503)
_MALFORMED = (400, 413, 422)
_NOT_OFFERED = (404, 405, 501)  # such a route, or such a stored response
_OFFERED_BY_ALL = ("/v1/chat/completions", "/v1/completions")
_ERROR_BYTES = 4096


def note_reply(attempt: Attempt, plan: Plan, result: Result) -> None:
    """Call before `attempt` is finished."""
    attempt.reply = str(reply := reply_of(result))
    attempt.bad_request = reply in _MALFORMED or (
        reply in _NOT_OFFERED and plan.endpoint.name not in _OFFERED_BY_ALL
    )


class Suspects:
    """The workers that failed one request in a way that may be their own fault."""

    def __init__(self, request: Request, erring: set[int]) -> None:
        # Its labels or its stored response may confine a request to a worker of the client's
        # choice. Ejecting that worker would not move such requests, only everyone else's.
        self.had_no_rival = False
        self._request = request
        self._erring = erring  # shared by all requests
        self._workers: dict[int, Worker] = {}
        self._errors = 0
        self._stalled = False

    def judge(self, result: Result) -> Outcome | None:
        """How a failure counts against its worker. None means that the client gets this result."""
        worker = result.booking.worker
        if isinstance(result, Silence):
            if result.broke_off:  # workers that die do this too, so it never ends the retries
                self._workers[worker.id] = worker
            elif result.timed_out and self._stalled:
                return "declined"  # it may stall on any worker
            self._stalled |= result.timed_out
        elif result.status in FAULTS:
            self._workers[worker.id] = worker
            self._errors += 1
            self._erring.add(worker.id)
        elif result.status == 404 and _lacks_model(self._request, result):
            worker.tracker.offer(Rediscover())
        elif result.status not in OVERLOADS:
            if self._erring and result.outcome == "ok":
                self._erring -= result.worker_ids
            return None
        return result.outcome

    @property
    def confirmed(self) -> bool:
        """The request has had two error responses, so it would most likely fail anywhere."""
        return self._errors >= 2

    def settle(self, attempt: Attempt, last: Answer | None) -> None:
        """Blame whom the evidence points at, given the response that the client gets."""
        for suspect in self._workers.values():
            if last is None or last.status in FAULTS or last.status in OVERLOADS:
                if len(self._workers) == 1 and not self.had_no_rival:
                    attempt.blame(suspect, proven=False)
            elif last.status < 400 and suspect.id not in last.worker_ids:
                attempt.blame(suspect, proven=True)


def _lacks_model(request: Request, answer: Answer) -> bool:
    """Whether a 404 means that the worker has dropped a name that it listed, and not a route."""
    if request.follows_response or not request.model:
        return False
    if request.adapter:
        return request.adapter in answer.booking.worker.facts.adapters
    return b"model" in answer.response.peek()[:_ERROR_BYTES].lower()
