"""Whether all is well; and if not, what is wrong and what to do about it. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Literal, get_args

from msgspec.structs import replace

from actors.findings import Cause, cache_pressure, worker_finding, working_set
from messages.admin import Verdict
from messages.findings import Finding, Level
from messages.load import UNAUTHORISED, Load
from messages.supervision import CrashRecord
from router.admin.dashboard.relapses import Relapses
from router.admin.dashboard.survey import REQUESTED, RouterSurvey, held_requests
from router.admin.dashboard.symptoms import SYMPTOMS, is_thrashing, symptom_findings
from router.admin.workers import Standing

LATELY_SECS = 60
JUST_NOW_SECS = 10
_RECONNECT_SECS = 10
_LOOP_CRASHES = 3
_LOOP_OVER_SECS = 15  # after its last crash; several times the longest pause before a restart
# These restart whenever their peer is away, and have findings of their own for as long as it is.
_RECONNECTING = ("subscriber", "cluster", "remote_index", "source")
_LONG_WAIT_SECS = 2.0
_NEARLY_FULL = 0.8  # of the caches' capacity
_SOME_ERRORS, _MANY_ERRORS = 0.01, 0.25
_LONG_LAG_SECS = 0.25
_MOST_FINDINGS = 12
_EVICTED = ("hits_missing", "hits_short")
_MISMATCHES = ("key_mismatch", "version_mismatch")
# Warnings about the load, or about what has passed. Nothing is broken now, so the status stays ok.
_NO_IMPAIRMENT = (
    *("crash", "errors", "long_queue", "indexer_late", "index_shedding"),
    *("cache_pressure", "changing_head", "hits_short"),
    *("abandoned", "late", "queueing", "hits_lost"),
)
_APPROXIMATED: dict[str, tuple[Level, str]] = {
    "indexer_late": ("warning", "Requests were routed without the index, which answered late"),
    "remote_index": ("info", "Requests were routed without the remote index"),  # which is back
    "shape_mispredicted": ("info", "Some kinds of request are routed approximately"),
    "checkpoints_presumed": ("info", "A hybrid model's feed does not show where it can resume"),
}
_REPLY_FAULTS: dict[str, tuple[Level, str, str]] = {
    "unauthorised": ("warning", "answering {} to every request", "the key is not accepted."),
    "rejecting": ("warning", "answering {} to every request", "only the health probes pass."),
    "hits_missing": (
        "warning",
        "reporting no cached tokens",
        "the latest replies that should have hit the cache all report none.",
    ),
    "hits_short": (
        "warning",
        "missing predicted cache hits",
        "a large part of the tokens that should have been cached were not.",
    ),
    "hits_unreported": (
        "info",
        "not reporting cached tokens",
        "the replies lack the figure, so the predicted hits cannot be checked.",
    ),
    "transfers_failing": (
        "warning",
        "not copying from peers",
        "most replies show that the hinted prefix was computed again.",
    ),
}


def verdict(survey: RouterSurvey, relapses: Relapses | None = None, now: float = 0.0) -> Verdict:
    found = findings(survey)
    if relapses:
        found = _gravest(found + relapses.lingering(found, now))
    problems = [finding for finding in found if finding.level != "info"]
    ready = not (survey.unready_reason or survey.lifecycle.stopping)
    status: Literal["ok", "impaired", "down"] = "ok"
    if any(each.level == "error" or each.cause not in _NO_IMPAIRMENT for each in problems):
        status = "impaired"
    if not (ready and any(each.available for each in survey.workers)):
        status = "down"
    if len(problems) == 1 or (problems and _is_pressing(problems[0])):
        headline = problems[0].title
    elif problems:
        headline = f"{len(problems)} problems to look at"
    elif any(finding.cause == "hits_unreported" for finding in found):
        headline = "Serving, but cache hits are unconfirmed"
    else:
        headline = "All is well"
    return Verdict(status, headline, ready, found)


def _is_pressing(finding: Finding) -> bool:
    return finding.level == "error" or finding.cause in SYMPTOMS


def findings(survey: RouterSurvey) -> list[Finding]:
    """The gravest first, and among equals what clients suffer."""
    checks = (
        *(_lifecycle, _service, symptom_findings, _workers, _replies, _cluster, _remote_index),
        *(_crashes, _traffic, _caches, _parts),
    )
    return _gravest([each for check in checks for each in islice(check(survey), _MOST_FINDINGS)])


def _gravest(found: list[Finding]) -> list[Finding]:
    return sorted(found, key=lambda finding: get_args(Level).index(finding.level))[:_MOST_FINDINGS]


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:2]) + (f" and {len(names) - 2:,} more" if len(names) > 2 else "")


def _workers_are(workers: Sequence[Standing], state: str) -> str:
    return f"1 worker is {state}" if len(workers) == 1 else f"{len(workers):,} workers are {state}"


def _recent(survey: RouterSurvey, seconds: float) -> list[CrashRecord]:
    crashes = survey.supervisor.crashes if survey.supervisor else []
    return [crash for crash in crashes if crash.at > survey.at - seconds]


def _lifecycle(survey: RouterSurvey) -> Iterator[Finding]:
    lifecycle, delay = survey.lifecycle, survey.config.shutdown_delay_secs
    if lifecycle.stopping:
        detail = "/readiness answers 503, and new requests are refused"
        detail += f" once shutdown_delay_secs ({delay:g} s) have passed." if delay else "."
        yield Cause.shutting_down(detail, level="error", title="The router is shutting down")
    if error := lifecycle.reload_error:
        title = "The last reload was rejected"
        yield Cause.reload_failed(f"The old configuration stays. {error[:500]}", title=title)
    if error := lifecycle.upgrade_error:
        title = "The last upgrade failed"
        yield Cause.upgrade_failed(f"The old process carries on. {error[:500]}", title=title)
    if settings := lifecycle.awaiting_restart:
        title = "Some changes need a restart"
        yield Cause.restart_needed(", ".join(settings), level="info", title=title)


def _service(survey: RouterSurvey) -> Iterator[Finding]:
    """Whatever makes /readiness fail is critical: in detail if it is known here, else as told."""
    found = list(_outages(survey))
    yield from found
    if survey.unready_reason and not (found or survey.lifecycle.stopping):
        detail = f"/readiness answers 503. {survey.unready_reason}"
        yield Cause.not_ready(detail, level="error", title="The router is not ready")


def _outages(survey: RouterSurvey) -> Iterator[Finding]:
    for name, status in (("selector", survey.selector), ("supervisor", survey.supervisor)):
        if status is None:
            title = f"The {name} does not answer"
            yield Cause.no_answer("It is overloaded or restarting.", level="error", title=title)
    if not survey.fleet.workers:
        yield Cause.no_workers("Every request is refused.", level="error", title="No workers")
    elif survey.selector:
        roles = defaultdict[str, set[str]](set)
        for each in survey.workers:
            for model in each.worker.facts.models if each.available else ():
                roles[model].add(each.worker.role)
        unserved = [model for model in survey.fleet.models if model not in roles]
        if unserved or not roles:
            title = "No worker is available" + (f" for {_some(unserved)}" if roles else "")
            detail = "Requests are refused, or go to a failing worker as a last resort."
            yield Cause.none_available(detail, level="error", title=title)
        for model in filter(roles.__contains__, survey.selector.unserved):
            missing = "prefill" if "decode" in roles[model] else "decode"
            detail = "A chat needs a prefill and a decode worker of one framework, so it gets 503."
            title = f"No {missing} worker is available for {model}"
            yield Cause.role_missing(detail, level="error", title=title, subject=missing)


def _workers(survey: RouterSurvey) -> Iterator[Finding]:
    """One for each cause, in the words of the first worker that has it."""
    by_cause: dict[str, tuple[Finding, list[Standing]]] = {}
    # A subscriber that was restarted on purpose takes a moment to get its feed back.
    last_reason = {crash.actor: crash.reason for crash in _recent(survey, _RECONNECT_SECS)}
    for each in survey.workers if survey.selector else ():
        load = each.condition.load
        finding = worker_finding(each.status, load.degraded, load.last_error)
        excused = last_reason.get(f"subscriber:{each.worker.id}") in REQUESTED
        if finding and not (finding.cause == "feed_down" and excused):
            by_cause.setdefault(finding.cause, (finding, []))[1].append(each)
    for cause, (finding, workers) in by_cause.items():
        urls, status = [each.worker.url for each in workers], workers[0].status
        others = f" (and {len(urls) - 1:,} more)" if len(urls) > 1 else ""
        detail = _some(urls) if finding.level == "info" else f"{urls[0]}{others}: {finding.detail}"
        state = f"degraded: {cause.replace('_', ' ')}" if status == "degraded" else cause
        search = cause if status == "degraded" else status
        yield replace(finding, title=_workers_are(workers, state), detail=detail, subject=search)
    if _remote_index(survey):  # which says why workers have no feed
        return
    indexed = {name for name, pools in survey.fleet.models.items() if pools.indexer}
    ready = [each for each in survey.workers if each.status == "ready"]
    feedless = [each for each in ready if not each.worker.subscriber]
    if workers := [each for each in feedless if indexed.intersection(each.worker.facts.models)]:
        title = _workers_are(workers, "routed approximately")
        detail = "Without a KV-event feed, a cache is inferred from what was sent there."
        yield Cause.no_feed(detail, level="info", title=title, subject="no_feed")


def _replies(survey: RouterSurvey) -> Iterator[Finding]:
    """What only the replies of workers in use can show."""
    groups = defaultdict[str, list[Standing]](list)
    accepting = set[tuple[str, str]]()
    for each in filter(lambda each: each.available, survey.workers):
        load = each.condition.load
        for cause in reply_faults(load):
            if not (cause in _EVICTED and is_thrashing(survey, each.worker.facts.models)):
                groups[cause].append(each)
        if not load.rejects_with:
            accepting.update((model, each.worker.role) for model in each.worker.facts.models)
    for cause, workers in groups.items():
        level, state, detail = _REPLY_FAULTS[cause]
        pools = {(model, w.worker.role) for w in workers for model in w.worker.facts.models}
        if cause in ("unauthorised", "rejecting") and pools - accepting:
            level = "error"
        status, urls = workers[0].condition.load.rejects_with, [w.worker.url for w in workers]
        title = _workers_are(workers, state.format(status))
        yield Cause[cause](f"{_some(urls)}: {detail}", level=level, title=title, subject=cause)


def reply_faults(load: Load) -> Iterator[str]:
    if load.rejects_with:
        yield "unauthorised" if load.rejects_with in UNAUTHORISED else "rejecting"
    if load.hits and not load.degraded:  # which has a better remedy
        yield f"hits_{load.hits}"
    elif load.hits_short and not load.degraded:
        yield "hits_short"
    if load.transfers_fail:
        yield "transfers_failing"


def _cluster(survey: RouterSurvey) -> Iterator[Finding]:
    if (cluster := survey.cluster) is None:
        return
    if cluster.state != "live":
        title = "The store is unreachable, so this replica routes alone"
        yield Cause.store_down(cluster.detail or f"Connecting to {cluster.store}.", title=title)
        return
    by_state: defaultdict[str, list[str]] = defaultdict(list)
    for each in cluster.replicas:
        lagging = each.state == "live" and each.lag_secs > _LONG_LAG_SECS
        by_state["lagging" if lagging else each.state].append(each.name)
    for state in (*_MISMATCHES, "silent", "lagging"):
        if names := by_state[state]:
            title = f"Replica{'s' * (len(names) > 1)} {_some(names)}: {state.replace('_', ' ')}"
            fate = "counted late" if state == "lagging" else "unseen"
            yield Cause[f"replica_{state}"](f"Requests sent there are {fate}.", title=title)
    skipped = survey.lately.get("cluster_skipped", 0)
    if cluster.unreadable_workers or (skipped and not any(map(by_state.get, _MISMATCHES))):
        yield Cause.store_garbage(
            f"Skipped: {cluster.unreadable_workers:,} of its workers, and {skipped:,.0f} of the "
            "last minute's messages.",
            title="The store holds data that this replica cannot read",
        )
    if count := cluster.unshared_workers:
        detail = f"{count:,} from the state file have secrets, which are never stored in clear."
        yield Cause.unshared_workers(detail, title="Some workers are not shared")


def _remote_index(survey: RouterSurvey) -> tuple[Finding, ...]:
    return survey.remote_index.findings if survey.remote_index else ()


def _is_fault(crash: CrashRecord) -> bool:
    reconnects = crash.kind in _RECONNECTING and not crash.traceback and crash.reason != "exited"
    return not (reconnects or crash.reason in REQUESTED)


def _crashes(survey: RouterSurvey) -> Iterator[Finding]:
    recent = _recent(survey, LATELY_SECS)
    faults = list(filter(_is_fault, recent))
    counts = Counter(crash.actor for crash in faults)
    latest = {crash.actor for crash in faults if crash.at > survey.at - _LOOP_OVER_SECS}
    looping = {actor for actor in latest if counts[actor] >= _LOOP_CRASHES}
    if loops := [crash for crash in faults if crash.actor in looping]:
        essential = any(crash.kind in ("selector", "registry", "indexer") for crash in loops)
        title = f"Crash loop in {_some(sorted(looping))}"
        yield Cause.crash_loop(
            loops[-1].error, level="error" if essential else "warning", title=title
        )
    if once := [crash for crash in faults if crash.actor not in looping]:
        title = f"{_some(sorted(counts.keys() - looping))} crashed in the last minute"
        yield Cause.crash(once[-1].error, title=title)
    if drills := [crash for crash in recent if crash.reason == "drill"]:
        detail = f"{drills[-1].actor} was crashed on purpose, to show it recover."
        yield Finding("drill", detail, "", "info", "Drill")


def _traffic(survey: RouterSurvey) -> Iterator[Finding]:
    errors, requests = survey.lately.get("errors", 0), survey.lately.get("requests", 0)
    if errors and errors >= _SOME_ERRORS * requests:
        total = max(errors, requests)
        # One key that runs into its own limit must not make the whole router critical.
        faults = errors - survey.lately.get("throttled", 0)
        is_grave = survey.still_failing and faults >= max(5, _MANY_ERRORS * requests)
        yield Cause.errors(
            f"{faults:,.0f} ended in a 5xx status or a broken stream, and "
            f"{errors - faults:,.0f} got 429 from a limit.",
            level="error" if is_grave else "warning",
            title=f"{errors:,.0f} of {total:,.0f} requests failed in the last minute",
        )
    queued = survey.selector.queued - held_requests(survey.selector) if survey.selector else 0
    places = survey.config.queue_size
    wait = survey.lately.get("queued_secs", 0) / (survey.lately.get("decisions") or 1)
    symptoms = survey.selector.symptoms.values() if survey.selector else ()
    is_told = any(each.late or each.queueing_secs for each in symptoms)
    if queued and (queued >= places / 2 or (wait >= _LONG_WAIT_SECS and not is_told)):
        detail = f"{queued:,} of {places:,} places are taken, and the mean wait is {wait:.1f} s."
        yield Cause.long_queue(detail, title="The queue is long")


def _caches(survey: RouterSurvey) -> Iterator[Finding]:
    for remedy in survey.gateway.changing_heads.values():
        detail = "A line near the top is new in every request, so nothing after it is ever cached."
        yield Cause.changing_head(detail, remedy, title="The head of a prompt keeps changing")
    if (selector := survey.selector) is None:
        return
    slow = {each.model for each in selector.longest_waiting if each.waited_secs >= _LONG_WAIT_SECS}
    thrashing = {model for model, each in selector.symptoms.items() if each.lost_hits}
    for model, pressure in selector.pressure.items():
        is_full = pressure.working_set_tokens >= _NEARLY_FULL * pressure.capacity_tokens > 0
        if model in slow and (finding := cache_pressure(model, pressure)):
            yield finding
        elif is_full and survey.config.cache_wait_secs == 0 and model not in thrashing:
            detail = f"Contexts may soon evict each other. {working_set(pressure)}"
            yield Cause.holding_off(detail, level="info", title=f"The caches of {model} are full")


def _parts(survey: RouterSurvey) -> Iterator[Finding]:
    if late := [f"gateway_process:{number}" for number in survey.late_processes]:
        detail = "Its open requests are stalled. It gets no new connections, and is replaced soon."
        yield Cause.no_answer(detail, title=f"{_some(late)} does not answer")
    if survey.state_problem:
        yield Cause.state_file(survey.state_problem, title="The state file could not be used")
    if problem := survey.gateway.access_log_problem:
        yield Cause.access_log(problem, title="The access log is losing lines")
    if survey.state_write_error:
        detail = f"A restart would lose the latest ids and draining: {survey.state_write_error}"
        yield Cause.state_unwritten(detail, title="The state file cannot be written")
    yield from (source.finding for source in survey.sources if source.finding)
    for model, state in survey.gateway.tokenizers.items():
        if state.startswith("failed"):
            title = f"The tokenizer of {model} failed"
            yield Cause.tokenizer(state.removeprefix("failed: "), title=title)
    for counter, count in survey.lately.items():
        kind, _, name = str(counter).partition(":")
        if count and kind == "shed":
            detail = f"{count:,.0f} blocks were dropped in the last minute, so hits are missed."
            yield Cause.index_shedding(detail, title=f"The index of {name} is over its budget")
        elif count and kind == "approximated":
            if name == "remote_index" and _remote_index(survey):
                continue
            level, title = _APPROXIMATED[name]
            yield Cause[name](
                f"Requests in the last minute: {count:,.0f}.", level=level, title=title
            )
        elif count and kind == "plugin":
            detail = f"Calls that failed in the last minute: {count:,.0f}."
            yield Cause.plugin(detail, title=f"The plugin {name} is failing")
