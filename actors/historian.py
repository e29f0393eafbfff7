"""The historian: keeps routing decisions and their outcomes, so that they can be explained."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain, islice, zip_longest
from typing import assert_never

import trio
from cachetools import FIFOCache
from msgspec.structs import replace

from actors.runtime.mailbox import Mailbox
from actors.runtime.replies import NoAnswer, answer, ask
from actors.runtime.snapshots import Published
from messages.address import Address
from messages.config import Config
from messages.history import (
    CollectDecisions,
    HistoryTotals,
    InspectHistory,
    Recall,
    RecallEnds,
    Record,
    RoutingEvent,
)
from messages.inboxes import HistorianInbox, SelectorInbox
from messages.requests import RequestEnded
from messages.routing import UNSENT, Decision, Finished, FirstToken

RECORDS_KEPT = 4096
NOTABLE_KEPT = 1024  # of each kind
_RUNNING_KEPT = 32768
_ENDS_OF_AN_ID = 8
_EXAMPLES = 4
_FEW = 64
_FILING_SECS = 1.0


def condense(decision: Decision) -> Record:
    targets, positions = decision.targets, decision.candidates
    return Record(
        replace(decision, targets=(), excluded=()),
        [] if positions is None else [targets[p] for p in positions.tolist()],
        [
            (e.reason, len(e.positions), [targets[p] for p in e.positions[:_EXAMPLES].tolist()])
            for e in decision.excluded
            if len(e.positions)
        ],
        len(targets),
    )


def chosen_row(decision: Decision) -> int | None:
    """The winner's place in the decision's columns."""
    if decision.candidates is None or decision.chosen is None:
        return None
    positions: list[int] = decision.candidates.tolist()
    return positions.index(decision.chosen)


class _Entry:
    __slots__ = ("decision", "end", "first_token_at", "kept")

    def __init__(self, kept: Record | Decision) -> None:
        self.kept = kept
        self.decision = kept.decision if isinstance(kept, Record) else kept
        self.first_token_at: float | None = None
        self.end: Finished | None = None

    def record(self) -> Record:
        record = self.kept if isinstance(self.kept, Record) else condense(self.kept)
        return replace(record, first_token_at=self.first_token_at, end=self.end)


def _latest_first(entry: _Entry) -> float:
    return -entry.decision.at


class History:
    """The latest attempts, those still running, and for longer those that went badly."""

    def __init__(self, size: int = RECORDS_KEPT, slow_secs: float = math.inf) -> None:
        self.totals = HistoryTotals()
        self.slow_secs = slow_secs
        self._latest = deque[_Entry](maxlen=size)
        self._running = FIFOCache[int, _Entry](_RUNNING_KEPT)  # by attempt
        # By what went badly, so that one client's flood of errors pushes out no slow request.
        self._notable = defaultdict[str, deque[_Entry]](lambda: deque(maxlen=NOTABLE_KEPT))
        # By request: how its last attempt went badly.
        self._retried = FIFOCache[str, str](NOTABLE_KEPT)
        # By request. Anyone can be refused at the door, so those are kept apart from the planned.
        self._ends = [FIFOCache[str, tuple[RequestEnded, ...]](RECORDS_KEPT) for _ in range(2)]

    def file(self, decision: Decision) -> None:
        # Most are never asked for, so only those that would keep a large fleet alive are condensed.
        kept = condense(decision) if len(decision.targets) > _FEW else decision
        self._latest.append(entry := _Entry(kept))
        if decision.chosen is None:
            self._notable["refused"].append(entry)
        else:
            self._running[decision.attempt] = entry
        totals, tokens = self.totals, decision.prompt_tokens
        if decision.held_for != "cache_pressure":
            totals.decisions += 1
            totals.queued_secs += decision.queued_secs
        if decision.role in ("regular", "prefill") and decision.chosen is not None:
            totals.prompt_tokens += tokens
            totals.best_cached_tokens += min(decision.best_cached_tokens, tokens)
            totals.chosen_cached_tokens += min(decision.cached_tokens, tokens)

    def first_token(self, token: FirstToken) -> None:
        if (entry := self._running.get(token.attempt)) and entry.first_token_at is None:
            entry.first_token_at = token.at

    def finished(self, end: Finished) -> None:
        if not (entry := self._running.pop(end.attempt, None)):
            return
        entry.end, decision = end, entry.decision
        if end.reply == UNSENT:
            return
        if end.outcome in ("failed", "declined"):
            self._notable[end.outcome].append(entry)
            self._retried[decision.request_id] = end.outcome
        elif self._retried and (kind := self._retried.pop(decision.request_id, None)):
            self._notable[kind].append(entry)
        elif (entry.first_token_at or end.at) - decision.at + decision.queued_secs > self.slow_secs:
            self._notable["slow"].append(entry)

    def request_ended(self, end: RequestEnded) -> None:
        ends = self._ends[end.was_planned]
        ends[end.request_id] = (*ends.get(end.request_id, ()), end)[-_ENDS_OF_AN_ID:]

    def ends_of(self, request_id: str) -> tuple[RequestEnded, ...]:
        return tuple(end for ends in self._ends for end in ends.get(request_id, ()))

    def recall(self, limit: int, request_id: str | None = None) -> list[Record]:
        entries: Iterable[_Entry] = reversed(self._latest)
        if request_id is not None:
            # A scan on each rare question is cheaper than an index kept up for every request.
            known = chain(self._latest, self._running.values(), *self._notable.values())
            found = dict.fromkeys(each for each in known if each.decision.request_id == request_id)
            entries = sorted(found, key=lambda each: each.decision.at)[::-1]
        sent = (each for each in entries if not (each.end and each.end.reply == UNSENT))
        return [entry.record() for entry in islice(sent, limit)]

    def recall_notable(self, limit: int) -> list[Record]:
        """The latest of each kind in turn, so that a flood of one kind hides no other."""
        rounds = zip_longest(*map(reversed, self._notable.values()))
        found = sorted(islice(filter(None, chain.from_iterable(rounds)), limit), key=_latest_first)
        return [entry.record() for entry in found]


async def run_historian(
    inbox: Mailbox[HistorianInbox], selector: Address[SelectorInbox], config: Published[Config]
) -> None:
    """It collects decisions in bulk, so that no request pays for a message to it."""
    history = History()
    while True:
        question = None
        with trio.move_on_after(_FILING_SECS):
            question = await inbox.receive()
        with suppress(NoAnswer):
            events: list[RoutingEvent] = await ask(selector, CollectDecisions, _FILING_SECS)
            history.slow_secs = config.value.slow_request_secs
            for number, event in enumerate(events, 1):
                if isinstance(event, Decision):
                    history.file(event)
                elif isinstance(event, Finished):
                    history.finished(event)
                elif isinstance(event, FirstToken):
                    history.first_token(event)
                else:
                    history.request_ended(event)
                if number % 256 == 0:
                    await trio.lowlevel.checkpoint()
        match question:
            case Recall(notable=True):
                answer(question.reply, history.recall_notable(question.limit))
            case Recall():
                answer(question.reply, history.recall(question.limit, question.request_id))
            case RecallEnds():
                answer(question.reply, history.ends_of(question.request_id))
            case InspectHistory():
                answer(question.reply, replace(history.totals))
            case None:
                pass
            case _:
                assert_never(question)
