"""`warmroute replay --target-ttft`: fits the engine to a recording, and finds the fleet's size."""

import math
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from msgspec.structs import replace

from messages.recording import RecordedRequest
from router.commands.replays.output import Runs, print_table, run_all, say
from router.commands.replays.settings import ReplaySettings, configs, engine, fleet, requests
from router.config.convert import ConfigError
from router.sim.replay.fit import FEWEST_ROWS, EngineFit, fit_capacity, fit_costs, peak_tokens
from router.sim.replay.recorded import as_results, most_workers
from router.sim.replay.report import render_sizing_report
from router.sim.replay.results import Result, seconds, summarise
from router.sim.replay.sizing import LatencyTarget, search
from router.sim.replay.trace import as_trace, describe_pace, read_recorded
from router.sim.replay.trace_file import format_of
from router.sim.replay.virtual import replay_virtual
from router.sim.settings import EngineSettings

_SETS_COSTS = {"hardware", "engine_speeds", "attention_cost", "decode_cost"}
_BASIS = {"reference": "reference engines, which stand for no real GPU"}
_CLOSE, _VERY_CLOSE = 1.3, 1.1  # times the recorded figure, or its inverse

_Note = Callable[[str], None]


def size_fleet(settings: ReplaySettings, given: set[str], target_secs: float) -> tuple[str, Runs]:
    target, notes = LatencyTarget(target_secs, settings.percentile), list[str]()
    [config], rows = configs(settings, ()), requests(settings)

    def note(text: str) -> None:
        notes.append(text)
        say(text)

    @cache
    def replay(kind: EngineSettings, speedup: float, workers: int) -> list[Result]:
        engines, name = fleet(settings, kind, workers), _counted(workers)
        run = partial(replay_virtual, rows, config, engines, speedup=speedup, seed=settings.seed)
        return run_all({name: run}, len(rows), len)[name]

    if not settings.trace:
        note(f"The workload's rate is set by --workers {settings.workers}. {describe_pace(rows)}")
    kind, start, compared = engine(settings), settings.workers, Runs()
    basis = _BASIS.get(settings.hardware, f"{settings.hardware} engines")
    if given & _SETS_COSTS - {"hardware"}:
        basis = "engines of the speed that you gave"
    if recorded := _fit_for(settings, given, note):
        rows = as_trace(recorded)  # `replay` has not yet run
        start = start if "workers" in given else most_workers(recorded)
        real, fit = as_results(recorded), fit_costs(recorded)
        for line in _describe(fit):
            note(line)
        kind = replace(kind, costs=fit.costs, max_running=fit.limits.requests)

        def ratios(kind: EngineSettings) -> dict[str, float]:
            return _ratios(real, replay(kind, 1, start), target)

        if not settings.kv_capacity_tokens:
            kind = _with_cache(kind, recorded, lambda kind: _farthest(ratios(kind)), note)
        note(_closeness(ratios(kind)))
        close = _farthest(ratios(kind)) <= _CLOSE
        basis = f"engines that fit the recording {'closely' if close else 'poorly'}"
        compared = {f"Recorded on {start}": real, f"Simulated on {start}": replay(kind, 1, start)}
    fewest, runs = search(partial(replay, kind, settings.speedup), target, start)

    named = {_counted(workers): results for workers, results in runs.items()}
    headings = (target.name, "p50 TTFT", "Mean E2E", "p99 E2E", "Cache hits", "Failed")
    cells = [[name, *_cells(results, target)] for name, results in (compared | named).items()]
    summary = (
        f"{len(rows)} requests at {settings.speedup:g}x speed, with the policy {config.policy}. "
        "Times are in seconds."
    )
    print_table(summary, headings, cells)
    say(answer := f"{_answer(fewest, runs, target)} That is on simulated {basis}.")
    page = render_sizing_report(runs, target, [answer, *notes, summary], headings, cells)
    return page, named if fewest else {}


def _fit_for(settings: ReplaySettings, given: set[str], note: _Note) -> list[RecordedRequest]:
    """The rows to fit the engine to. If there are none, it says why."""
    if chosen := sorted(given & _SETS_COSTS):
        note(f"The engine is not fitted, since --{chosen[0].replace('_', '-')} is given.")
        return []
    remedy = "Record your traffic with record_trace, or choose an engine with --hardware."
    if not settings.trace or format_of(path := Path(settings.trace)) != "recorded":
        note(f"The engine is not fitted, since only a recording has times to fit it to. {remedy}")
        return []
    if settings.timestamp_unit == "s":
        raise ConfigError("--timestamp-unit", "a recording is in ms")
    rows = read_recorded(path, settings.recorded_model, settings.skip, settings.requests)
    timed = [row for row in rows if row.worker]
    if older := len(rows) - len(timed):
        lack = "lack their workers, hits and first tokens' times"
        note(f"{older:,} of {len(rows):,} rows are of version 1, and {lack}.")
    if len(timed) < FEWEST_ROWS:
        note(f"The engine is not fitted, since that takes {FEWEST_ROWS} full rows. {remedy}")
        return []
    if older:
        note("They are left out.")
    return timed


