"""Whether all is well; and if not, what is wrong and what to do about it. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Literal, get_args

from msgspec import Struct

from messages.cluster import MISMATCH_REMEDIES
from messages.supervision import CrashRecord
from router.admin.dashboard.survey import REQUESTED, Standing, Survey

Level = Literal["critical", "warning", "info"]

LATELY_SECS = 60
_RECONNECT_SECS = 10
_LOOP_CRASHES = 3
_LONG_WAIT_SECS = 2.0
_SOME_ERRORS, _MANY_ERRORS = 0.01, 0.25
_LONG_LAG_SECS = 0.25
_MOST_FINDINGS = 12
_APPROXIMATED: dict[str, tuple[Level, str, str]] = {
    "indexer_late": (
        "warning",
        "Requests were routed without the index, which answered late",
        "Check the router's CPU, and the indexers under Supervision.",
    ),
    "shape_mispredicted": (
        "info",
        "Some kinds of request are routed approximately",
        "The engine tokenizes them otherwise than predicted. Run warmroute check.",
    ),
}


class Finding(Struct, frozen=True):
    level: Level
    code: str
    title: str
    detail: str
    remedy: str = ""
    search: str = ""  # finds the workers concerned


def findings(survey: Survey) -> list[Finding]:
    """The gravest first."""
    checks = (_service, _workers, _cluster, _crashes, _traffic, _parts)
    found = [finding for check in checks for finding in islice(check(survey), _MOST_FINDINGS)]
    return sorted(found, key=lambda finding: get_args(Level).index(finding.level))[:_MOST_FINDINGS]


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:2]) + (f" and {len(names) - 2:,} more" if len(names) > 2 else "")


def _workers_are(workers: Sequence[Standing], state: str) -> str:
    return f"1 worker is {state}" if len(workers) == 1 else f"{len(workers):,} workers are {state}"


def _first_of(workers: Sequence[Standing], detail: str) -> str:
    others = f" (and {len(workers) - 1:,} more)" if len(workers) > 1 else ""
    return f"{workers[0].worker.url}{others}: {detail}"


def _recent(survey: Survey, seconds: float) -> list[CrashRecord]:
    crashes = survey.supervisor.crashes if survey.supervisor else []
    return [crash for crash in crashes if crash.at > survey.at - seconds]


def _lost_feed(standing: Standing) -> bool:
    degraded = standing.condition.load.degraded
    return degraded is not None and degraded.cause == "feed_down"


def _service(survey: Survey) -> Iterator[Finding]:
    for name, status in (("selector", survey.selector), ("supervisor", survey.supervisor)):
        if status is None:
            detail, remedy = "It is overloaded or restarting.", "Check the router's CPU and log."
            yield Finding("critical", "no_answer", f"The {name} does not answer", detail, remedy)
    if not survey.fleet.workers:
        remedy = "Add one with --worker-urls, [[workers]] in the configuration, or POST /workers."
        yield Finding("critical", "no_workers", "No workers", "Every request is refused.", remedy)
    elif survey.selector:
        available = [each.worker for each in survey.workers if each.available]
        served = {model for worker in available for model in worker.facts.models}
        unserved = [model for model in survey.fleet.models if model not in served]
        if unserved or not available:
            title = "No worker is available" + (f" for {_some(unserved)}" if available else "")
            remedy = "Bring an engine back, resume a drained worker, or add one."
            yield Finding("critical", "none_available", title, "Requests are refused.", remedy)


def _workers(survey: Survey) -> Iterator[Finding]:
    if survey.selector is None:
        return
    by_status: defaultdict[str, list[Standing]] = defaultdict(list)
    by_cause: defaultdict[str, list[Standing]] = defaultdict(list)
    # A subscriber that was restarted on purpose takes a moment to get its feed back.
    last_reason = {crash.actor: crash.reason for crash in _recent(survey, _RECONNECT_SECS)}
    for each in survey.workers:
        load = each.condition.load
        failing = each.status == "pending" and load.last_error
        by_status["unreachable" if failing else each.status].append(each)
        if _lost_feed(each) and last_reason.get(f"subscriber:{each.worker.id}") in REQUESTED:
            continue
        if each.status == "degraded" and load.degraded:
            by_cause[load.degraded.cause].append(each)
    for state, search in (("unhealthy", "unhealthy"), ("unreachable", "pending")):
        if workers := by_status[state]:
            error = workers[0].condition.load.last_error or "its breaker is open"
            remedy = "Check the engine, its URL and its api_key. It rejoins once it answers."
            title = _workers_are(workers, state)
            yield Finding("warning", state, title, _first_of(workers, error), remedy, search)
    for cause, workers in by_cause.items():
        if degraded := workers[0].condition.load.degraded:
            title = _workers_are(workers, f"degraded: {cause.replace('_', ' ')}")
            detail = _first_of(workers, degraded.detail)
            yield Finding("warning", cause, title, detail, degraded.remedy, cause)
    for state in ("pending", "asleep", "draining"):
        if workers := by_status[state]:
            detail = _some([each.worker.url for each in workers])
            yield Finding("info", state, _workers_are(workers, state), detail, search=state)
    indexed = {name for name, pools in survey.fleet.models.items() if pools.indexer}
    if workers := [
        each
        for each in by_status["ready"]
        if not each.worker.subscriber and not indexed.isdisjoint(each.worker.facts.models)
    ]:
        yield Finding(
            "info",
            "no_feed",
            _workers_are(workers, "routed approximately"),
            "Without a KV-event feed, a cache is inferred from what was sent there.",
            "For exact routing, run warmroute bridge beside the engine and set kv_events.",
            "no_feed",
        )


def _cluster(survey: Survey) -> Iterator[Finding]:
    if (cluster := survey.cluster) is None:
        return
    if cluster.state != "live":
        detail = cluster.detail or f"Connecting to {cluster.store}."
        remedy = "Check the store and [cluster]. Requests are served, and the replicas catch up."
        title = "The store is unreachable, so this replica routes alone"
        yield Finding("warning", "store_down", title, detail, remedy)
        return
    by_state: defaultdict[str, list[str]] = defaultdict(list)
    for each in cluster.replicas:
        lagging = each.state == "live" and each.lag_secs > _LONG_LAG_SECS
        by_state["lagging" if lagging else each.state].append(each.name)
    remedies = MISMATCH_REMEDIES | {
        "silent": "Unless it was stopped, check it and its way to the store.",
        "lagging": "Check the CPU of the replicas and the store, and the network between them.",
    }
    for state, remedy in remedies.items():
        if names := by_state[state]:
            title = f"Replica{'s' * (len(names) > 1)} {_some(names)}: {state.replace('_', ' ')}"
            detail = (
                f"Requests sent there are {'counted late' if state == 'lagging' else 'unseen'}."
            )
            yield Finding("warning", f"replica_{state}", title, detail, remedy)
    skipped = survey.lately.get("cluster_skipped", 0)
    if cluster.unreadable_workers or (skipped and not any(map(by_state.get, MISMATCH_REMEDIES))):
        yield Finding(
            "warning",
            "store_garbage",
            "The store holds data that this replica cannot read",
            f"Skipped: {cluster.unreadable_workers:,} of its workers, and {skipped:,.0f} of the "
            "last minute's messages.",
            "Give the cluster a namespace of its own, or delete those workers from the store.",
        )
    if count := cluster.unshared_workers:
        title, remedy = "Some workers are not shared", "Set shared_key_path on every replica."
        detail = f"{count:,} from the state file have secrets, which are never stored in clear."
        yield Finding("warning", "unshared_workers", title, detail, remedy)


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
        yield Finding(
            "critical" if essential else "warning",
            "crash_loop",
            f"Crash loop in {_some(sorted(looping))}",
            loops[-1].error,
            "Open the actor's last error under Supervision.",
        )
    if once := [crash for crash in faults if crash.actor not in looping]:
        title = f"{_some(sorted(counts.keys() - looping))} crashed in the last minute"
        remedy = "The supervisor restarts it. Its last error is under Supervision."
        yield Finding("warning", "crash", title, once[-1].error, remedy)
    if drills := [crash for crash in recent if crash.reason == "drill"]:
        detail = f"{drills[-1].actor} was crashed on purpose, to show it recover."
        yield Finding("info", "drill", "Drill", detail)


def _traffic(survey: Survey) -> Iterator[Finding]:
    errors, requests = survey.lately.get("errors", 0), survey.lately.get("requests", 0)
    if errors and errors >= _SOME_ERRORS * requests:
        yield Finding(
            "critical" if errors >= max(5, _MANY_ERRORS * requests) else "warning",
            "errors",
            f"{errors:,.0f} of {max(errors, requests):,.0f} requests failed in the last minute",
            "They ended in a 5xx status, a 429, or a broken stream.",
            "Look for refusals under Decisions, and for errors under Workers.",
        )
    queued = survey.selector.queued if survey.selector else 0
    wait = survey.lately.get("queued_secs", 0) / (survey.lately.get("decisions") or 1)
    if queued and (queued >= survey.config.queue_size / 2 or wait >= _LONG_WAIT_SECS):
        yield Finding(
            "warning",
            "long_queue",
            "The queue is long",
            f"{queued:,} of {survey.config.queue_size:,} places are taken, "
            f"and the mean wait is {wait:.1f} s.",
            "Add workers, or raise max_concurrent_requests if the engines have room.",
        )


def _parts(survey: Survey) -> Iterator[Finding]:
    if survey.state_problem:
        remedy = "Add the workers that it held again, through POST /workers."
        title = "The state file could not be used"
        yield Finding("warning", "state_file", title, survey.state_problem, remedy)
    for model, state in survey.tokenizers.items():
        if state.startswith("failed"):
            remedy = "Correct the model's tokenizer and chat_template, then reload."
            title, detail = f"The tokenizer of {model} failed", state.removeprefix("failed: ")
            yield Finding("warning", "tokenizer", title, detail, remedy)
    for counter, count in survey.lately.items():
        kind, _, name = str(counter).partition(":")
        if count and kind == "shed":
            detail = f"{count:,.0f} blocks were dropped in the last minute, so hits are missed."
            title = f"The index of {name} is over its budget"
            yield Finding("warning", "index_shedding", title, detail, "Raise index_memory_mb.")
        elif count and kind == "approximated":
            level, title, remedy = _APPROXIMATED[name]
            detail = f"Requests in the last minute: {count:,.0f}."
            yield Finding(level, name, title, detail, remedy)
        elif count and kind == "plugin":
            detail = f"Calls that failed in the last minute: {count:,.0f}."
            remedy = "Its traceback is in the log. A request that it fails is routed by load."
            yield Finding("warning", "plugin", f"The plugin {name} is failing", detail, remedy)
