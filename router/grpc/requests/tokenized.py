"""Reduces a request to what a gRPC worker needs: tokens, sampling, and the shape of its reply."""

import json
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import msgspec
import numpy as np
from msgspec import Struct

from actors.blockkeys import TOKEN_BYTES, pack_tokens
from messages.config import ModelSettings
from router.apis.body import DecodedBody, Table
from router.engines import engine_for
from router.engines.chat_format import UnknownShape
from router.grpc.replies import formats_of
from router.grpc.replies.reply import ReplyShape
from router.grpc.replies.vocabulary import CONTEXT_TOKENS, Vocabulary
from router.grpc.requests.answer_form import AnswerForm, constraint_of
from router.grpc.requests.carried import Kind, NotCarried, able_workers, refuse_media
from router.grpc.requests.chat_reading import ChatReading, chat_reading
from router.grpc.requests.continued import after_written, continued_text
from router.grpc.services import service_for
from router.grpc.services.pool import GrpcPool
from router.grpc.services.sampling import Constraint, Sampling, sampling_in
from router.http.wire import RefusalError
from router.process.threads import TooMuchWork
from router.prompts.media.blobs import abridged
from router.prompts.turn_cache import Memo

if TYPE_CHECKING:
    from router.prompts.exact.local import LocalTokenizer

_MAX_BODY_BYTES = 16 * 2**20  # some four million tokens
_MAX_SEQUENCES = {"chat": 128, "completion": 256, "embedding": 2048}
_MAX_CONSTRAINT_CHARACTERS = 4 * 2**20  # over all of a batch's calls, since each carries a copy

_vocabularies = WeakKeyDictionary["LocalTokenizer", Vocabulary]()


class Tokenized(Struct, frozen=True, kw_only=True):
    prompts: list[bytes]  # each as the part of a request that holds it
    longest: int  # of them, in tokens
    sampling: Sampling  # the client's own
    constraint: Constraint | None
    reasons_first: bool  # the model will think before it answers, free of the constraint
    shape: ReplyShape
    workers: frozenset[int] | None  # those that can take its sampling, unless all can


class Tokenizing(Struct, frozen=True):
    """The work on one request. It blocks."""

    kind: Kind
    pool: GrpcPool
    framework: str
    settings: ModelSettings
    local: "LocalTokenizer"
    memo: Memo
    begun: str = ""  # of a chat's answer, by another worker

    def run(self, body: DecodedBody) -> tuple[Tokenized, list[bytes]]:
        """Also gives the first prompt's tokens, in pieces, for routing."""
        try:
            refuse_media(whole := body.whole())
            if len(body.raw) > _MAX_BODY_BYTES:
                raise NotCarried(f"a body of over {_MAX_BODY_BYTES} bytes")
            return self._tokenize(whole if abridged(body.raw) is body.raw else json.loads(body.raw))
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

    def _tokenize(self, body: Table) -> tuple[Tokenized, list[bytes]]:
        form, sampling = msgspec.convert(body, AnswerForm), sampling_in(body)
        constraint, n = constraint_of(form), form.n or 1
        pieces = self._chat(body) if self.kind == "chat" else []
        before_answer = sum(map(len, pieces)) // TOKEN_BYTES
        if self.begun:
            pieces.append(self.local.encode(self.begun, add_special_tokens=False))
        prompts = [b"".join(pieces)] if pieces else self._prompts(body, n)
        ids = [np.frombuffer(prompt, "<u4") for prompt in prompts]
        contexts = [each[-CONTEXT_TOKENS:].tolist() for each in ids]
        reading, reasons_first = None, False
        if self.kind == "chat":
            prompt = ids[0][:before_answer]
            reading, constraint, reasons_first = self._chat_reading(body, prompt, constraint)
            reading = after_written(reading, self.begun) if reading and self.begun else reading
        self._check(ids, sampling, constraint)
        tokenized = Tokenized(
            prompts=list(map(service_for(self.framework).prompt, prompts)),
            longest=max(map(len, ids)),
            sampling=sampling,
            constraint=constraint,
            reasons_first=reasons_first,
            workers=able_workers(self.pool, sampling),
            shape=ReplyShape(
                kind=self.kind,
                model=body.get("model") or self.pool.pools.name,
                vocabulary=self._vocabulary(),
                contexts=contexts,
                n=n,
                logprobs=form.alternatives(self.kind == "chat"),
                usage=form.usage(),
                base64=form.encoding_format == "base64",
                reading=reading,
            ),
        )
        return tokenized, pieces or prompts[:1]

    def _chat(self, body: Table) -> list[bytes]:
        if not (isinstance(messages := body["messages"], list) and messages):
            raise ValueError("'messages' must be a list of messages")
        if not self.local.has_template:
            raise NotCarried("a chat without a chat template", "Set the model's chat_template.")
        template = self.local.template_for(body)
        chat = engine_for(self.framework).chat_format.restate("chat", body, template.traits)
        return self.local.encode_chat(template, chat, self.framework, self.memo, 0)

    def _prompts(self, body: Table, n: int) -> list[bytes]:
        given = body["input" if self.kind == "embedding" else "prompt"]
        is_batch = isinstance(given, list) and given and not isinstance(given[0], int)
        prompts = given if is_batch else [given]
        if len(prompts) > (most := _MAX_SEQUENCES[self.kind] // n):
            raise NotCarried(f"over {most} prompts in this request")
        if not all(isinstance(prompt, str | list) for prompt in prompts):
            raise ValueError("a prompt is text, or a list of token ids")
        encode, special = self.local.encode, body.get("add_special_tokens") is not False
        return [encode(p, special) if isinstance(p, str) else pack_tokens(p) for p in prompts]

    def _chat_reading(self, body: Table, prompt: Any, constraint: Constraint | None) -> ChatReading:
        template, parser = self.local.template_for(body).traits.source, self.pool.reasoning_parser
        formats = formats_of(template, self.settings, parser)
        end = prompt[-CONTEXT_TOKENS - len(continued_text(body).encode()) :]  # a token a byte
        chat = chat_reading(body, formats, self._vocabulary().text(end.tolist()), constraint)
        if chat.constraint and parser == formats.reasoning == "mistral" and not chat.reasons_first:
            # Unless it is told, this parser waits for reasoning in vain, and nothing is enforced.
            request = service_for(self.framework).messages.GenerateRequest
            if "require_reasoning" not in request.DESCRIPTOR.fields_by_name:
                raise NotCarried("structured output without reasoning", "Set 'reasoning_effort'.")
        return chat

    def _check(self, ids: list[Any], sampling: Sampling, constraint: Constraint | None) -> None:
        if not all(map(len, ids)):
            raise ValueError("a prompt must not be empty")
        if (least := sampling.get("min_tokens", 0)) > sampling.get("max_tokens", least):
            raise ValueError("'min_tokens' is above 'max_tokens'")
        if constraint and constraint.characters > (most := _MAX_CONSTRAINT_CHARACTERS // len(ids)):
            raise NotCarried(f"a schema or grammar of over {most} characters in this request")
        named = [*sampling.get("stop_token_ids", ()), *sampling.get("logit_bias", ())]
        size = min(self.pool.vocabulary, self._vocabulary().size)
        if (highest := max([*named, *(int(each.max()) for each in ids)])) >= size:
            raise ValueError(f"token {highest} is not in the model's vocabulary")

    def _vocabulary(self) -> Vocabulary:
        if self.local not in _vocabularies:
            _vocabularies[self.local] = Vocabulary(self.local.tokenizer)
        return _vocabularies[self.local]
