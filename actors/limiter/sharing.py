"""Makes keys' limits hold for all replicas together. No I/O.

The store hands every replica the same messages in the same order. A request is announced first,
and judged when its announcement comes back. So of two that compete, the later sees the earlier.
"""

import math
from collections import Counter
from itertools import takewhile
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from actors.limiter.accounts import Account, Claim, KeyAccounts
from messages.cluster import (
    HEARTBEAT_SECS,
    MAX_REPLICAS,
    SILENCE_SECS,
    HeardOfKeys,
    KeyReport,
    KeyUse,
)
from messages.config import ClientKey
from messages.limits import Enter, Limited

PATIENCE_SECS = 0.25  # with the store; then a request is judged by what is known


class _Announced(NamedTuple):
    claim: Claim
    seq: int  # of the first report that counts it
    deadline: float


class SharedLimits:
    def __init__(self, limits: KeyAccounts, seed: int) -> None:
        self._limits, self._seed = limits, seed
        self._names: dict[int, str] = {}  # by hash
        self._waiting: dict[int, _Announced] = {}  # by ticket, oldest first
        self._seq = 1  # of the next report
        self._heartbeat_at = -math.inf

    def configure(self, keys: tuple[ClientKey, ...]) -> None:
        self._names = {self._hash(key.name): key.name for key in keys}

    @property
    def due_at(self) -> float:
        oldest = next(iter(self._waiting.values()), None)
        return min(self._heartbeat_at, oldest.deadline if oldest else math.inf)

    def claim(self, claim: Claim, now: float) -> Limited | None:
        """With None, it waits to come out of `hear` or `overdue`."""
        if account := self._limits.accounts.get(claim.key_name):
            if limited := account.refusal(claim, now):
                return limited
            self._limits.changed.add(claim.key_name)
        self._waiting[claim.ticket] = _Announced(claim, self._seq, now + PATIENCE_SECS)
        return None

    def withdraw(self, ticket: int) -> None:
        waiting = self._waiting.pop(ticket, None)
        if waiting and waiting.claim.key_name in self._limits.accounts:
            self._limits.changed.add(waiting.claim.key_name)

    def hear(self, message: HeardOfKeys, now: float) -> list[Claim]:
        """The claims that can be judged now, since their report has come back."""
        if message.replica is not None:
            self._note(message.replica, message.report, now)
            return []
        heard = list(takewhile(lambda each: each.seq <= message.report.seq, self._waiting.values()))
        return [self._waiting.pop(each.claim.ticket).claim for each in heard]

    def overdue(self, now: float, store_is_up: bool) -> list[Claim]:
        """Also forgets what silent replicas hold, and without the store, what any other does."""
        if now >= self._heartbeat_at:
            since = now - SILENCE_SECS if store_is_up else math.inf
            for account in self._limits.accounts.values():
                others = account.elsewhere
                account.elsewhere = {name: each for name, each in others.items() if each[0] > since}
        until = now if store_is_up else math.inf
        late = list(takewhile(lambda each: each.deadline <= until, self._waiting.values()))
        return [self._waiting.pop(each.claim.ticket).claim for each in late]

    def _note(self, replica: int, report: KeyReport, now: float) -> None:
        for use in report.keys:
            if account := self._limits.accounts.get(self._names.get(use.key, "")):
                account.requests.hear(use.new_requests, use.request_debt, now)
                account.tokens.hear(use.new_tokens, use.token_debt, now)
                account.elsewhere.pop(replica, None)
                holds_any = use.open or use.asking or use.reserved
                if holds_any and len(account.elsewhere) < MAX_REPLICAS:
                    account.elsewhere[replica] = now, use

    def report(self, now: float) -> KeyReport | None:
        """Of the keys that have changed, and once a second, of all that are in use."""
        accounts, names = self._limits.accounts, self._limits.changed
        if now >= self._heartbeat_at:
            self._heartbeat_at = now + HEARTBEAT_SECS
            names.update(name for name, each in accounts.items() if _is_in_use(each, now))
        if not names:
            return None
        asking, wanted = Counter[str](), Counter[str]()
        for claim, _, _ in self._waiting.values():
            if isinstance(claim, Enter):
                asking[claim.key_name] += 1
            else:
                wanted[claim.key_name] += claim.tokens
        uses = [self._use(accounts[name], asking[name], wanted[name], now) for name in names]
        names.clear()
        self._seq += 1
        return KeyReport(self._seq - 1, uses)

    def _use(self, account: Account, asking: int, wanted: int, now: float) -> KeyUse:
        requests, tokens = account.requests, account.tokens
        use = KeyUse(
            key=self._hash(account.key.name),
            open=len(account.open),
            asking=asking,
            reserved=account.reserved + wanted,
            new_requests=requests.unreported,
            new_tokens=tokens.unreported,
            request_debt=requests.at(now),
            token_debt=tokens.at(now),
        )
        requests.unreported = tokens.unreported = 0
        return use

    def _hash(self, name: str) -> int:
        return xxh3_64_intdigest(name.encode(), self._seed)


def _is_in_use(account: Account, now: float) -> bool:
    return bool(account.open or account.requests.at(now) or account.tokens.at(now))
