"""What is checked otherwise, or only, for a gRPC worker. Import it once the worker has answered."""

import random
import secrets
from contextlib import closing

from actors.blockkeys import pack_tokens
from actors.findings import Cause
from messages.config import ModelSettings, WorkerSpec
from messages.fleet import WorkerFacts
from router.commands.checks.report import CheckReport
from router.commands.checks.trial import ANSWER_SECS, Trial, trial_length
from router.grpc.replies import describe_format
from router.grpc.services import service_for
from router.grpc.services.questions import GrpcClient
from router.grpc.services.sampling import Generation
from router.grpc.services.tokenizer_files import fetch_archive
from router.http.client import HttpClient
from router.prompts.exact.local import LocalTokenizer
from router.prompts.exact.samples import SAMPLES, difference, reason
from router.prompts.exact.tokenizers import unpack_tokenizer


async def run_trial(client: HttpClient, spec: WorkerSpec, facts: WorkerFacts, rank: int) -> Trial:
    service, cached = service_for(facts.framework), None
    tokens = pack_tokens(random.randrange(32, 127) for _ in range(trial_length(facts)))
    asked = Generation({"max_tokens": 1}, rank=rank if facts.ranks > 1 else None)
    with closing(GrpcClient(client, spec, ANSWER_SECS)) as asking:
        for _ in range(2):
            request = service.generate(f"check-{secrets.token_hex(8)}", asked, {}, 0)
            method = service.method("Generate")
            async with asking.replies(method, service.prompt(tokens) + request) as replies:
                async for reply in replies:
                    cached = service.messages.GenerateResponse.FromString(
                        reply
                    ).complete.cached_tokens
    return Trial(rank, "", cached, tokens)


async def check_tokenizer(
    client: HttpClient,
    spec: WorkerSpec,
    framework: str,
    model: str,
    settings: ModelSettings,
    configured: LocalTokenizer | None,
    found: CheckReport,
    engine_parser: str | None,
) -> LocalTokenizer | None:
    """Gives the one that the worker's chats would be tokenized with."""
    try:
        own = await unpack_tokenizer(
            await fetch_archive(client, spec, framework), settings.chat_template
        )
    except Exception as error:  # the libraries raise all kinds
        if not configured:
            detail = f"{model}: the worker gives no tokenizer that loads: {reason(error)}"
            found.error("tokens", Cause.no_tokens(detail))
            return None
        found.ok("tokens", f"{model}: the configured tokenizer is used; the worker gives none.")
        local = configured
    else:
        local = configured or own
        if configured and (differs := _text_difference(configured, own, framework)):
            detail = f"{model}: the tokenizer disagrees with the worker's own: {differs}."
            found.error("tokens", Cause.tokenizer_differs(detail))
        else:
            which = "the tokenizer agrees with" if configured else "the router will use"
            found.ok("tokens", f"{model}: {which} the worker's own tokenizer.")
    if not local.has_template:
        found.warning("outputs", Cause.no_chat_template(f"{model} has no chat template."))
        return None
    template = local.template_for({"tools": True}).traits.source
    parses, how = describe_format(template, settings, engine_parser)
    found.add("ok" if parses else "warning", "outputs", f"{model}: {how}")
    return local


def _text_difference(ours: LocalTokenizer, theirs: LocalTokenizer, framework: str) -> str | None:
    for sample in SAMPLES.values():
        if "prompt" in sample:
            return difference(ours, framework, sample, theirs.encode(sample["prompt"], True))
    return None
