"""What each key has used and holds, and whether that leaves room for a request. No I/O."""

import math

from messages.cluster import KeyUse
from messages.config import ClientKey
from messages.limits import Enter, Leave, Limited, Reserve

Claim = Enter | Reserve


class Debt:
    """What has been used, and not yet paid back by the key's rate."""

    def __init__(self) -> None:
        self.rate = 0.0  # a second; 0 without a limit
        self.unreported = 0  # what this replica has added since it last told the others
        self._amount = self._at = 0.0

    def at(self, now: float) -> float:
        return self._amount and max(self._amount - (now - self._at) * self.rate, 0.0)

    def set_rate(self, rate: float, now: float) -> None:
        """The time until now has paid back at the old rate. Without a limit, nothing is owed."""
        self._amount, self._at, self.rate = self.at(now) if rate else 0.0, now, rate

    def add(self, amount: int, now: float) -> None:
        if self.rate:
            self.unreported += amount
            self._amount, self._at = self.at(now) + amount, now

    def hear(self, added: int, total: float, now: float) -> None:
        """Another replica's `total` makes up for what was missed. It may be a moment old."""
        if self.rate:
            self._amount, self._at = max(self.at(now) + added, total - self.rate), now


class Account:
    def __init__(self, key: ClientKey) -> None:
        self.key = key
        self.requests, self.tokens = Debt(), Debt()
        self.open: dict[int, int] = {}  # the tokens that each ticket has reserved
        self.reserved = 0  # their sum
        self.elsewhere: dict[int, tuple[float, KeyUse]] = {}  # by replica, with when it was heard

    def refusal(self, claim: Claim, now: float) -> Limited | None:
        key, opened, asking, reserved = self.key, len(self.open), 1, self.reserved
        for _, other in self.elsewhere.values():
            opened += other.open + other.asking
            asking += other.asking
            reserved += other.reserved
        if isinstance(claim, Enter):
            if (most := key.max_concurrent_requests) and opened >= most:
                message = f"The key {key.name!r} has its limit of {most} open requests."
                return Limited("concurrency_limit_exceeded", message, 1)
            rate = self.requests.rate
            excess = self.requests.at(now) + asking - (key.burst or math.ceil(rate))
            if rate and excess > 0:
                message = f"The key {key.name!r} is over its limit of {rate:g} requests a second."
                return Limited("rate_limit_exceeded", message, excess / rate)
            if not claim.needs_tokens:
                return None
        # While any are left: so no request is too large, and small ones starve no large one.
        if (most := key.tokens_per_minute) and (used := self.tokens.at(now)) + reserved >= most:
            message = f"The key {key.name!r} is over its limit of {most} tokens a minute."
            if used < most:
                message += f" Its open requests have reserved {reserved}."
            return Limited(
                "token_limit_exceeded", message, max((used - most) / self.tokens.rate, 1)
            )
        return None


class KeyAccounts:
    def __init__(self) -> None:
        self.accounts: dict[str, Account] = {}
        self.changed: set[str] = set()  # since the other replicas were last told

    def configure(self, keys: tuple[ClientKey, ...], now: float) -> None:
        old, self.accounts = self.accounts, {}
        for key in keys:
            account = self.accounts[key.name] = old.get(key.name) or Account(key)
            account.key = key
            account.requests.set_rate(key.requests_per_second or 0.0, now)
            account.tokens.set_rate((key.tokens_per_minute or 0) / 60, now)
        self.changed &= self.accounts.keys()

    def admit(self, claim: Claim, now: float) -> Limited | None:
        if (account := self.accounts.get(claim.key_name)) is None:
            return None  # a reload has just removed it
        self.changed.add(claim.key_name)
        if limited := account.refusal(claim, now):
            return limited
        if isinstance(claim, Enter):
            account.requests.add(1, now)
            account.open[claim.ticket] = 0
        else:
            account.reserved += claim.tokens - account.open.get(claim.ticket, 0)
            account.open[claim.ticket] = claim.tokens
        return None

    def leave(self, left: Leave, now: float) -> None:
        if account := self.accounts.get(left.key_name):
            if left.ticket in account.open or left.tokens:  # a refused one changes nothing
                self.changed.add(left.key_name)
            reserved = account.open.pop(left.ticket, 0)
            account.reserved -= reserved
            account.tokens.add(reserved if left.tokens is None else left.tokens, now)
