"""A replay's flags, and the engines, requests and configurations that they ask for."""

import argparse
import os
import sys
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from actors.selector import check_policies
from messages.config import (
    Config,
    Count,
    CountOrZero,
    Name,
    NonNegative,
    Positive,
    Secret,
    Settings,
    about,
)
from router.config.convert import ConfigError, nearest
from router.config.loader import load_config
from router.sim.hardware import HARDWARE
from router.sim.replay.sizing import MOST_WORKERS
from router.sim.replay.trace import (
    TimeUnit,
    TraceRow,
    describe_pace,
    is_brief_flood,
    is_dated_in_seconds,
    read_trace,
)
from router.sim.replay.trace_file import format_of
from router.sim.replay.workloads import WORKLOADS, generate
from router.sim.settings import EngineSettings

_GENERATED_REQUESTS = 2000
_ENGINE = EngineSettings()
_Factor = Annotated[float, Meta(ge=0.001, le=1000)]
_VIRTUAL_ONLY = (
    "policies",
    "hardware",
    "target_ttft",
    "config",
    "cache_wait_secs",
    "block_size",
    "kv_capacity_tokens",
    "host_capacity_tokens",
    "p2p_tokens_per_sec",
    "attention_cost",
    "decode_cost",
)
_OPEN_LOOP_ONLY = ("workload", "requests", "skip", "timestamp_unit", "target_ttft")
_AGENTS_ONLY = ("run_secs", "warmup_secs", "session_header")


class ReplaySettings(Settings, frozen=True, kw_only=True):
    trace: Annotated[
        Name | None, about("A file of requests or sessions, in place of a workload.")
    ] = None
    workload: Annotated[Name, about(f"One of {', '.join(WORKLOADS)}.")] = "conversations"
    requests: Annotated[
        Annotated[int, Meta(gt=0, le=1_000_000)] | None,
        about(f"How many to send; else the whole trace, or {_GENERATED_REQUESTS} generated."),
    ] = None
    recorded_model: Annotated[
        Name | None, about("Whose requests to take, from a recorded trace of several models.")
    ] = None
    skip: Annotated[CountOrZero, about("Rows to skip at the start of the trace.")] = 0
    timestamp_unit: Annotated[
        TimeUnit | None, about("The unit of the trace's timestamps; else ms, or s for Alibaba's.")
    ] = None
    speedup: Annotated[
        _Factor, about("How many times faster requests arrive, or agents' time passes.")
    ] = 1
    prompts: Annotated[
        Literal["tokens", "text"], about("Token ids, with KV events; or text, without.")
    ] = "tokens"
    stream: Annotated[bool | None, about("Stream the answers; else as the workload does.")] = None
    seed: Annotated[CountOrZero, about("For the workload and for random choices.")] = 0
    report: Annotated[Name, about("Where to write the HTML report.")] = "replay.html"

    target_ttft: Annotated[
        Positive | None, about("Find the fewest workers that give first tokens in these seconds.")
    ] = None
    percentile: Annotated[
        Annotated[float, Meta(gt=1, le=100)], about("The percentile that must meet that target.")
    ] = 95

    agents: Annotated[
        tuple[Annotated[int, Meta(gt=0, le=10_000)], ...],
        about("Replay sessions in a closed loop, once with each of these numbers of agents."),
    ] = ()
    run_secs: Annotated[Positive, about("How long the agents run.")] = 1500
    warmup_secs: Annotated[NonNegative, about("Turns that end before this are not counted.")] = 400

    policies: Annotated[
        tuple[Name, ...],
        about("Compare these; else fastest, cache_aware, kv_cost, least_load and round_robin."),
    ] = ()
    config: Annotated[Name | None, about("A TOML file whose routing settings apply.")] = None
    cache_wait_secs: Annotated[
        NonNegative | None, about("The longest that a cold prompt is held; overrides that file.")
    ] = None
    workers: Annotated[
        Annotated[int, Meta(gt=0, le=MOST_WORKERS)],
        about("Simulated engines. To size a fleet, those that served the recording."),
    ] = 8
    hardware: Annotated[Name, about(f"One of {', '.join(HARDWARE)}.")] = "reference"
    engine_speeds: Annotated[
        tuple[_Factor, ...], about("The engines' speeds, in turn; the hardware's own is 1.")
    ] = ()
    block_size: Annotated[Count, about("Tokens in a KV block.")] = _ENGINE.block_size
    kv_capacity_tokens: Annotated[
        Count | None, about("The tokens in each engine's KV cache; else the hardware's.")
    ] = None
    host_capacity_tokens: Annotated[
        CountOrZero, about("The tokens in each engine's host tier.")
    ] = 0
    p2p_tokens_per_sec: Annotated[
        Annotated[float, Meta(ge=1, le=1e12)] | None,
        about("Turns on transfer hints; the engines copy from each other at this rate."),
    ] = None
    attention_cost: Annotated[_Factor, about("Scales the cost of attention in their prefill.")] = 1
    decode_cost: Annotated[_Factor, about("Scales the cost of their decoding steps.")] = 1

    url: Annotated[Name | None, about("Drive this router in real time instead.")] = None
    model: Annotated[Name | None, about("The model to ask for; else the first it lists.")] = None
    api_key: Annotated[Secret | None, about("The key to present to that router.")] = None
    session_header: Annotated[Name | None, about("A header for each agent's session id.")] = None


