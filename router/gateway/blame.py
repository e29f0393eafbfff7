"""Whose fault an error response is: the worker's, or the request's. Another worker tells."""

from actors.attempt import Attempt
from messages.fleet import Worker
from router.gateway.send import Answer

FAULTS = (500, 502, 504)
OVERLOADS = (408, 429, 503)


class Suspects:
    """The workers that answered one request with an error that may be their own."""

    def __init__(self) -> None:
        self._workers: list[Worker] = []

    def add(self, worker: Worker) -> None:
        self._workers.append(worker)

    @property
    def confirmed(self) -> bool:
        """The request has failed twice, so it would most likely fail anywhere."""
        return len(self._workers) >= 2

    def settle(self, attempt: Attempt, last: Answer | None) -> None:
        """Blame whom the evidence points at, given the response that the client gets."""
        if len({worker.id for worker in self._workers}) != 1:
            return
        suspect = self._workers[0]
        if last is None or last.status in FAULTS or last.status in OVERLOADS:
            attempt.blame(suspect, proven=False)
        elif last.status < 400 and suspect.id not in last.worker_ids:
            attempt.blame(suspect, proven=True)
