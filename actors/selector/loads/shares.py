"""How much of each model's GPU time each client key has had, and so whose turn it is.

This is start-time fair queueing. A key's account grows by the seconds that it is served, over its
weight, and the lowest goes first. A key that asks for little saves up only a small credit.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from cachetools import LRUCache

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


@dataclass(slots=True)
class _Account:
    weight: float = 1.0
    served: float = -math.inf
    decoding_secs: float = 0.0  # of its usual request
    used_at: float = -math.inf
    running: int = 0  # sequences


@dataclass(slots=True)
class _Accounts:
    """Of one model."""

    by_tenant: dict[int, _Account] = field(default_factory=dict)
    clock: float = 0.0  # the highest that an account has stood when it was served


class Shares:
    def __init__(self) -> None:
        self.is_on = False  # there are several keys
        self._keys: dict[int, Entitlement] = {}  # by tenant
        self._models = LRUCache[str, _Accounts](_MODELS_KEPT)
        self._advances: dict[int, float] = {}  # by attempt: what its decoding was expected to take

    def configure(self, config: Config, tenant_of: Callable[[str], int]) -> None:
        self.is_on = config.has_several_keys
        self._keys = {
            tenant_of(key.name): Entitlement(key.weight, key.priority or 0, key.cache_wait_secs)
            for key in config.keys
        }
        self._models.clear()
        self._advances.clear()

    def key(self, tenant: int) -> Entitlement:
        return self._keys.get(tenant, _KEYLESS)

    def opened(self, booked: BookedWork, prefill_secs: float) -> None:
        """Its decoding is charged in advance, or one key could fill the fleet before it paid."""
        accounts, account = self._account(booked.model, booked.tenant)
        accounts.clock, account.used_at = max(accounts.clock, account.served), booked.at
        account.running += booked.sequences
        advance = self._advances[booked.attempt] = account.decoding_secs
        account.served += (prefill_secs + advance) / account.weight

    def closed(self, booked: BookedWork, decoding_secs: float) -> None:
        if (advance := self._advances.pop(booked.attempt, None)) is not None:
            accounts, account = self._account(booked.model, booked.tenant)
            account.running -= booked.sequences
            least = min(account.served, accounts.clock)  # a refund earns no credit
            account.served = max(account.served + (decoding_secs - advance) / account.weight, least)
            account.decoding_secs += _DECODING_GAIN * (decoding_secs - account.decoding_secs)

    def lead(self, model: str, tenant: int) -> float:
        """How far ahead of its turn a key is. Negative if it has credit."""
        accounts, account = self._account(model, tenant)
        return account.served - accounts.clock

    def cost(self, model: str, tenant: int, prefill_secs: float) -> float:
        """What such a request would add to `lead`."""
        _, account = self._account(model, tenant)
        return (prefill_secs + account.decoding_secs) / account.weight

    def is_sparing(self, model: str, tenant: int, prefill_secs: float) -> bool:
        """Whether a key would still be well within its share, after such a request."""
        accounts, own = self._account(model, tenant)
        lead = own.served - accounts.clock + self.cost(model, tenant, prefill_secs)
        if lead * own.weight >= -_CREDIT_SECS / 2:
            return False
        # What its running requests will cost is not known yet, so their number counts too.
        most = max(each.running / each.weight for each in accounts.by_tenant.values())
        return own.running / own.weight <= most / 2

    def has_company(self, model: str, tenant: int, now: float) -> bool:
        accounts, own = self._account(model, tenant)
        others = (each for each in accounts.by_tenant.values() if each is not own)
        return any(now < each.used_at + _COMPANY_SECS for each in others)

    def _account(self, model: str, tenant: int) -> tuple[_Accounts, _Account]:
        if (accounts := self._models.get(model)) is None:
            accounts = self._models[model] = _Accounts()
        tenant = tenant if tenant in self._keys else 0  # another replica may know other keys
        if (account := accounts.by_tenant.get(tenant)) is None:
            account = accounts.by_tenant[tenant] = _Account(self.key(tenant).weight)
        account.served = max(account.served, accounts.clock - _CREDIT_SECS / account.weight)
        return accounts, account
