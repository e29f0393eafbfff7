"""How much of each model's GPU time each client key has had, and so whose turn it is.

This is start-time fair queueing. A key's account grows by the seconds that it is served, over its
weight, and the lowest goes first. A key that asks for little saves up only a small credit.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from cachetools import LRUCache

from messages.cluster import MAX_REPLICAS, Waiter
from messages.config import Config
from messages.routing import BookedWork

_CREDIT_SECS = 2.0
_COMPANY_SECS = 300.0  # a key competes for this long after a request
_DECODING_GAIN = 0.1
_MODELS_KEPT = 4096


class Entitlement(NamedTuple):
    weight: float = 1.0
    priority: int = 0
    cache_wait_secs: float | None = None


_KEYLESS = Entitlement()


class KeyStanding(NamedTuple):
    """A key's place among those of its priority."""

    lead: float  # how far its account is ahead; negative if it has credit
    decoding_secs: float
    weight: float

    @property
    def lead_secs(self) -> float:
        return self.lead * self.weight

    def after(self, prefill_secs: float) -> "KeyStanding":
        """Once such a request has been served."""
        lead, decoding_secs, weight = self
        return KeyStanding(lead + (prefill_secs + decoding_secs) / weight, decoding_secs, weight)


@dataclass(slots=True)
class _Account:
    key: Entitlement
    served: float = -math.inf
    decoding_secs: float = 0.0  # of its usual request
    used_at: float = -math.inf
    running: int = 0  # sequences


@dataclass(slots=True)
class _Accounts:
    """Of one model."""

    by_tenant: dict[int, _Account] = field(default_factory=dict)
    # By priority: the highest that an account has stood when it was served.
    clocks: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))


class Shares:
    def __init__(self) -> None:
        self.is_on = False  # there are several keys
        self.waiting = Counter[Waiter]()  # requests in this replica's main queue
        # By replica: who waits there, and until when that is believed.
        self.waiting_elsewhere = LRUCache[int, tuple[list[Waiter], float]](MAX_REPLICAS)
        self._keys: dict[int, Entitlement] = {}  # by tenant
        self._models = LRUCache[str, _Accounts](_MODELS_KEPT)
        self._advances: dict[int, float] = {}  # by attempt: what its decoding was expected to take

    def configure(self, config: Config, tenant_of: Callable[[str], int]) -> None:
        keys = {
            tenant_of(key.name): Entitlement(key.weight, key.priority or 0, key.cache_wait_secs)
            for key in config.keys
        }
        if keys != self._keys:
            self.is_on, self._keys = config.has_several_keys, keys
            self._models.clear()
            self._advances.clear()

    def key(self, tenant: int) -> Entitlement:
        return self._keys.get(tenant, _KEYLESS)

    def opened(self, booked: BookedWork, prefill_secs: float) -> None:
        """Its decoding is charged in advance, or one key could fill the fleet before it paid."""
        accounts, account = self._account(booked.model, booked.tenant)
        priority = account.key.priority
        accounts.clocks[priority] = max(accounts.clocks[priority], account.served)
        account.used_at = booked.at
        account.running += booked.sequences
        advance = self._advances[booked.attempt] = account.decoding_secs
        account.served += (prefill_secs + advance) / account.key.weight

    def closed(self, booked: BookedWork, decoding_secs: float) -> None:
        if (advance := self._advances.pop(booked.attempt, None)) is not None:
            accounts, account = self._account(booked.model, booked.tenant)
            account.running -= booked.sequences
            least = min(account.served, accounts.clocks[account.key.priority])
            served = account.served + (decoding_secs - advance) / account.key.weight
            account.served = max(served, least)  # a refund earns no credit
            account.decoding_secs += _DECODING_GAIN * (decoding_secs - account.decoding_secs)

    def standing(self, model: str, tenant: int) -> KeyStanding:
        accounts, account = self._account(model, tenant)
        lead = account.served - accounts.clocks[account.key.priority]
        return KeyStanding(lead, account.decoding_secs, account.key.weight)

    def is_under_share(self, model: str, tenant: int, prefill_secs: float) -> bool:
        """Whether a key would still be well within its share, after such a request."""
        accounts, own = self._account(model, tenant)
        rivals = [
            each
            for each in accounts.by_tenant.values()
            if each.running and each is not own and each.key.priority <= own.key.priority
        ]
        # What its running requests will cost is not known yet, so their number counts too.
        most = max((each.running / each.key.weight for each in rivals), default=-1.0)
        if own.running / own.key.weight > most / 2:
            return False
        if all(each.key.priority < own.key.priority for each in rivals):
            return True
        return self.standing(model, tenant).after(prefill_secs).lead_secs < -_CREDIT_SECS / 2

    def is_outranked_elsewhere(self, model: str, tenant: int, now: float) -> bool:
        """Whether a key whose turn comes sooner waits on another replica."""

        def turn(each: int) -> tuple[float, float]:
            return -self.key(each).priority, self.standing(model, each).lead

        return any(
            theirs == model and other != tenant and turn(other) < turn(tenant)
            for waiters, until in self.waiting_elsewhere.values()
            if now < until
            for theirs, other in waiters
        )

    def has_company(self, model: str, tenant: int, now: float) -> bool:
        accounts, own = self._account(model, tenant)
        others = (each for each in accounts.by_tenant.values() if each is not own)
        return any(now < each.used_at + _COMPANY_SECS for each in others)

    def _account(self, model: str, tenant: int) -> tuple[_Accounts, _Account]:
        if (accounts := self._models.get(model)) is None:
            accounts = self._models[model] = _Accounts()
        tenant = tenant if tenant in self._keys else 0  # another replica may know other keys
        if (account := accounts.by_tenant.get(tenant)) is None:
            account = accounts.by_tenant[tenant] = _Account(self.key(tenant))
        least = accounts.clocks[account.key.priority] - _CREDIT_SECS / account.key.weight
        account.served = max(account.served, least)
        return accounts, account
