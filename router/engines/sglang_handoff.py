"""SGLang's legs run side by side, and meet in a room of the prefill worker's bootstrap server."""

import json
import re
import secrets
from itertools import count

from msgspec import UNSET

from messages.routing import Booking
from router.engines.chat_format import Json
from router.engines.handoff import Amend, Handoff
from router.http.client import HttpClient

# Generated text cannot match these, since its quotes are escaped.
_FIELD = re.compile(rb'"input_token_logprobs":\s*(?:(null|\[\s*\])|\[)')
_INDEX = re.compile(rb'"index":\s*(\d{1,9})')


class SglangHandoff(Handoff):
    side_by_side = True
    takes_several = True  # recent versions refuse several answers, and say so themselves

    def __init__(self, prefill: Booking, batch: int) -> None:
        super().__init__(prefill, batch)
        ranks = prefill.worker.facts.ranks
        # It expects a room's remainder to be the prefill rank.
        rooms = 2**31 - (batch + 1) * ranks if prefill.worker.transport == "grpc" else 2**62
        room = secrets.randbelow(rooms // ranks) * ranks + prefill.rank
        self._fields = {
            "bootstrap_host": [self.host] * batch or self.host,
            "bootstrap_port": [self.port] * batch or self.port,
            "bootstrap_room": list(range(room, room + batch * ranks, ranks)) or room,
            "disagg_prefill_dp_rank": prefill.rank if ranks > 1 else UNSET,
        }

    async def prefill_fields(self, client: HttpClient, timeout: float) -> Json:
        return self._fields

    def decode_fields(self, prefilled: bytes) -> Json:
        return self._fields

    @staticmethod
    def merges(path: str, body: Json) -> bool:
        return path == "/generate" and bool(body.get("return_logprob"))

    def merger(self, prefilled: bytes, streamed: bool) -> Amend:
        """Puts the prompt's logprobs ahead of the decode worker's."""
        known = _by_prompt(prefilled)

        def joined(field: re.Match[bytes], index: int) -> bytes:
            if not (first := known.get(index)):
                return field[0]
            return b'"input_token_logprobs":[%b%b' % (first, b"]" if field[1] else b",")

        def amend_body(body: bytes) -> bytes:
            prompts = count()
            return _FIELD.sub(lambda field: joined(field, next(prompts)), body)

        def amend_line(line: bytes) -> bytes:
            index = _INDEX.search(line)
            return _FIELD.sub(lambda field: joined(field, int(index[1]) if index else 0), line)

        def amend_events(events: bytes) -> bytes:
            return b"\n".join(map(amend_line, events.split(b"\n")))

        return amend_events if streamed else amend_body


def _by_prompt(reply: bytes) -> dict[int, bytes]:
    """Each prompt's logprobs, as the inside of a JSON list."""
    try:
        if events := [line[5:] for line in reply.splitlines() if line.startswith(b"data:")]:
            chunks = [json.loads(event) for event in events if event.strip() != b"[DONE]"]
            results = [(chunk.get("index", 0), chunk) for chunk in chunks]
        else:
            whole = json.loads(reply)
            results = list(enumerate(whole if isinstance(whole, list) else [whole]))
        return {
            index: json.dumps(found).encode()[1:-1]
            for index, result in results
            if isinstance(found := result["meta_info"].get("input_token_logprobs"), list) and found
        }
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return {}