def _with_cache(
    kind: EngineSettings,
    rows: list[RecordedRequest],
    distance: Callable[[EngineSettings], float],
    note: _Note,
) -> EngineSettings:
    """A cache shows its size by its hits, or else by the waits when it is full."""

    def sized(tokens: int) -> EngineSettings:
        longest = max(row.input_length + row.output_length for row in rows) + kind.block_size
        return replace(kind, kv_capacity_tokens=max(tokens, longest))

    tokens, or_more = fit_capacity(rows)
    full = peak_tokens(rows)
    tokens = max(tokens, full, kind.kv_capacity_tokens if or_more else 0)
    if (off := distance(sized(tokens))) > _VERY_CLOSE and distance(sized(full)) < math.sqrt(off):
        note(f"The waits are those of a cache of about {full:,} tokens.")
        return sized(full)
    note(
        f"The trace does not show the size of a cache, so {tokens:,} tokens are assumed. "
        "Give the real size with --kv-capacity-tokens."
        if or_more
        else f"The hits are those of a cache of about {tokens:,} tokens."
    )
    return sized(tokens)


def _describe(fit: EngineFit) -> list[str]:
    costs, most = fit.costs, fit.limits.requests
    first = (
        ". None was streamed, so first tokens are inferred"
        if math.isnan(fit.first_token_error)
        else f", and its TTFT by {fit.first_token_error:.0%}"
    )
    return [
        f"The engine is fitted to {fit.requests} requests. "
        f"The median request's E2E is off by {fit.total_error:.0%}{first}.",
        f"  Step: {costs.step_secs * 1e3:,.1f} ms",
        f"  Decoding: {costs.decoder_secs * 1e3:,.2f} ms a request, "
        f"and {costs.context_token_secs * 1e9:,.0f} ns a token of its context",
        f"  Prefill: {costs.prefill_token_secs * 1e6:,.0f} µs a token, "
        f"and {costs.attention_pair_secs * 1e9:,.2f} ns a pair of tokens",
        f"  Overhead: {costs.overhead_secs * 1e3:,.0f} ms a request",
        f"  Batches: {f'limited to {most} requests' if most else 'no limit seen'}",
    ]


def _ratios(real: list[Result], simulated: list[Result], target: LatencyTarget) -> dict[str, float]:
    if target.reached(simulated) == math.inf:
        return {target.name: math.inf}
    ratios = {"mean E2E": summarise(simulated).mean_total / summarise(real).mean_total}
    if not math.isnan(reached := target.reached(real)):
        ratios[target.name] = target.reached(simulated) / reached
    return ratios


def _farthest(ratios: dict[str, float]) -> float:
    return max(max(ratio, 1 / ratio) for ratio in ratios.values())


def _closeness(ratios: dict[str, float]) -> str:
    if _farthest(ratios) == math.inf:
        return "The fit is poor: on the fleet that was recorded, too many simulated requests fail."
    shown = ", and the ".join(f"{name} is {ratio:.2f} times" for name, ratio in ratios.items())
    close = _farthest(ratios) <= _CLOSE
    verdict = "The fit is close" if close else "The fit is poor, so take the answer as rough"
    return f"{verdict}: on the fleet that was recorded, the simulated {shown} the real one."


def _cells(results: list[Result], target: LatencyTarget) -> list[str]:
    _, median, _, *rest = summarise(results).cells()
    return [seconds(target.reached(results)), median, *rest]


def _answer(fewest: int | None, runs: dict[int, list[Result]], target: LatencyTarget) -> str:
    wanted = f"a {target.name} of {target.secs:g} s"
    if fewest:
        return f"Fewest workers for {wanted}: {fewest}."
    best = min(map(target.reached, runs.values()))
    if best == math.inf:
        errors = sorted({result.error for result in runs[max(runs)] if result.error})
        return f"No number of workers gives {wanted}. Too many requests fail: {', '.join(errors)}."
    return f"No number of workers gives {wanted}. More stop helping at about {seconds(best)} s."


def _counted(workers: int) -> str:
    return f"{workers} worker{'s' * (workers > 1)}"
