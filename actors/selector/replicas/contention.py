"""Keeps replicas that choose at the same moment from all choosing the same worker.

Each target is dealt to one replica, and the others count on it the work that they usually turn
out not to have heard of yet. That is nothing unless requests come in bursts or messages lag.
"""

from bisect import bisect_left
from collections import deque
from weakref import WeakKeyDictionary

import numpy as np

from actors.selector.loads.model_rows import ModelRows
from messages.routing import BookedWork, Column

_MEMORY = 0.98  # a booking's weight after each later one
_OWN_KEPT = 64
_CAUTION = 2.0  # a collision delays the later request, and all that follow it there


def head_start(work: float) -> float:
    """How long before its worker is free a waiting request of this size may go.

    The shortest in any replica's queue goes first, and the others hear of it before their turn.
    """
    return 0.02 + 0.2 / (1 + work / 0.3)


class Contention:
    def __init__(self, replica: int) -> None:
        self._replica = replica
        self._replicas = [replica]
        self._unseen_work = 0.0  # of the others, at the mean own booking
        self._booked_at: deque[float] = deque(maxlen=_OWN_KEPT)
        self._foreign = WeakKeyDictionary[ModelRows, Column]()

    @property
    def has_company(self) -> bool:
        return len(self._replicas) > 1

    def among(self, others: list[int]) -> None:
        if (replicas := sorted([self._replica, *others])) != self._replicas:
            self._replicas = replicas
            self._foreign.clear()

    def booked(self, at: float) -> None:
        self._booked_at.append(at)
        self._unseen_work *= _MEMORY

    def heard(self, booking: BookedWork) -> None:
        made_blind = len(self._booked_at) - bisect_left(self._booked_at, booking.at)
        self._unseen_work += (1 - _MEMORY) * made_blind * booking.work

    def with_unseen_work(self, model: ModelRows, ahead: Column | None) -> Column | None:
        """Adds to `ahead`, the prefill time that is on its way to each target."""
        if not self.has_company:
            return ahead
        unseen = self._dealt_to_others(model) * (
            _CAUTION * self._unseen_work / (len(self._replicas) - 1)
        )
        return unseen if ahead is None else unseen + ahead

    def _dealt_to_others(self, model: ModelRows) -> Column:
        if (foreign := self._foreign.get(model)) is None:
            names = [(t.worker.role, t.worker.url, t.rank) for t in model.pools.targets]
            order = sorted(range(len(names)), key=names.__getitem__)  # the same on every replica
            foreign = self._foreign[model] = np.ones(len(names))
            foreign[order[self._replicas.index(self._replica) :: len(self._replicas)]] = 0
        return foreign
