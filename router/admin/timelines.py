"""Divides each request's time into phases that add up to what its client waited. No I/O."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from messages.history import Phase, PhaseName, Record, Timeline
from messages.requests import RequestEnded

_Mark = tuple[PhaseName, float | None]  # a phase, and when it ended, if it has


def timelines(
    records: Sequence[Record],
    ends: Sequence[RequestEnded],
    open_since: Sequence[float],
    waiting_since: float | None,
    now: float,
) -> dict[float, Timeline]:
    """One for each request with the id, by when it began, oldest first. All on trio's clock."""
    by_request = defaultdict[float, list[Record]](list)
    for record in records:
        if (began := record.decision.began) is not None:
            by_request[began].append(record)
    ended, found = {each.began: each for each in ends}, {}
    for began in sorted({*by_request, *ended, *open_since}):
        end, marks = ended.get(began), list(_marks(by_request[began]))
        last = end.at if end else max((at or began for _, at in marks), default=began)
        if is_open := began in open_since and not end:
            is_booked, last = marks and marks[-1][1] is None, max(last, now)
            if not is_booked and waiting_since:
                marks += [("retrying" if marks else "reading", waiting_since), ("waiting", None)]
        found[began] = Timeline(
            began=began,
            total_secs=last - began,
            phases=_phases(marks, began, last),
            is_open=is_open,
            status=end.status if end else None,
            error=end.error if end else None,
        )
    return found


def _marks(records: list[Record]) -> Iterator[_Mark]:
    """A pair's time is that of the leg which answers, or else of the leg that was refused."""
    answering = (r for r in records if r.decision.role in ("regular", "decode") or _is_refused(r))
    for number, record in enumerate(answering):
        decision, end = record.decision, record.end
        end_at = end.at if end else None
        if decision.moved:
            yield "decoding", decision.at - decision.queued_secs
            if _is_refused(record):
                continue
            yield "moving", record.first_token_at or end_at
        else:
            yield "retrying" if number else "reading", decision.at - decision.queued_secs
            yield "waiting", decision.at
            if _is_refused(record):
                continue
            if record.first_token_at:
                yield "prefill", record.first_token_at
            elif end and end.outcome in ("failed", "declined"):
                yield "failed_attempt", end_at
            else:
                yield "prefill" if decision.streamed else "answering", end_at
        if record.first_token_at and not _is_left(record, records):
            yield "decoding", end_at


def _is_refused(record: Record) -> bool:
    return record.decision.chosen is None


def _is_left(record: Record, records: list[Record]) -> bool:
    """Its stream has moved. The attempt may have ended only after the next had begun."""
    later = (each for each in records if each.decision.at > record.decision.at)
    return any(each.decision.moved and each.first_token_at for each in later)


def _phases(marks: list[_Mark], began: float, last: float) -> list[Phase]:
    phases: list[Phase] = []
    reached = began
    for name, until in [*marks, (marks[-1][0] if marks else "reading", last)]:
        if (secs := min(until or last, last) - reached) > 0:
            reached += secs
            earlier = phases.pop().secs if phases and phases[-1].name == name else 0.0
            phases.append(Phase(name, earlier + secs))
    return phases
