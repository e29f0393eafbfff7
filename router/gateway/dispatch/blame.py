"""Whose fault an error response is: the worker's, or the request's. Another worker tells."""

from actors.attempt import Attempt
from messages.fleet import Worker
from router.gateway.dispatch.send import Answer, Result, reply_of
from router.gateway.plan.planner import Plan

FAULTS = (500, 502, 504)
OVERLOADS = (408, 429, 503)
_MALFORMED = (400, 413, 422)
_NOT_OFFERED = (404, 405, 501)  # such a route, or such a stored response
_OFFERED_BY_ALL = ("/v1/chat/completions", "/v1/completions")


def note_reply(attempt: Attempt, plan: Plan, result: Result) -> None:
    """Call before `attempt` is finished."""
    attempt.reply = str(reply := reply_of(result))
    attempt.bad_request = reply in _MALFORMED or (
        reply in _NOT_OFFERED and plan.endpoint.name not in _OFFERED_BY_ALL
    )


class Suspects:
    """The workers that failed one request in a way that may be their own fault."""

    def __init__(self) -> None:
        # Its labels or its stored response may confine a request to a worker of the client's
        # choice. Ejecting that worker would not move such requests, only everyone else's.
        self.had_no_rival = False
        self._workers: dict[int, Worker] = {}
        self._errors = 0

    def erred(self, worker: Worker) -> None:
        self._workers[worker.id] = worker
        self._errors += 1

    def broke_off(self, worker: Worker) -> None:
        """Workers that die do this too, so it never ends a request's retries."""
        self._workers[worker.id] = worker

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
