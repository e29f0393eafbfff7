"""Stands between the indexers and the selector, and adds the other router's overlaps to routes."""

from collections import deque
from dataclasses import dataclass
from typing import Protocol

import structlog
import trio
from msgspec.structs import replace

from actors.findings import Cause
from actors.remote_index.columns import Columns, keys_asked
from actors.remote_index.feeds import Feeds, lacking_workers
from actors.runtime.mailbox import Mailbox
from actors.runtime.snapshots import Published
from messages.address import Address
from messages.findings import Finding
from messages.fleet import Fleet
from messages.inboxes import RegistryInbox, RemoteIndexInbox, SelectorInbox
from messages.remote_index import (
    MAX_KEYS,
    MAX_PROMPTS,
    IndexAnswer,
    IndexedWorker,
    IndexFeeds,
    IndexQuery,
    RemoteIndexStatus,
)
from messages.routing import Route

log = structlog.get_logger()

_POLL_SECS = 1.0  # a tracker takes a feed for silent after 3 s
_POLL_TIMEOUT_SECS = 2.0
_QUERIES_AT_ONCE = 2  # routes that arrive meanwhile share the next one
_FAILURES = 3  # of queries in a row, after which none is sent
_MOST_WAITING = 16384
_TITLE = "The remote index is not used, so requests are routed approximately"


class IndexFailure(Exception):
    def __init__(self, cause: Cause, detail: str) -> None:
        super().__init__(detail)
        self.finding = cause(detail, title=_TITLE)


class IndexLink(Protocol):
    """Both methods raise only `IndexFailure`."""

    status: Published[RemoteIndexStatus]  # the actor publishes it

    async def feeds(self) -> IndexFeeds: ...

    async def overlaps(self, query: IndexQuery) -> IndexAnswer: ...


@dataclass(eq=False)
class RemoteIndex:
    link: IndexLink
    key_fingerprint: str
    timeout_secs: float
    inbox: Mailbox[RemoteIndexInbox]
    fleet: Published[Fleet]
    selector: Address[SelectorInbox]
    registry: Address[RegistryInbox]

    async def run(self) -> None:
        self._waiting = deque[tuple[float, Route]]()  # each with its deadline
        self._idle = trio.lowlevel.ParkingLot()
        self._feeds = Feeds(self.registry)
        self._theirs: dict[str, IndexedWorker] | None = None  # None while no query is sent
        self._problem: Finding | None = None
        self._failures = 0
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._poll)
            nursery.start_soon(self._follow_fleet)
            for _ in range(_QUERIES_AT_ONCE):
                nursery.start_soon(self._send_queries)
            while True:
                for route in await self.inbox.batch():
                    self._take(route)

    def _take(self, route: Route) -> None:
        if self._theirs is None or len(self._waiting) >= _MOST_WAITING:
            self._fall_back([route])
        elif route.request.prompt.chains:
            self._waiting.append((trio.current_time() + self.timeout_secs, route))
            self._idle.unpark()
        else:
            self.selector.deliver(replace(route, index_fallback=False))

    def _fall_back(self, routes: list[Route]) -> None:
        for route in routes:
            self.selector.deliver(replace(route, index_fallback=True))

    async def _send_queries(self) -> None:
        columns, fleet, waiting = Columns(self.key_fingerprint), self.fleet.value, self._waiting
        while True:
            while not waiting:
                await self._idle.park()
            if fleet is not self.fleet.value:
                fleet = self.fleet.value
                columns.keep_only(set(fleet.models))
            deadline, routes, room = waiting[0][0], list[Route](), MAX_KEYS
            while waiting and len(routes) < MAX_PROMPTS and keys_asked(waiting[0][1]) <= room:
                routes.append(waiting.popleft()[1])
                room -= keys_asked(routes[-1])
            try:
                completed = await self._query(columns, routes, deadline)
            except IndexFailure as failure:
                self._fall_back(routes)
                self._failures += 1
                if self._failures >= _FAILURES and self._theirs is not None:
                    self._lose(failure)
            else:
                self._failures = 0
                for route in completed:
                    self.selector.deliver(route)

    async def _query(self, columns: Columns, routes: list[Route], deadline: float) -> list[Route]:
        hybrid = {name for name, pools in self.fleet.value.models.items() if pools.is_hybrid}
        with trio.move_on_at(deadline):
            answer = await self.link.overlaps(columns.query(routes, hybrid))
            try:
                return columns.completed(routes, answer)
            except ValueError as error:
                raise IndexFailure(Cause.index_incompatible, f"A bad answer: {error}.") from None
        raise IndexFailure(Cause.index_slow, f"It gave no answer within {self.timeout_secs:g} s.")

    async def _poll(self) -> None:
        while True:
            try:
                feeds = await self._read_feeds()
                if self._theirs is None:  # an empty query tries it, so that no request has to
                    deadline = trio.current_time() + self.timeout_secs
                    await self._query(Columns(self.key_fingerprint), [], deadline)
                    self._failures = 0
                    log.info("remote index in use", url=self.link.status.value.url)
            except IndexFailure as failure:
                self._lose(failure)
            else:
                self._theirs, self._problem = {each.url: each for each in feeds.workers}, None
                self._report()
            await trio.sleep(_POLL_SECS)

    async def _read_feeds(self) -> IndexFeeds:
        with trio.move_on_after(_POLL_TIMEOUT_SECS):
            feeds = await self.link.feeds()
            if feeds.key_fingerprint != self.key_fingerprint:
                detail = "It hashes blocks under another shared key, so no prompt would match."
                raise IndexFailure(Cause.index_key_mismatch, detail)
            return feeds
        raise IndexFailure(Cause.index_down, f"It gave no answer within {_POLL_TIMEOUT_SECS:g} s.")

    async def _follow_fleet(self) -> None:
        with self.fleet.changes() as changes:
            while True:
                await changes.receive()
                self._report()
                await trio.sleep(_POLL_SECS / 10)

    def _lose(self, failure: IndexFailure) -> None:
        self._theirs, self._problem = None, failure.finding
        self._fall_back([route for _, route in self._waiting])
        self._waiting.clear()
        self._report()

    def _report(self) -> None:
        lacking = self._feeds.follow(self.fleet.value, self._theirs)
        finding = lacking_workers(lacking) if lacking else self._problem
        if finding and all(each.cause != finding.cause for each in self.link.status.value.findings):
            fields = {"cause": finding.cause, "detail": finding.detail, "remedy": finding.remedy}
            log.warning("remote index impaired", url=self.link.status.value.url, **fields)
        self.link.status.publish(
            RemoteIndexStatus(
                url=self.link.status.value.url,
                state="down" if self._problem else "connecting" if self._theirs is None else "live",
                findings=(finding,) if finding else (),
                unindexed_workers=len(lacking),
            )
        )
