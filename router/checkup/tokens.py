"""Loads the configured tokenizers, and compares their tokens with an engine's."""

from typing import Any

import trio

from actors.blockkeys import TOKEN_BYTES
from actors.probe import ProbeFailed
from messages.config import Config
from router.checkup.findings import Finding, Findings
from router.engines import engine_tokens
from router.engines.api import Declined, EngineApi
from router.prompts.local import LocalTokenizer

Tokenizers = dict[str, LocalTokenizer]  # by model

_LOAD_SECS = 120.0
_TEXT = "A naïve router sends 12,345 prompts\n\tto  東京, and doesn't look back."
_USER = {"role": "user", "content": _TEXT}
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
_FUNCTION = {"name": "weather", "description": "Today's weather.", "parameters": _PARAMETERS}
_SAMPLES: dict[str, dict[str, Any]] = {
    "plain text": {"prompt": _TEXT, "add_special_tokens": True},
    "a chat": {"messages": [_USER, {"role": "assistant", "content": "Go on."}, _USER]},
    "a system prompt": {"messages": [{"role": "system", "content": "Be brief."}, _USER]},
    "tools": {"messages": [_USER], "tools": [{"type": "function", "function": _FUNCTION}]},
}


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
                f"{settings.tokenizer} does not load: {_reason(error)}",
                "Correct tokenizer and chat_template, or remove both to use /tokenize.",
            )
        else:
            template = "with a chat template" if local.has_template else "chats go to /tokenize"
            found.ok("tokenizer", f"{settings.tokenizer} is loaded; {template}.")
    return loaded


async def check_tokens(
    api: EngineApi, framework: str, model: str, local: LocalTokenizer | None, found: Findings
) -> None:
    agreed: list[str] = []
    for name, sample in _SAMPLES.items():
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
            return
        if ours and (difference := _difference(ours, framework, sample, theirs)):
            setting = "tokenizer" if "prompt" in sample else "chat_template"
            found.error(
                "tokens",
                f"{model}: the {setting} disagrees with the engine on {name}: {difference}.",
                f"Set the model's {setting} to the engine's, or remove tokenizer and "
                "chat_template to use /tokenize.",
            )
            return
        if ours or not local:
            agreed.append(name)
    if agreed:
        verdict = "the tokenizer agrees with the engine on" if local else "/tokenize takes"
        found.ok("tokens", f"{model}: {verdict} {', '.join(agreed)}.")
    else:
        found.warning("tokens", f"{model}: /tokenize declined every sample.")


def _difference(
    local: LocalTokenizer, framework: str, sample: dict[str, Any], theirs: bytes
) -> str | None:
    try:
        text = sample.get("prompt") or local.render(sample, framework)
        ours = local.encode(text, add_special_tokens="prompt" in sample)
    except Exception as error:  # a template can raise anything
        return f"it fails here ({_reason(error)})"
    if ours == theirs:
        return None
    unequal = (i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b)
    alike = next(unequal, min(len(ours), len(theirs)))
    here, there, alike = (size // TOKEN_BYTES for size in (len(ours), len(theirs), alike))
    return f"{here} tokens here and {there} there, the first {alike} alike"


def _reason(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
