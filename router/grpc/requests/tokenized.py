"""Reduces a request to what a gRPC worker needs: tokens, sampling, and the shape of its reply.

Whatever is not known to be carried is refused, so that nothing is dropped in silence.
"""

import json
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

from actors.blockkeys import TOKEN_BYTES, pack_tokens
from messages.config import ModelSettings
from router.engines import engine_for
from router.engines.chat_format import Json, UnknownShape
from router.engines.client import as_tables
from router.grpc.replies import REASONING_PARSERS, TOOL_PARSERS, parser_for
from router.grpc.replies.forced import NamedCall, RequiredCalls, arguments_schema, calls_schema
from router.grpc.replies.reply import ReplyShape
from router.grpc.replies.vocabulary import CONTEXT_TOKENS
from router.grpc.services import service_for
from router.grpc.services.pool import GrpcPool
from router.grpc.services.sampling import SAMPLING_FIELDS, Constraint, Sampling, sampling_in
from router.http.wire import RefusalError
from router.process.threads import TooMuchWork
from router.prompts.media.blobs import abridged
from router.prompts.turn_cache import Recall
from router.prompts.turns import with_turns_decoded

if TYPE_CHECKING:
    from router.prompts.exact.local import LocalTokenizer

Kind = Literal["chat", "completion", "embedding"]

KINDS: dict[str, Kind] = {
    "/v1/chat/completions": "chat",
    "/v1/completions": "completion",
    "/v1/embeddings": "embedding",
}
_MAX_BODY_BYTES = 16 * 2**20  # some four million tokens
_MAX_SEQUENCES = {"chat": 128, "completion": 256, "embedding": 2048}
_MAX_CONSTRAINT_CHARACTERS = 4 * 2**20  # over all of a batch's calls, since each carries a copy

_LABELS = (  # they change no answer, and engines pass over them too
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "request_id"),
    *("prompt_cache_key", "prompt_cache_retention", "add_special_tokens"),
)
_GENERATING = (
    *(*_LABELS, *SAMPLING_FIELDS, "n", "stream", "stream_options", "logprobs"),
    *("response_format", "structured_outputs", "regex", "ebnf"),
)
_CARRIED = {
    "chat": frozenset(_GENERATING).union(
        ("messages", "tools", "tool_choice", "parallel_tool_calls", "top_logprobs", "documents"),
        ("reasoning_effort", "chat_template_kwargs"),
        ("add_generation_prompt", "continue_final_message"),
    ),
    "completion": frozenset({*_GENERATING, "prompt"}),
    "embedding": frozenset({*_LABELS, "input", "encoding_format"}),
}
_WITHOUT_EFFECT = {  # the values that clients send for "off"
    **dict.fromkeys(("echo", "use_beam_search", "return_token_ids"), False),
    **dict.fromkeys(("include_reasoning", "separate_reasoning", "stream_reasoning"), True),
    "best_of": 1,
    "length_penalty": 1,
    "priority": 0,
    "suffix": "",
    "modalities": ["text"],
    "spaces_between_special_tokens": True,
}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_STRUCTURED = ("json", "json_object", "regex", "choice", "grammar", "structural_tag")
_Text = Annotated[str, Meta(min_length=1)]
_STRUCTURED_TYPES = {  # the others are text
    "json": _Text | Json,
    "json_object": bool,
    "choice": Annotated[list[str], Meta(min_length=1, max_length=4096)],
}


class NotCarried(RefusalError):
    def __init__(self, what: str, remedy: str = "") -> None:
        message = f"This model has only gRPC workers, which cannot take {what}. {remedy}"
        super().__init__(400, "not_supported_over_grpc", message.rstrip())


class Tokenized(Struct, frozen=True, kw_only=True):
    prompts: list[bytes]  # each as the part of a request that holds it
    longest: int  # of them, in tokens
    sampling: Sampling  # the client's own
    constraint: Constraint | None
    shape: ReplyShape
    workers: frozenset[int] | None  # those that can take its sampling, unless all can


class _StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


_Alternatives = Annotated[int, Meta(ge=0, le=20)]


class _Options(Struct):
    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    logprobs: bool | _Alternatives | None = None
    top_logprobs: _Alternatives | None = None
    parallel_tool_calls: bool | None = None
    encoding_format: Literal["float", "base64"] | None = None
    response_format: Json | None = None
    structured_outputs: Json | None = None
    regex: str | None = None
    ebnf: str | None = None


