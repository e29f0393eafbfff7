"""On SGLang's /generate only the prefill worker has the prompt's logprobs. This joins the two."""

import json
import re
from collections.abc import Callable
from itertools import count

# Generated text cannot match these, since its quotes are escaped.
_FIELD = re.compile(rb'"input_token_logprobs":\s*(?:(null|\[\s*\])|\[)')
_INDEX = re.compile(rb'"index":\s*(\d{1,9})')


def prepending(prefilled: bytes, streamed: bool) -> Callable[[bytes], bytes]:
    """Make the edit for the decode worker's whole events, or for its whole body."""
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
