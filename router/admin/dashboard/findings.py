"""Whether all is well; and if not, what is wrong and what to do about it. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import get_args

from msgspec.structs import replace

from actors.findings import Cause, cache_pressure, worker_finding, working_set
from messages.findings import Finding, Level
from messages.supervision import CrashRecord
from router.admin.dashboard.survey import REQUESTED, Survey, held_requests
from router.admin.workers import Standing

LATELY_SECS = 60
_RECONNECT_SECS = 10
_LOOP_CRASHES = 3
_LONG_WAIT_SECS = 2.0
_NEARLY_FULL = 0.8  # of the caches' capacity
_SOME_ERRORS, _MANY_ERRORS = 0.01, 0.25
_LONG_LAG_SECS = 0.25
_MOST_FINDINGS = 12
_MISMATCHES = ("key_mismatch", "version_mismatch")
_APPROXIMATED: dict[str, tuple[Level, str]] = {
    "indexer_late": ("warning", "Requests were routed without the index, which answered late"),
    "remote_index": ("warning", "Requests were routed without the remote index"),
    "shape_mispredicted": ("info", "Some kinds of request are routed approximately"),
}


def findings(survey: Survey) -> list[Finding]:
    """The gravest first."""
    checks = (_service, _workers, _cluster, _remote_index, _crashes, _traffic, _caches, _parts)
    found = [finding for check in checks for finding in islice(check(survey), _MOST_FINDINGS)]
    return sorted(found, key=lambda finding: get_args(Level).index(finding.level))[:_MOST_FINDINGS]


def as_shown(finding: Finding) -> dict[str, str]:
    """In the words of the dashboard's protocol."""
    level = "critical" if finding.level == "error" else finding.level
    same = {name: getattr(finding, name) for name in ("title", "detail", "remedy")}
    return same | {"level": level, "code": finding.cause, "search": finding.subject}


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:2]) + (f" and {len(names) - 2:,} more" if len(names) > 2 else "")


def _workers_are(workers: Sequence[Standing], state: str) -> str:
    return f"1 worker is {state}" if len(workers) == 1 else f"{len(workers):,} workers are {state}"


def _recent(survey: Survey, seconds: float) -> list[CrashRecord]:
    crashes = survey.supervisor.crashes if survey.supervisor else []
    return [crash for crash in crashes if crash.at > survey.at - seconds]


def _lost_feed(standing: Standing) -> bool:
    degraded = standing.condition.load.degraded
    return degraded is not None and degraded.cause == "feed_down"


def _service(survey: Survey) -> Iterator[Finding]:
    for name, status in (("selector", survey.selector), ("supervisor", survey.supervisor)):
        if status is None:
            title = f"The {name} does not answer"
            yield Cause.no_answer("It is overloaded or restarting.", level="error", title=title)
    if not survey.fleet.workers:
        yield Cause.no_workers("Every request is refused.", level="error", title="No workers")
    elif survey.selector:
        available = [each.worker for each in survey.workers if each.available]
        served = {model for worker in available for model in worker.facts.models}
        unserved = [model for model in survey.fleet.models if model not in served]
        if unserved or not available:
            title = "No worker is available" + (f" for {_some(unserved)}" if available else "")
            yield Cause.none_available("Requests are refused.", level="error", title=title)


def _workers(survey: Survey) -> Iterator[Finding]:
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
    if workers := [each for each in survey.workers if each.condition.load.transfers_fail]:
        urls = [each.worker.url for each in workers]
        detail = f"{_some(urls)}: most replies show that the hinted prefix was computed again."
        yield Cause.transfers_failing(detail, title=_workers_are(workers, "not copying from peers"))


def _cluster(survey: Survey) -> Iterator[Finding]:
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


def _remote_index(survey: Survey) -> tuple[Finding, ...]:
    return survey.remote_index.findings if survey.remote_index else ()


def _crashes(survey: Survey) -> Iterator[Finding]:
    recent = _recent(survey, LATELY_SECS)
    # A feed that is down restarts its subscriber, and has a finding with a better remedy.
    explained = {f"subscriber:{each.worker.id}" for each in survey.workers if _lost_feed(each)}
    if survey.cluster:  # likewise
        explained.add("cluster")
    if explained and survey.supervisor:
        explained -= {actor.name for actor in survey.supervisor.actors if actor.last_traceback}
    faults = [c for c in recent if c.reason not in REQUESTED and c.actor not in explained]
    counts = Counter(crash.actor for crash in faults)
    looping = {actor for actor, count in counts.items() if count >= _LOOP_CRASHES}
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


def _traffic(survey: Survey) -> Iterator[Finding]:
    errors, requests = survey.lately.get("errors", 0), survey.lately.get("requests", 0)
    if errors and errors >= _SOME_ERRORS * requests:
        total = max(errors, requests)
        yield Cause.errors(
            "They ended in a 5xx status, a 429, or a broken stream.",
            level="error" if errors >= max(5, _MANY_ERRORS * requests) else "warning",
            title=f"{errors:,.0f} of {total:,.0f} requests failed in the last minute",
        )
    queued = survey.selector.queued - held_requests(survey.selector) if survey.selector else 0
    places = survey.config.queue_size
    wait = survey.lately.get("queued_secs", 0) / (survey.lately.get("decisions") or 1)
    if queued and (queued >= places / 2 or wait >= _LONG_WAIT_SECS):
        detail = f"{queued:,} of {places:,} places are taken, and the mean wait is {wait:.1f} s."
        yield Cause.long_queue(detail, title="The queue is long")


def _caches(survey: Survey) -> Iterator[Finding]:
    for remedy in survey.changing_heads.values():
        detail = "A line near the top is new in every request, so nothing after it is ever cached."
        yield Cause.changing_head(detail, remedy, title="The head of a prompt keeps changing")
    if (selector := survey.selector) is None:
        return
    slow = {each.model for each in selector.longest_waiting if each.waited_secs >= _LONG_WAIT_SECS}
    for model, pressure in selector.pressure.items():
        is_full = pressure.working_set_tokens >= _NEARLY_FULL * pressure.capacity_tokens > 0
        if model in slow and (finding := cache_pressure(model, pressure)):
            yield finding
        elif is_full and survey.config.cache_wait_secs == 0:
            detail = f"Contexts may be evicting each other. {working_set(pressure)}"
            yield Cause.holding_off(detail, title=f"The caches of {model} are full")


def _parts(survey: Survey) -> Iterator[Finding]:
    if survey.state_problem:
        yield Cause.state_file(survey.state_problem, title="The state file could not be used")
    if survey.access_log_problem:
        yield Cause.access_log(survey.access_log_problem, title="The access log is losing lines")
    if survey.state_write_error:
        detail = f"A restart would lose the latest ids and draining: {survey.state_write_error}"
        yield Cause.state_unwritten(detail, title="The state file cannot be written")
    yield from (source.finding for source in survey.sources if source.finding)
    for model, state in survey.tokenizers.items():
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
