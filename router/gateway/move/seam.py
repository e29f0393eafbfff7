"""Turns the second worker's stream into the rest of the first one's."""

from msgspec.structs import replace

from messages.routing import Usage
from router.apis.events import MAX_HELD_BYTES, end_of_events, failure_in
from router.apis.splices.chat import usage_of
from router.apis.splices.splice import ODD_SHAPE, Chunk, Json, Splice, Totals, data_in
from router.gateway.move.proof import Resumption

_MAX_EVENT_BYTES = 16 * MAX_HELD_BYTES  # the first may list the whole prompt
_LONGEST_STOP = 256  # characters of a stop string that are looked for before the seam
_MOST_STOPS = 64


class Seam:
    """No I/O. Once it has a `fault`, it gives nothing more."""

    fault: str | None = None
    has_failed = False  # that fault is the worker's, and no misfit
    is_over = False  # it has given the closing events
    has_begun = False  # the worker has generated something, and that fits what was sent

    def __init__(
        self, splice: Splice, resumption: Resumption, stop: object, overlap: str = ""
    ) -> None:
        self.overlap = overlap  # what the worker has yet to repeat of what was sent
        self._splice, self._expected_ids = splice, resumption.ids
        self._sent_tokens = resumption.sent_tokens
        self.totals = Totals(resumption.prompt_tokens, 0, resumption.sent_tokens)
        self._held = b""
        self._last = Chunk({}, finish_reason="stop")
        self._first_steps: list[Chunk] = []
        self._stop_ends = _stop_ends(splice.text or splice.reasoning, stop)

    @property
    def usage(self) -> Usage:
        return Usage(self.totals.prompt, self.totals.cached, self.totals.output)

    def note_cached(self, tokens: int) -> None:
        """On the first worker. What the second one held is not the client's affair."""
        self.totals = replace(self.totals, cached=min(tokens, self.totals.prompt))

    def feed(self, data: bytes) -> bytes:
        self._held += data
        end = end_of_events(self._held)
        events, self._held, written = self._held[:end], self._held[end:], b""
        if self.fault or self.is_over:
            return b""
        if error := failure_in(events):
            events = events[: -len(error)]
        try:
            for chunk in data_in(events):
                written += b"" if self.fault or self.is_over else self._take(chunk)
        except ODD_SHAPE:
            self.fault = "it sent an event of an unknown shape"
        if error or len(self._held) > _MAX_EVENT_BYTES:
            self.fault = "it sent an error event" if error else "it sent too long an event"
            self.has_failed = bool(error)
        if events.rstrip().endswith(b"[DONE]") and not (self.fault or self.is_over):
            written += self.end(self._last)
        return written

    def end(self, last: Chunk) -> bytes:
        self.is_over = self.has_begun = True
        return self._splice.end(last, self.totals)

    def _take(self, chunk: Json) -> bytes:
        if self._expected_ids and chunk.get("prompt_token_ids") != self._expected_ids:
            self.fault = "it did not use the prompt's token ids"
            return b""
        self._expected_ids, step = None, Chunk.of(chunk)
        self._count(step)
        self._last = step if step.finish_reason else self._last
        if self.overlap:
            step = self._past_overlap(step)
            if self.overlap:
                return b""
        return self._splice.add(step) if self.has_begun else self._begin(step)

    def _count(self, step: Chunk) -> None:
        if usage := step.fields.get("usage"):
            # Its count has the tokens of any images, which a tokenizer may leave out.
            prompt = max(self.totals.prompt, usage.get("prompt_tokens", 0) - self._sent_tokens)
            output = self._sent_tokens + usage["completion_tokens"]
            self.totals = Totals(prompt, self.totals.cached, output)
            step.fields["usage"] = usage_of(self.totals)
        elif step.reasoning or step.text or step.calls:  # until the engine has counted
            self.totals = replace(self.totals, output=self.totals.output + 1)

    def _past_overlap(self, step: Chunk) -> Chunk:
        in_text = bool(self._splice.text)
        said = (step.text if in_text else step.reasoning)[: len(self.overlap)]
        has_left = step.calls or step.finish_reason or (step.text and not in_text)
        is_astray = (has_left and said != self.overlap) or (in_text and step.reasoning)
        if is_astray or not self.overlap.startswith(said):
            self.fault = "it did not repeat the end of what was sent"
        elif said:
            self.overlap = self.overlap[len(said) :]
            return step.without_first(len(said))
        return step

    def _begin(self, step: Chunk) -> bytes:
        """Steps wait until it is clear that no stop string lies across the seam."""
        self._first_steps.append(step)
        if step.reasoning and self._splice.text:
            self.fault = "it took the answer for reasoning"
            return b""
        new = "".join(each.reasoning + each.text for each in self._first_steps)
        for rest, stop in self._stop_ends:
            if new.startswith(rest):
                return self.end(Chunk({}, finish_reason="stop", stop=stop))
        is_unclear = not new or any(rest.startswith(new) for rest, _ in self._stop_ends)
        if is_unclear and not (step.calls or step.finish_reason):
            return b""
        self.has_begun = True
        steps, self._first_steps = self._first_steps, []
        return b"".join(map(self._splice.add, steps))


def _stop_ends(sent: str, stop: object) -> list[tuple[str, str]]:
    """Each stop string that `sent` ends inside of, after the part that is still to come."""
    stops = stop[:_MOST_STOPS] if isinstance(stop, list) else [stop]
    return [
        (each[length:], each)
        for each in stops
        if isinstance(each, str)
        for length in range(1, min(len(each), _LONGEST_STOP))
        if sent.endswith(each[:length])
    ]
