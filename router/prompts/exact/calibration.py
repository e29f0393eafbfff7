"""Asks a model's workers, off the request path, what is needed to make their tokens.

That is their template's traits, and whether a local tokenizer agrees with them.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import structlog
import trio
from cachetools import FIFOCache

from actors.probe import ProbeFailed
from actors.runtime.mailbox import Mailbox
from messages.fleet import Worker
from router.engines import engine_for, engine_tokens
from router.engines.chat_format import Json, Traits
from router.engines.client import Declined, EngineClient
from router.http.client import HttpClient
from router.process.threads import in_thread
from router.prompts.exact.samples import SAMPLES, difference
from router.prompts.exact.traits import EFFORT_TRIALS, SYSTEM_TRIALS, traits_from

if TYPE_CHECKING:
    from router.prompts.exact.local import LocalTokenizer

_ASK_SECS = 5.0
_RETRY_SECS = 30.0
_LASTS_SECS = 600.0
_WORKERS_ASKED = 3  # so that one odd worker does not speak for all
_MODELS_AT_ONCE = 4
_MAX_MODELS = 1024

log = structlog.get_logger()


@dataclass
class Calibration:
    model: str
    framework: str
    local: "LocalTokenizer | None"
    traits: Traits = field(default_factory=Traits)  # of the workers' template
    disagreement: str | None = None  # between `local` and every worker that was asked
    due: float = -math.inf


class Calibrator:
    def __init__(self, client: HttpClient) -> None:
        self._client = client
        self._known = FIFOCache[tuple[str, str], Calibration](_MAX_MODELS)  # by model, framework
        self._wanted = Mailbox[tuple[Calibration, Sequence[Worker]]](_MAX_MODELS)

    def get(self, model: str, framework: str, local: "LocalTokenizer | None") -> Calibration:
        known = self._known.get((model, framework))
        if known is None or known.local is not local:
            known = self._known[model, framework] = Calibration(model, framework, local)
        return known

    def refresh(self, known: Calibration, workers: Sequence[Worker]) -> None:
        """Soon, if it is due."""
        if workers and trio.current_time() >= known.due:
            known.due = trio.current_time() + _RETRY_SECS
            self._wanted.offer((known, workers[:_WORKERS_ASKED]))

    def disputed(self) -> list[Calibration]:
        return [known for known in self._known.values() if known.disagreement]

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            for _ in range(_MODELS_AT_ONCE):
                nursery.start_soon(self._work)

    async def _work(self) -> None:
        while True:
            await self._calibrate(*await self._wanted.receive())

    async def _calibrate(self, known: Calibration, workers: Sequence[Worker]) -> None:
        answers = []
        for worker in workers:
            client = EngineClient(self._client, worker.spec, _ASK_SECS)
            with suppress(ProbeFailed):
                found = await _disagreement(client, known)
                if found or not (known.local and known.local.has_template):
                    known.traits = await ask_traits(client, known.framework, known.model)
                answers.append(found)
                if not found:
                    break
        if answers:
            if answers[-1] and not known.disagreement:
                log.warning("tokenizer set aside", model=known.model, cause=answers[-1])
            known.disagreement, known.due = answers[-1], trio.current_time() + _LASTS_SECS


async def ask_traits(client: EngineClient, framework: str, model: str) -> Traits:
    request = engine_for(framework).chat_format.tokenize_request
    trials = (SYSTEM_TRIALS | EFFORT_TRIALS).items()
    return traits_from(
        {name: await _ask(client, framework, model, request(t)) for name, t in trials}
    )


async def _disagreement(client: EngineClient, known: Calibration) -> str | None:
    local, framework = known.local, known.framework
    for name, sample in SAMPLES.items():
        # A template that the operator chose is kept: workers show a template_mismatch if it errs.
        if local and (local.has_own_template or "prompt" in sample):
            theirs = await _ask(client, framework, known.model, sample)
            if theirs and (
                found := await in_thread(
                    difference, local, framework, sample, theirs, abandon_on_cancel=True
                )
            ):
                return f"it disagrees with the engine on {name}: {found}"
    return None


async def _ask(client: EngineClient, framework: str, model: str, request: Json) -> bytes | None:
    try:
        return await engine_tokens(client, framework, {"model": model, **request})
    except Declined:
        return None
