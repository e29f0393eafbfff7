"""Holds each client key to its rate and its number of open requests.

A crash forgets both. Tickets that it no longer knows are ignored, so no count goes negative.
"""

import math
from typing import assert_never

import trio

from actors.runtime.mailbox import Mailbox
from actors.runtime.replies import answer
from actors.runtime.snapshots import Published
from messages.config import ClientKey, Config
from messages.inboxes import LimiterInbox
from messages.limits import Enter, Leave, Limited


class _Account:
    def __init__(self, key: ClientKey) -> None:
        self.key = key
        self.open: set[int] = set()
        self.spent = 0.0  # requests that the rate has not yet paid back
        self.spent_at = -math.inf


class Limits:
    def __init__(self) -> None:
        self._accounts: dict[str, _Account] = {}

    def configure(self, keys: tuple[ClientKey, ...]) -> None:
        old, self._accounts = self._accounts, {}
        for key in keys:
            account = self._accounts[key.name] = old.get(key.name) or _Account(key)
            account.key = key

    def enter(self, ticket: int, name: str, now: float) -> Limited | None:
        if (account := self._accounts.get(name)) is None:
            return None  # a reload has just removed it
        key = account.key
        if (most := key.max_concurrent_requests) and len(account.open) >= most:
            message = f"The key {name!r} has its limit of {most} open requests."
            return Limited("concurrency_limit_exceeded", message, 1)
        if rate := key.requests_per_second:
            spent = max(account.spent - (now - account.spent_at) * rate, 0) + 1
            if (excess := spent - (key.burst or math.ceil(rate))) > 0:
                message = f"The key {name!r} is over its limit of {rate:g} requests a second."
                return Limited("rate_limit_exceeded", message, excess / rate)
            account.spent, account.spent_at = spent, now
        account.open.add(ticket)
        return None

    def leave(self, ticket: int, name: str) -> None:
        if account := self._accounts.get(name):
            account.open.discard(ticket)


async def run_limiter(inbox: Mailbox[LimiterInbox], config: Published[Config]) -> None:
    limits, configured = Limits(), None
    while True:
        for message in await inbox.batch():
            if configured is not config.value:
                configured = config.value
                limits.configure(configured.client_keys)
            match message:
                case Enter(ticket, name, reply):
                    answer(reply, limits.enter(ticket, name, trio.current_time()))
                case Leave(ticket, name):
                    limits.leave(ticket, name)
                case _:
                    assert_never(message)
