"""Finds out how many tokens a request used: from the engine's counts, or else by an estimate."""

import re
from itertools import filterfalse

from messages.fleet import Worker
from messages.requests import FinishedRequest
from messages.routing import Usage
from router.apis.usage import TAIL_BYTES, usages_in
from router.engines import engine_for
from router.gateway.plan.contents import BYTES_A_TOKEN
from router.gateway.plan.plan import Plan

_STREAM_BYTES_A_TOKEN = 5  # generous, so that it matters only where a chunk holds several tokens
_USUAL_CONTEXT_TOKENS = 32768
_TEXT = re.compile(
    rb'"(?:content|text|response|reasoning|reasoning_content|arguments)": ?"((?:[^"\\]++|\\.)*+)'
)

# An engine holds back text that may begin a stop string, but not its steps, ids or logprobs.
_STEP = re.compile(rb'"finish_reason": ?null|"stop": ?false|"delta": ?""')
_OPENING = re.compile(rb'"role": ?"')
_LISTED = re.compile(rb'"(?:token_ids|token_logprobs|tokens)": ?\[([-\d][^\]]*+)')
_DESCRIBED = re.compile(rb'"top_logprobs": ?\[')


class Meter:
    """Sees all of a response. A request has one only if something wants its counts."""

    def __init__(self, plan: Plan) -> None:
        assert plan.billing
        self._billing, self._endpoint = plan.billing, plan.endpoint
        self.predicted_prompt_tokens = plan.routing.prompt.tokens
        self._prompt_estimate = plan.billing.prompt_tokens
        self._may_fill_context = False
        self._most_prompt_tokens: int | None = None
        self.saw_end = False
        self._counts_one = False  # of the request's several sequences
        self._prefill: Usage | None = None
        api = plan.endpoint.api
        self._awaited_event = api.counted_event  # counts before it are the client's
        self._echoes = api.counted_event is not None
        self._generated = api.generated
        self._reported = Usage()
        self._chunks = self._textless_tokens = self._text_bytes = self._body_bytes = 0
        self._overlap = b""

    @property
    def reservation(self) -> int:
        return self._prompt_estimate + self._billing.reserved_output

    def continues(self, earlier_tokens: int | None) -> None:
        """Those of the stored response that it follows; None if they are not known."""
        self._prompt_estimate += earlier_tokens or 0
        self._may_fill_context = earlier_tokens is None

    def sent_to(self, worker: Worker) -> None:
        endpoint, several = self._endpoint, self._billing.sequences > 1
        if endpoint.name in engine_for(worker.facts.framework).partly_counted_routes:
            self._counts_one = several or not endpoint.generates
        else:
            self._counts_one = several and endpoint.counts_each_sequence
        context, windows = worker.facts.context_tokens, self._billing.windows
        self._most_prompt_tokens = context and windows and context * windows
        if self._may_fill_context:
            self._prompt_estimate = max(self._prompt_estimate, context or _USUAL_CONTEXT_TOKENS)

    def prefilled_elsewhere(self, usage: Usage | None) -> None:
        """A decode worker calls all that it was handed cached, so the prefill worker has to say."""
        self._prefill = usage or Usage()

    def read_events(self, events: bytes) -> bool:
        """Take whole events, and say whether any of them has counts."""
        texts = self._generated.findall(events)
        for text in texts:
            self._chunks += 1
            self._text_bytes += len(text)
        if len(texts) < events.count(b"data:"):
            textless = filterfalse(self._generated.search, events.splitlines())
            self._textless_tokens += sum(map(_tokens_in, filter(None, textless)))
        if self._awaited_event and (found := self._awaited_event.search(events)):
            self._awaited_event, events = None, events[found.start() :]
        return self._read(events)

    def read_body(self, part: bytes) -> None:
        """Counts may stand anywhere: llama.cpp puts them before its embeddings."""
        self._awaited_event = None
        self._read(self._overlap + part[:TAIL_BYTES])
        if len(part) > TAIL_BYTES:
            self._read(part)
        self._overlap = (self._overlap + part[-TAIL_BYTES:])[-TAIL_BYTES:]
        if self._endpoint.generates and (self._counts_one or self._reported.output_tokens is None):
            if self._body_bytes:  # it may begin in the middle of a text
                self._text_bytes += len(part.partition(b'"')[0])
            self._text_bytes += sum(map(len, _TEXT.findall(part)))
            self._body_bytes += len(part)

    def note(self, usage: Usage | None) -> None:
        """The dearest figures stand: a reply may repeat cheaper ones that its client made up."""
        if usage and not self._awaited_event:
            old, cached = self._reported, _lower if self._echoes else _higher
            self._reported = Usage(
                _higher(old.prompt_tokens, usage.prompt_tokens),
                cached(old.cached_tokens, usage.cached_tokens),
                _higher(old.output_tokens, usage.output_tokens),
            )

    def used(self, predicted_cached: int) -> tuple[Usage, bool]:
        """The tokens, and whether they are an estimate."""
        billing, reported, generates = self._billing, self._reported, self._endpoint.generates
        prompt, cached = reported.prompt_tokens, reported.cached_tokens
        output = reported.output_tokens
        if self._prefill:
            was_told = self._prefill.prompt_tokens is not None
            cached = self._prefill.cached_tokens if was_told else predicted_cached
        has_output = not generates or (output is not None and not self._counts_one)
        estimated = not (self.saw_end and has_output)
        if billing.background_output:  # it goes on unseen
            output, estimated = billing.background_output, True
        elif estimated and generates:
            output = max(output or 0, self._output_seen()) or output
        is_one_of_many = self._counts_one and (billing.prompts > 1 or not generates)
        if prompt is None or is_one_of_many or billing.background_output:
            estimate = min(self._prompt_estimate, self._most_prompt_tokens or self._prompt_estimate)
            prompt, cached = max(estimate, prompt or 0), predicted_cached
            estimated = True
        return Usage(prompt, cached and min(cached, prompt), output), estimated

    def charge(self, request: FinishedRequest) -> int:
        """What counts towards its key's limit."""
        if request.prompt_tokens is None:
            return 0
        output = max(request.completion_tokens or 0, self._chunks)
        if not self.saw_end and not (request.streamed and self._billing.shows_all_output):
            output = max(output, self._billing.reserved_output)  # nobody could watch it grow
        return request.prompt_tokens + output

    def _output_seen(self) -> int:
        if self._body_bytes:  # its client may have asked for the output in another form than text
            return (self._text_bytes or self._body_bytes) // BYTES_A_TOKEN
        return max(self._chunks, self._text_bytes // _STREAM_BYTES_A_TOKEN) + self._textless_tokens

    def _read(self, data: bytes) -> bool:
        found = usages_in(data)
        for usage in found:
            self.note(usage)
        return bool(found)


def _tokens_in(event: bytes) -> int:
    """Of one that has no text."""
    is_step = bool(_STEP.search(event)) and not _OPENING.search(event)
    listed = (each.count(b",") + 1 for each in _LISTED.findall(event))
    return max(int(is_step), len(_DESCRIBED.findall(event)), *listed)


def _lower(one: int | None, other: int | None) -> int | None:
    return other if one is None else one if other is None else min(one, other)


def _higher(one: int | None, other: int | None) -> int | None:
    return other if one is None else max(one, other or 0)
