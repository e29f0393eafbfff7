"""Loads the configured tokenizers, and compares their tokens with an engine's."""

from actors.findings import Cause
from actors.probe import ProbeFailed
from messages.config import Config
from messages.findings import Finding
from router.commands.checks.report import CheckReport
from router.engines import engine_tokens
from router.engines.client import Declined, EngineClient
from router.prompts.exact.local import LocalTokenizer
from router.prompts.exact.samples import SAMPLES, difference, reason
from router.prompts.exact.tokenizers import load_tokenizer

Tokenizers = dict[str, LocalTokenizer]  # by model


async def load_tokenizers(config: Config, findings: list[Finding]) -> Tokenizers:
    loaded = {}
    for model, settings in config.models.items():
        found = CheckReport(f"model {model}", findings)
        if settings.tokenizer is None:
            continue
        try:
            loaded[model] = local = await load_tokenizer(settings.tokenizer, settings.chat_template)
        except Exception as error:  # the libraries raise all kinds
            detail = f"{settings.tokenizer} does not load: {reason(error)}"
            found.error("tokenizer", Cause.tokenizer(detail))
        else:
            template = "with a chat template" if local.has_template else "chats go to /tokenize"
            found.ok("tokenizer", f"{settings.tokenizer} is loaded; {template}.")
    return loaded


async def check_tokens(
    api: EngineClient, framework: str, model: str, local: LocalTokenizer | None, found: CheckReport
) -> bool:
    """Whether the router can make this engine's tokens."""
    agreed: list[str] = []
    for name, sample in SAMPLES.items():
        ours = local if local and (local.has_template or "prompt" in sample) else None
        try:
            theirs = await engine_tokens(api, framework, {"model": model, **sample})
        except Declined:
            continue  # as for a model that takes no tools, or no chats
        except ProbeFailed as failure:
            if ours:
                found.warning("tokens", f"{model}: {name} cannot be compared: {failure}")
            else:
                detail = f"{model}: without tokens for {name}, the feed is not used: {failure}"
                found.error("tokens", Cause.no_tokens(detail))
            return False
        if ours and (differs := difference(ours, framework, sample, theirs)):
            setting = "tokenizer" if "prompt" in sample else "chat_template"
            detail = f"{model}: the {setting} disagrees with the engine on {name}: {differs}."
            found.error("tokens", Cause.template_mismatch(detail))
            return False
        if ours or not local:
            agreed.append(name)
    if agreed:
        agrees = "the tokenizer agrees with the engine on" if local else "/tokenize takes"
        found.ok("tokens", f"{model}: {agrees} {', '.join(agreed)}.")
    else:
        found.warning("tokens", f"{model}: /tokenize declined every sample.")
    return bool(agreed)
