"""Learns whether an engine's prefills wait for each other, or run side by side."""

from typing import NamedTuple

_TELLING_SECS = 0.05
_FIRST_VOTE, _LEAST_VOTE = 0.3, 0.05  # how far one observation moves the belief


class Timed(NamedTuple):
    """A prefill whose first token has come."""

    sent: float
    ended: float
    secs: float  # that its own work should take


class Queueing:
    """Once prefills are known to queue, the router lets them overlap only a little.

    What they then show is mostly noise, so it takes many to overturn the belief.
    """

    def __init__(self, queues: bool = False) -> None:
        self.queues = queues
        self._belief, self._vote = (0.7, _LEAST_VOTE) if queues else (0.3, _FIRST_VOTE)

    def overlapped(self, last: Timed, this: Timed, alone_secs: float, overtook: bool) -> None:
        """`this` was sent before `last` ended. By itself, it should have taken `alone_secs`."""
        if last.sent > this.sent + 2 * _TELLING_SECS and this.ended > last.ended + _TELLING_SECS:
            self._count(False)  # the other passed it
            return
        # Prefills that share a step end together, so the wait may include this one's own work.
        ahead = min(last.ended - this.sent, last.secs)
        if ahead <= max(_TELLING_SECS, alone_secs / 4):  # lost in the error of `alone_secs`
            return
        queued = not overtook and this.ended - this.sent > alone_secs + ahead / 2
        both_took = this.ended - min(last.sent, this.sent)
        # If there was time for one after the other, it only joined the other's last step.
        if queued or both_took <= last.secs + alone_secs - ahead / 2:
            self._count(queued)

    def _count(self, queued: bool) -> None:
        self._belief += self._vote * (queued - self._belief)
        self._vote = max(_LEAST_VOTE, self._vote * 0.9)
        self.queues = self._belief > 0.5
