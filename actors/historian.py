"""The historian: keeps the latest routing decisions, so that any of them can be explained."""

from collections import deque
from contextlib import suppress
from itertools import islice
from typing import assert_never

import trio
from msgspec.structs import replace

from actors.runtime.mailbox import Mailbox
from actors.runtime.replies import NoAnswer, answer, ask
from messages.address import Address
from messages.history import CollectDecisions, HistoryTotals, InspectHistory, Recall, Record
from messages.inboxes import HistorianInbox, SelectorInbox
from messages.routing import Decision

RECORDS_KEPT = 4096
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


class History:
    def __init__(self, size: int = RECORDS_KEPT) -> None:
        self.totals = HistoryTotals()
        self._records: deque[tuple[str, Record | Decision]] = deque(maxlen=size)

    def file(self, decision: Decision) -> None:
        # Most are never asked for, so only those that would keep a large fleet alive are condensed.
        kept = condense(decision) if len(decision.targets) > _FEW else decision
        self._records.append((decision.request_id, kept))
        totals, tokens = self.totals, decision.prompt_tokens
        if decision.held_for != "cache_pressure":
            totals.decisions += 1
            totals.queued_secs += decision.queued_secs
        if decision.role in ("regular", "prefill") and decision.chosen is not None:
            totals.prompt_tokens += tokens
            totals.best_cached_tokens += min(decision.best_cached_tokens, tokens)
            totals.chosen_cached_tokens += min(decision.cached_tokens, tokens)

    def recall(self, limit: int, request_id: str | None = None) -> list[Record]:
        # A scan on each rare question is cheaper than an index kept up for every request.
        found = (kept for name, kept in reversed(self._records) if request_id in (None, name))
        return [k if isinstance(k, Record) else condense(k) for k in islice(found, limit)]


async def run_historian(inbox: Mailbox[HistorianInbox], selector: Address[SelectorInbox]) -> None:
    """It collects decisions in bulk, so that no request pays for a message to it."""
    history = History()
    while True:
        question = None
        with trio.move_on_after(_FILING_SECS):
            question = await inbox.receive()
        with suppress(NoAnswer):
            decisions: list[Decision] = await ask(selector, CollectDecisions, _FILING_SECS)
            for number, decision in enumerate(decisions, 1):
                history.file(decision)
                if number % 256 == 0:
                    await trio.lowlevel.checkpoint()
        match question:
            case Recall():
                answer(question.reply, history.recall(question.limit, question.request_id))
            case InspectHistory():
                answer(question.reply, replace(history.totals))
            case None:
                pass
            case _:
                assert_never(question)