def carried_kind(path: str, body: Json, adapter: str | None) -> Kind:
    """The quick refusals, which need no tokenizer."""
    if (kind := KINDS.get(path)) is None:
        raise NotCarried(path, f"They serve {', '.join(KINDS)}.")
    if adapter:
        raise NotCarried("an adapter")
    for name in body.keys() - _CARRIED[kind]:
        if body[name] is not None and body[name] != _WITHOUT_EFFECT.get(name):
            raise NotCarried(f"the field {name[:100]!r}")
    return kind


def tokenize(
    kind: Kind,
    body: Json,
    original: bytes,
    pool: GrpcPool,
    settings: ModelSettings | None,
    local: "LocalTokenizer",
    recall: Recall,
    root: int,
) -> tuple[Tokenized, bytes]:
    """Also gives the first prompt's packed tokens, for routing. It blocks.

    `body` is `original` as it was parsed for routing.
    """
    try:
        body = with_turns_decoded(body)
        _refuse_media(body)
        if len(original) > _MAX_BODY_BYTES:
            raise NotCarried(f"a body of over {_MAX_BODY_BYTES} bytes")
        if abridged(original) is not original:
            body = json.loads(original)
        return _tokenize(kind, body, pool, settings, local, recall, root)
    except RefusalError:
        raise
    except TooMuchWork as error:
        message = f"The prompt is too long to render and tokenize: {error}. Send less."
        raise RefusalError(400, "prompt_too_long", message) from None
    except UnknownShape:
        problem = "its messages or tools have an unknown shape"
    except KeyError as error:
        problem = f"{error} is missing"
    except Exception as error:  # a template can raise anything
        problem = str(error)[:500]
    raise RefusalError(400, "invalid_request", f"The request is not valid: {problem}")


