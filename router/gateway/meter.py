"""Finds out how many tokens a request used: from the engine's counts, or else by an estimate."""

from messages.requests import FinishedRequest
from messages.routing import Usage
from router.apis.usage import TAIL_BYTES, usages_in
from router.gateway.plan import Plan

_PROMPT_CHARACTERS_A_TOKEN = 4
_OUTPUT_BYTES_A_TOKEN = 5  # generous, so that it matters only where a chunk holds several tokens


class Meter:
    """Sees all of a response. A request has one only if something wants its counts."""

    def __init__(self, plan: Plan) -> None:
        endpoint, prompt = plan.endpoint, plan.request.prompt
        self.prompt_tokens = prompt.tokens  # the router's figure
        if prompt.stated_tokens is not None and not prompt.counted:  # a client may understate it
            self.prompt_tokens = max(prompt.tokens, prompt.characters // _PROMPT_CHARACTERS_A_TOKEN)
        self.saw_end = False
        self._reserved_output = plan.reserved_output
        self._uncounted_output = plan.uncounted_output
        self._in_background = endpoint.stores and plan.uncounted_output > 0
        self._awaited_event = endpoint.api.counted_event  # counts before it are the client's
        self._echoes = endpoint.api.counted_event is not None
        self._generates = endpoint.generates
        self._find_text = endpoint.api.generated.findall
        self._reported = Usage()
        self._chunks = self._text_bytes = 0
        self._overlap = b""

    def read_events(self, events: bytes) -> bool:
        """Take whole events, and say whether any of them has counts."""
        for text in self._find_text(events):
            self._chunks += 1
            self._text_bytes += len(text)
        if self._awaited_event and (found := self._awaited_event.search(events)):
            self._awaited_event, events = None, events[found.start() :]
        return self._read(events)

    def read_body(self, part: bytes) -> None:
        """Counts may stand anywhere: llama.cpp puts them before its embeddings."""
        self._awaited_event = None
        self._text_bytes += len(part)
        self._read(self._overlap + part[:TAIL_BYTES])
        if len(part) > TAIL_BYTES:
            self._read(part)
        self._overlap = (self._overlap + part[-TAIL_BYTES:])[-TAIL_BYTES:]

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
        if self._uncounted_output:
            return self._estimate_of_uncounted(predicted_cached), True
        reported = self._reported
        prompt, cached = reported.prompt_tokens, reported.cached_tokens
        output = reported.output_tokens
        is_whole = self.saw_end and (output is not None or not self._generates)
        estimated = prompt is None or not is_whole
        if prompt is None:
            prompt, cached = self.prompt_tokens, predicted_cached
        if estimated and self._chunks > (output or 0):
            output = max(self._chunks, self._text_bytes // _OUTPUT_BYTES_A_TOKEN)
        return Usage(prompt, cached and min(cached, prompt), output), estimated

    def charge(self, request: FinishedRequest) -> int:
        """What counts towards its key's limit."""
        if request.prompt_tokens is None:
            return 0
        output = request.completion_tokens
        if output is None and not request.streamed:  # there was no way to watch it grow
            output = self._reserved_output
        # Of several completions, llama.cpp counts only one.
        return request.prompt_tokens + max(output or 0, self._chunks)

    def _estimate_of_uncounted(self, predicted_cached: int) -> Usage:
        """A background response goes on unseen, and a batch's counts are of one sequence."""
        prompt = max(self.prompt_tokens, self._reported.prompt_tokens or 0)
        output = self._uncounted_output
        if (self._chunks or self.saw_end) and not self._in_background:
            output = min(output, max(self._chunks, self._text_bytes // _OUTPUT_BYTES_A_TOKEN))
        return Usage(prompt, min(predicted_cached, prompt), output if self._generates else None)

    def _read(self, data: bytes) -> bool:
        found = usages_in(data)
        for usage in found:
            self.note(usage)
        return bool(found)


def _lower(one: int | None, other: int | None) -> int | None:
    return other if one is None else one if other is None else min(one, other)


def _higher(one: int | None, other: int | None) -> int | None:
    return other if one is None else max(one, other or 0)