def check(settings: ReplaySettings, given: set[str]) -> None:
    if settings.workload not in WORKLOADS:
        raise ConfigError("workload", "unknown name" + nearest(settings.workload, WORKLOADS))
    if settings.hardware not in HARDWARE:
        raise ConfigError("hardware", f"must be one of {', '.join(HARDWARE)}")
    unused = dict.fromkeys(_VIRTUAL_ONLY, "has no effect with --url")
    if not settings.url:
        unused = dict.fromkeys(("model", "api_key", "session_header"), "needs --url")
    if settings.trace:
        unused["workload"] = "cannot go with --trace"
    else:
        unused |= dict.fromkeys(("skip", "timestamp_unit", "recorded_model"), "needs --trace")
    if not settings.url and not (settings.host_capacity_tokens and settings.prompts == "tokens"):
        unused["p2p_tokens_per_sec"] = "needs --host-capacity-tokens, and prompts as tokens"
    if settings.agents:
        unused |= dict.fromkeys(_OPEN_LOOP_ONLY, "cannot go with --agents")
    else:
        unused |= dict.fromkeys(_AGENTS_ONLY, "needs --agents")
    if not settings.target_ttft:
        unused["percentile"] = "needs --target-ttft"
    else:
        unused["stream"] = "cannot go with --target-ttft, which streams every answer"
        if len(settings.policies) > 1:
            unused["policies"] = "--target-ttft takes one policy"
    for name in sorted(given & unused.keys()):
        raise ConfigError(name, unused[name])
    if settings.warmup_secs >= settings.run_secs:
        raise ConfigError(
            "run_secs", f"must be over --warmup-secs, which is {settings.warmup_secs:g}"
        )
    report = Path(settings.report)
    if report.is_dir() or not os.access(report if report.exists() else report.parent, os.W_OK):
        raise ConfigError("report", f"cannot write {report}")
    trace = settings.trace
    if trace and Path(trace).exists() and report.exists() and report.samefile(trace):
        raise ConfigError("report", "would overwrite the trace")


def engine(settings: ReplaySettings) -> EngineSettings:
    hardware = HARDWARE[settings.hardware]
    return replace(
        hardware,
        block_size=settings.block_size,
        kv_capacity_tokens=settings.kv_capacity_tokens or hardware.kv_capacity_tokens,
        host_capacity_tokens=settings.host_capacity_tokens,
        p2p_tokens_per_sec=settings.p2p_tokens_per_sec,
        attention_cost=settings.attention_cost,
        decode_cost=settings.decode_cost,
        events=settings.prompts == "tokens",
        tokens_per_chunk=16,  # only a policy that tracks output hears of them
    )


def fleet(settings: ReplaySettings, kind: EngineSettings, workers: int) -> list[EngineSettings]:
    return [replace(kind, speed=speed) for speed in _speeds(settings, workers)]


def _speeds(settings: ReplaySettings, workers: int) -> Iterator[float]:
    speeds = settings.engine_speeds or WORKLOADS[settings.workload].engine_speeds
    return islice(cycle(speeds), workers)


def requests(settings: ReplaySettings) -> list[TraceRow]:
    if not settings.trace:
        count, speed = settings.requests, sum(_speeds(settings, settings.workers))
        workload = WORKLOADS[settings.workload]
        return generate(workload, count or _GENERATED_REQUESTS, speed, settings.seed)
    path, unit = Path(settings.trace), settings.timestamp_unit
    if unit and format_of(path) == "azure":
        raise ConfigError("--timestamp-unit", "has no effect on a CSV file, whose times are dates")
    rows = read_trace(path, settings.skip, settings.requests, settings.recorded_model, unit)
    if not unit and is_dated_in_seconds(rows):
        reason = "the timestamps look like seconds since 1970; say whether they are s or ms"
        raise ConfigError("--timestamp-unit", reason)
    print(describe_pace(rows), flush=True)
    if not unit and format_of(path) == "mooncake" and is_brief_flood(rows):
        print(
            "warning: the timestamps were read as milliseconds, but look like seconds; "
            "say which they are with --timestamp-unit s or --timestamp-unit ms",
            file=sys.stderr,
        )
    return rows


def configs(settings: ReplaySettings, compared: tuple[str, ...]) -> list[Config]:
    """One for each policy: those of the flag, or else `compared`, or else the file's."""
    path = Path(settings.config) if settings.config else None
    base = load_config(argparse.Namespace(config=path, prefill=[], decode=[], model_alias=[]))
    if settings.cache_wait_secs is not None:
        base = replace(base, cache_wait_secs=settings.cache_wait_secs)
    if settings.p2p_tokens_per_sec:
        base = replace(base, p2p_tokens_per_sec=settings.p2p_tokens_per_sec)
    names = settings.policies or compared or (base.policy,)
    each = [replace(base, policy=name, models={}) for name in names]
    try:
        for config in each:
            check_policies(config)
    except ValueError as error:
        raise ConfigError("", str(error)) from None
    return each
