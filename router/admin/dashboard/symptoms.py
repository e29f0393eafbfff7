"""Says what each model's clients suffer, and then why, if that is known. No I/O."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from actors.findings import Cause, cache_pressure, more_workers, working_set
from messages.findings import Finding
from messages.load import CachePressure
from messages.service import Symptoms
from router.admin.dashboard.survey import RouterSurvey

SYMPTOMS = ("unanswered", "abandoned", "late", "queueing", "hits_lost")


class _Reason(NamedTuple):
    text: str
    remedy: str | None = None  # else the symptom's own


_UNKNOWN = _Reason("The cause is not known.")


def symptom_findings(survey: RouterSurvey) -> Iterator[Finding]:
    """For each model, its worst kind of wait, and its lost cache hits."""
    if not (selector := survey.selector):
        return
    for model, symptoms in selector.symptoms.items():
        pressure = selector.pressure[model]
        why_lost = _why_hits_are_lost(survey, model, pressure) if symptoms.lost_hits else None
        if wait := _worst_wait(model, symptoms):
            yield _explained(wait, _why_waiting(survey, model, symptoms, pressure, why_lost))
        if why_lost:
            detail = f"{symptoms.lost_hits:.0%} of long prompts' tokens are computed again."
            title = f"{model} gets far fewer cache hits than its traffic allows"
            yield _explained(Cause.hits_lost(detail, title=title), why_lost)


def is_thrashing(survey: RouterSurvey, models: tuple[str, ...]) -> bool:
    """Then hits go missing between a request's booking and its turn, and no worker is at fault."""
    pressures = survey.selector.pressure if survey.selector else {}
    return any(_is_overfull(pressures[model]) for model in models if model in pressures)


def _explained(finding: Finding, reason: _Reason) -> Finding:
    remedy = reason.remedy or finding.remedy
    return replace(finding, detail=f"{finding.detail} {reason.text}", remedy=remedy)


def _secs(secs: float) -> str:
    return f"{secs:,.0f} s" if secs >= 10 else f"{secs:.2g} s"


def _worst_wait(model: str, symptoms: Symptoms) -> Finding | None:
    if lost := symptoms.unanswered:
        return Cause.unanswered(
            f"In the last minute, {lost.requests:,} had waited up to {_secs(lost.longest_secs)} "
            f"for any output from {', '.join(lost.workers)}.",
            title=f"Requests for {model} get no answer",
            subject=lost.workers[0],
        )
    if waits := symptoms.abandoned:
        return Cause.abandoned(
            f"{waits.requests:,} of {waits.among:,} left, after {_secs(waits.mean_secs)} without "
            "output on average.",
            title=f"Clients of {model} give up waiting",
        )
    if waits := symptoms.late:
        return Cause.late(
            f"{waits.requests:,} of {waits.among:,} took {_secs(waits.mean_secs)} on average, "
            f"against {_secs(symptoms.usual_secs)} when the workers are not crowded.",
            title=f"First tokens of {model} are late",
        )
    if secs := symptoms.queueing_secs:
        detail = f"It takes about {_secs(secs)} until an engine starts on one."
        return Cause.queueing(detail, title=f"Requests for {model} wait for their turn")
    return None


def _why_waiting(
    survey: RouterSurvey,
    model: str,
    symptoms: Symptoms,
    pressure: CachePressure,
    why_lost: _Reason | None,
) -> _Reason:
    own = (each for each in survey.workers if model in each.worker.facts.models)
    faults = [each.condition.load.degraded for each in own]
    if frozen := next((each for each in faults if each and each.cause == "frozen"), None):
        return _Reason("An engine is frozen.", frozen.remedy)
    if symptoms.unanswered:
        return _UNKNOWN
    if holding := cache_pressure(model, pressure):
        return _Reason("Cold prompts are held, since the caches are full.", holding.remedy)
    if symptoms.is_uneven and pressure.workers_needed <= 0:
        remedy = "Use the default policy, and look for pins, sessions and required labels."
        return _Reason("Some workers are crowded while others are nearly idle.", remedy)
    if why_lost:
        return _Reason("Prompts are computed again that could have been cached.", why_lost.remedy)
    selector, limit = survey.selector, survey.config.max_concurrent_requests
    if selector and limit and selector.queued and selector.in_flight >= limit:
        return _Reason("The router is at max_concurrent_requests.", Cause.long_queue.value)
    if pressure.workers_needed > 0:
        remedy = f"Add about {more_workers(pressure)}, or send less."
        return _Reason("The workers have more work than they can do.", remedy)
    return _UNKNOWN


def _why_hits_are_lost(survey: RouterSurvey, model: str, pressure: CachePressure) -> _Reason:
    if _is_overfull(pressure):
        text = f"The contexts evict each other. {working_set(pressure)}"
        if survey.config.cache_wait_secs == 0:
            return _Reason(text, Cause.holding_off.value)
        return _Reason(text, f"Add about {more_workers(pressure)}, or run fewer agents at once.")
    if (pools := survey.fleet.models.get(model)) and not pools.indexer:
        return _Reason("Its policy does not look at the caches.", "Use the default policy.")
    own = (each for each in survey.workers if model in each.worker.facts.models)
    if any(each.condition.load.hits == "missing" for each in own):
        return _Reason("An engine reports no cached tokens.", Cause.hits_missing.value)
    return _UNKNOWN


def _is_overfull(pressure: CachePressure) -> bool:
    return pressure.working_set_tokens > pressure.capacity_tokens > 0
