"""Loads the configured tokenizers, and compares their tokens with an engine's."""

import trio

from actors.probe import ProbeFailed
from messages.config import Config
from router.commands.checks.findings import Finding, Findings
from router.engines import engine_tokens
from router.engines.client import Declined, EngineClient
from router.prompts.local import LocalTokenizer
from router.prompts.samples import SAMPLES, difference, reason

Tokenizers = dict[str, LocalTokenizer]  # by model

_LOAD_SECS = 120.0


async def load_tokenizers(config: Config, findings: list[Finding]) -> Tokenizers:
    loaded = {}
    for model, settings in config.models.items():
        found = Findings(f"model {model}", findings)
        if settings.tokenizer is None:
            continue
        try:
            with trio.fail_after(_LOAD_SECS):
                loaded[model] = local = await trio.to_thread.run_sync(
                    LocalTokenizer,
                    settings.tokenizer,
                    settings.chat_template,
                    abandon_on_cancel=True,
                )
        except Exception as error:  # the libraries raise all kinds
            found.error(
                "tokenizer",
                f"{settings.tokenizer} does not load: {reason(error)}",
                "Correct tokenizer and chat_template, or remove both to use /tokenize.",
            )
        else:
            template = "with a chat template" if local.has_template else "chats go to /tokenize"
            found.ok("tokenizer", f"{settings.tokenizer} is loaded; {template}.")
    return loaded


async def check_tokens(
    api: EngineClient, framework: str, model: str, local: LocalTokenizer | None, found: Findings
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
                found.error("tokens", detail, "Set the model's tokenizer.")
            return False
        if ours and (differs := difference(ours, framework, sample, theirs)):
            setting = "tokenizer" if "prompt" in sample else "chat_template"
            found.error(
                "tokens",
                f"{model}: the {setting} disagrees with the engine on {name}: {differs}.",
                f"Set the model's {setting} to the engine's, or remove tokenizer and "
                "chat_template to use /tokenize.",
            )
            return False
        if ours or not local:
            agreed.append(name)
    if agreed:
        verdict = "the tokenizer agrees with the engine on" if local else "/tokenize takes"
        found.ok("tokens", f"{model}: {verdict} {', '.join(agreed)}.")
    else:
        found.warning("tokens", f"{model}: /tokenize declined every sample.")
    return bool(agreed)
