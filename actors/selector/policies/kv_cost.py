"""Dynamo's cost, in blocks: the prefill that a target would owe, plus the KV it would keep."""

import math
from dataclasses import dataclass
from typing import Annotated

import msgspec
import numpy as np
from msgspec.structs import asdict

from actors.selector.policies.active_blocks import ActiveBlocks, Run, repeated_tokens
from actors.selector.policies.sequences import surplus_sequences
from actors.selector.policy import (
    Booking,
    Candidates,
    Column,
    Input,
    PerTarget,
    Picker,
    Policy,
    PolicyType,
    Progress,
    Request,
    Scorer,
    Settings,
    about,
    sample,
)
from messages.config import Fraction, NonNegative
from messages.routing import DECODE_BLOCKS, DEFAULT_BLOCK_SIZE, Prompt

_SEQUENCE_TOKENS = 1024  # that a further sequence is taken to keep, however short its prompt


class KvCostSettings(Settings, frozen=True, kw_only=True):
    router_kv_overlap_score_credit: Annotated[
        NonNegative, about("Credit for a block on the device.")
    ] = 1
    router_kv_overlap_score_credit_decay: Annotated[
        NonNegative, about("Shrinks that credit where more prefill is owed.")
    ] = 0
    router_host_cache_hit_weight: Annotated[Fraction, about("Credit for a block in RAM.")] = 0.75
    router_disk_cache_hit_weight: Annotated[Fraction, about("Credit for a block on disk.")] = 0.25
    shared_cache_multiplier: Annotated[
        NonNegative, about("Credit for a block in a shared store.")
    ] = 0.5
    router_prefill_load_scale: Annotated[NonNegative, about("Cost of a block to prefill.")] = 1
    router_decode_active_request_weight: Annotated[
        NonNegative, about("Cost of a running sequence, in blocks.")
    ] = 0
    router_temperature: Annotated[NonNegative, about("Randomness of the choice.")] = 0
    router_track_prefill_tokens: Annotated[bool, about("Count prefill in the cost.")] = True
    router_assume_kv_reuse: Annotated[
        bool, about("Count once the blocks that running requests share.")
    ] = True
    router_track_output_blocks: Annotated[bool, about("Count generated blocks too.")] = False


@dataclass(slots=True)
class _ActivePrompt:
    target: int
    last: Run
    prompt_tokens: int
    block_size: int
    expected_tokens: int | None
    growth: float = 0.0  # its output, less what has decayed


class BlockCost(Scorer):
    """Keeps only corrections to `active_tokens`, so bookings that it never heard of still count."""

    inputs = Input.CACHE | Input.LOAD

    def __init__(self, settings: KvCostSettings) -> None:
        self._settings = settings
        self._targets = PerTarget(lambda target: _code(target.worker.id, target.rank), np.int64)
        self._blocks = ActiveBlocks()
        self._running: dict[int, _ActivePrompt] = {}
        self._corrections: dict[int, float] = {}  # tokens, by target

    def score(self, request: Request, candidates: Candidates) -> dict[str, Column]:
        settings, tokens = _for_request(self._settings, request), request.prompt.tokens
        # One unit for all, or a worker with larger blocks would look cheaper.
        block = candidates.block_size.max() or DEFAULT_BLOCK_SIZE
        terms = {}
        if candidates.leg.prefills and settings.router_track_prefill_tokens:
            owed = candidates.prefill_tokens + tokens - _credit(settings, tokens, candidates)
            terms["prefill_blocks"] = owed.clip(0) * (settings.router_prefill_load_scale / block)
        if candidates.leg.role != "prefill":
            targets = self._targets(candidates)
            active = candidates.active_tokens + _column(self._corrections, targets)
            shared = _column(self._blocks.shared(self._keys(request.prompt)[0]), targets)
            terms[DECODE_BLOCKS] = (active.clip(0) + (tokens - shared).clip(0)) / block
            if (surplus := surplus_sequences(candidates)) is not None:
                terms["sequences"] = surplus * (_SEQUENCE_TOKENS / block)
        terms["requests"] = candidates.running * settings.router_decode_active_request_weight
        return terms

    def booked(self, request: Request, booking: Booking) -> None:
        target = _code(booking.worker.id, booking.rank)
        last = self._blocks.add(target, *self._keys(request.prompt))
        block_size = booking.worker.facts.block_size or DEFAULT_BLOCK_SIZE
        self._running[booking.attempt] = _ActivePrompt(
            target, last, request.prompt.tokens, block_size, request.expected_output_tokens
        )
        self._correct(target, -repeated_tokens(target, last))

    def progressed(self, progress: Progress) -> None:
        running = self._running[progress.attempt]
        prompt, size = running.prompt_tokens, running.block_size
        generated, weight = progress.output_tokens, progress.decay
        if weight is None:
            weight = max(0.0, 1 - generated / (running.expected_tokens or math.inf))
        output = (math.ceil((prompt + generated) / size) - math.ceil(prompt / size)) * size
        own = max(0.0, prompt - repeated_tokens(running.target, running.last))
        growth = (own + output) * weight - own
        self._correct(running.target, growth - running.growth)
        running.growth = growth

    def released(self, attempt: int) -> None:
        running = self._running.pop(attempt)
        target = running.target
        self._correct(target, repeated_tokens(target, running.last) - running.growth)
        self._blocks.remove(target, running.last)

    def _correct(self, target: int, tokens: float) -> None:
        tokens += self._corrections.pop(target, 0.0)
        if abs(tokens) > 1e-3:  # less is rounding error
            self._corrections[target] = tokens

    def _keys(self, prompt: Prompt) -> tuple[list[int], float]:
        if not self._settings.router_assume_kv_reuse:
            return [], 0
        if prompt.chains:
            return prompt.chains[min(prompt.chains)], min(prompt.chains)
        return prompt.rough, prompt.tokens_per_rough_block


class Tempered(Picker):
    def __init__(self, settings: KvCostSettings) -> None:
        self._settings = settings

    def pick(self, request: Request, candidates: Candidates, cost: Column) -> int:
        return sample(candidates, cost, _for_request(self._settings, request).router_temperature)


def _for_request(settings: KvCostSettings, request: Request) -> KvCostSettings:
    if not request.overrides:
        return settings
    return msgspec.convert(asdict(settings) | request.overrides, KvCostSettings)


def _credit(settings: KvCostSettings, tokens: int, candidates: Candidates) -> Column:
    device, owed = candidates.cached, candidates.prefill_tokens
    credit = device * settings.router_kv_overlap_score_credit
    if decay := settings.router_kv_overlap_score_credit_decay:
        credit /= 1 + decay * (owed - owed.min()) / max(tokens, 1)
    if candidates.tiered:
        host = candidates.cached_with_host
        credit += (host - device) * settings.router_host_cache_hit_weight
        credit += (candidates.cached_with_disk - host) * settings.router_disk_cache_hit_weight
        credit += candidates.shared_beyond_device * settings.shared_cache_multiplier
    return credit


def _code(worker_id: int, rank: int) -> int:
    return worker_id << 16 | rank


def _column(by_target: dict[int, float], targets: np.ndarray) -> Column:
    if not by_target:
        return np.zeros(len(targets))
    return np.array([by_target.get(target, 0.0) for target in targets.tolist()])


def _build(settings: KvCostSettings) -> Policy:
    return Policy(
        scorers=(BlockCost(settings),),
        picker=Tempered(settings),
        tracks_output=settings.router_track_output_blocks,
    )


POLICY = PolicyType(KvCostSettings, _build)