def _tokenize(
    kind: Kind,
    body: Json,
    pool: GrpcPool,
    settings: ModelSettings | None,
    local: "LocalTokenizer",
    recall: Recall,
    root: int,
) -> tuple[Tokenized, bytes]:
    assert pool.framework
    options, sampling = msgspec.convert(body, _Options), sampling_in(body)
    constraint, n = _constraint(options), options.n or 1
    reading: Json = {}
    if kind == "chat":
        prompts = [_chat_tokens(body, pool.framework, local, recall, root)]
        logprobs = _chat_logprobs(options)
        forced, reading = _chat_reading(body, options, settings, local, prompts[0])
        constraint = forced or constraint
    else:
        given = body["input" if kind == "embedding" else "prompt"]
        prompts = _prompt_tokens(given, body, local, _MAX_SEQUENCES[kind] // n)
        logprobs = None if options.logprobs is False else options.logprobs
    if not all(prompts):
        raise ValueError("a prompt must not be empty")
    if (least := sampling.get("min_tokens", 0)) > sampling.get("max_tokens", least):
        raise ValueError("'min_tokens' is above 'max_tokens'")
    if constraint and constraint.characters > (most := _MAX_CONSTRAINT_CHARACTERS // len(prompts)):
        raise NotCarried(f"a schema or grammar of over {most} characters in this request")
    ids = [np.frombuffer(prompt, "<u4") for prompt in prompts]
    named = [*sampling.get("stop_token_ids", ()), *sampling.get("logit_bias", ())]
    if (highest := max([*named, *(int(each.max()) for each in ids)])) >= pool.vocabulary:
        raise ValueError(f"token {highest} is not in the model's vocabulary")
    usage: Any = "never"
    if options.stream_options and options.stream_options.include_usage:
        usage = "always" if options.stream_options.continuous_usage_stats else "last"
    tokenized = Tokenized(
        prompts=list(map(service_for(pool.framework).prompt, prompts)),
        longest=max(map(len, ids)),
        sampling=sampling,
        constraint=constraint,
        workers=_able(pool, sampling),
        shape=ReplyShape(
            kind=kind,
            model=body.get("model") or pool.model,
            vocabulary=local.vocabulary,
            contexts=[each[-CONTEXT_TOKENS:].tolist() for each in ids],
            n=n,
            logprobs=None if logprobs is None else int(logprobs),
            usage=usage,
            base64=options.encoding_format == "base64",
            **reading,
        ),
    )
    return tokenized, prompts[0]


def _refuse_media(body: Json) -> None:
    for message in as_tables(body.get("messages")):
        for part in as_tables(message.get("content")):
            if (kind := part.get("type")) not in _TEXT_PARTS:
                raise NotCarried(f"content of the type {str(kind)[:100]!r}")


def _able(pool: GrpcPool, sampling: Sampling) -> frozenset[int] | None:
    able = None
    for name in pool.lacking.keys() & sampling.keys():
        if not (able := (able or pool.workers) - pool.lacking[name]):
            raise NotCarried(f"the field {name!r}")
    return able


def _chat_tokens(
    body: Json, framework: str, local: "LocalTokenizer", recall: Recall, root: int
) -> bytes:
    if not (isinstance(messages := body["messages"], list) and messages):
        raise ValueError("'messages' must be a list of messages")
    if not local.has_template:
        raise NotCarried("a chat without a chat template", "Set the model's chat_template.")
    template = local.template_for(body)
    chat = engine_for(framework).chat_format.restate("chat", body, template.traits)
    return local.encode_chat(template, chat, framework, recall, root)


def _chat_logprobs(options: _Options) -> int | None:
    if options.logprobs not in (None, False, True):
        raise ValueError("a chat's 'logprobs' is true or false; the number goes in 'top_logprobs'")
    if options.top_logprobs and not options.logprobs:
        raise ValueError("'top_logprobs' needs 'logprobs' to be true")
    return (options.top_logprobs or 0) if options.logprobs else None


def _prompt_tokens(given: Any, body: Json, local: "LocalTokenizer", most: int) -> list[bytes]:
    is_batch = isinstance(given, list) and given and not isinstance(given[0], int)
    prompts = given if is_batch else [given]
    if len(prompts) > most:
        raise NotCarried(f"over {most} prompts in this request")
    if not all(isinstance(prompt, str | list) for prompt in prompts):
        raise ValueError("a prompt is text, or a list of token ids")
    special = body.get("add_special_tokens") is not False
    return [local.encode(p, special) if isinstance(p, str) else pack_tokens(p) for p in prompts]


def _chat_reading(
    body: Json,
    options: _Options,
    settings: ModelSettings | None,
    local: "LocalTokenizer",
    prompt: bytes,
) -> tuple[Constraint | None, Json]:
    """What forces a tool call, and the fields of `ReplyShape` that say how to read the answer."""
    settings, template = settings or ModelSettings(), local.template_for(body).traits.source
    reading: Json = {"one_call": options.parallel_tool_calls is False}
    if reasoning := parser_for(REASONING_PARSERS, settings.reasoning_parser, template):
        end = np.frombuffer(prompt[-CONTEXT_TOKENS * TOKEN_BYTES :], "<u4").tolist()
        reading["reasoning"] = partial(reasoning, local.vocabulary.text(end))
    choice, tools = body.get("tool_choice") or "auto", body.get("tools") or ()
    if choice == "none" or (choice == "auto" and not tools):
        return None, reading
    functions = [tool["function"] for tool in tools]
    if choice == "auto":
        if not (parser := parser_for(TOOL_PARSERS, settings.tool_parser, template)):
            remedy = f"Set its tool_parser if it writes one of: {', '.join(TOOL_PARSERS)}."
            raise NotCarried("tools in this model's format", remedy)
        return None, reading | {"tools": parser}
    if choice == "required" and functions:
        schema = calls_schema(functions, several=not reading["one_call"])
        return _schema(schema), reading | {"tools": RequiredCalls}
    if isinstance(choice, dict) and choice.get("type") != "function":
        raise NotCarried("this kind of 'tool_choice'")
    name = choice["function"]["name"] if isinstance(choice, dict) else None
    named = [function for function in functions if function["name"] == name]
    if not (named and isinstance(name, str) and name.isprintable()):
        raise ValueError("'tool_choice' asks for a tool that is not among 'tools'")
    reading |= {"tools": partial(NamedCall, name), "names_tool": True}
    return _schema(arguments_schema(named[0])), reading


def _constraint(options: _Options) -> Constraint | None:
    found = [Constraint("regex", options.regex)] if options.regex else []
    found += [Constraint("grammar", options.ebnf)] if options.ebnf else []
    match form := options.response_format:
        case None | {"type": "text"}:
            pass
        case {"type": "json_object"} | {"type": "json_schema", "json_schema": {"schema": None}}:
            found.append(Constraint("json_object"))
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            found.append(_schema(schema))
        case {"type": "structural_tag"}:
            found.append(Constraint("structural_tag", msgspec.json.encode(form).decode()))
        case _:
            raise ValueError("'response_format' needs a known type, and a json_schema its schema")
    for name, value in (options.structured_outputs or {}).items():
        if value is None or value is False:
            continue
        if name not in _STRUCTURED:
            raise NotCarried(f"{name[:100]!r} in 'structured_outputs'")
        wanted: Any = _STRUCTURED_TYPES.get(name, _Text)
        value = msgspec.convert(value, wanted)
        kind: Any = name
        found.append(_schema(value) if name == "json" else Constraint(kind, value))
    if len(found) > 1:
        raise ValueError("it asks for more than one kind of structured output")
    return found[0] if found else None


def _schema(schema: Any) -> Constraint:
    text = schema if isinstance(schema, str) else msgspec.json.encode(schema).decode()
    return Constraint("json_schema", text)
