"""Picks token counts and ids out of a reply without parsing it.

Generated text cannot be mistaken for them, since its quotes are escaped.
"""

import re

from messages.routing import Usage

TAIL_BYTES = 4096
USAGE_OBJECT = rb"\{(?:[^{}]++|\{[^{}]*+\})*+\}"  # a pattern; it may hold objects of details

_SECTIONS = (b'"usage"', b'"meta_info"', b'"timings"', b'"prompt_eval_count"')
_COUNT = re.compile(rb'"(\w{1,32})":\s*(\d{1,10})\b')
_USAGE = re.compile(rb'"usage":\s*(%b)' % USAGE_OBJECT)
_USAGES_READ = 8  # at each end of a read; a client can have a reply repeat any number of them
_ID = re.compile(rb'"id":\s*"([\w-]{1,256})"')

Counts = dict[bytes, bytes]


def token_counts(reply: bytes) -> Counts:
    for section in _SECTIONS:
        if (start := reply.rfind(section, -TAIL_BYTES)) >= 0:
            return dict(_COUNT.findall(reply, start))
    return {}


def usage_from(counts: Counts) -> Usage | None:
    get = counts.get
    cached = get(b"cached_tokens") or get(b"cache_read_input_tokens") or get(b"cache_n")
    output = get(b"completion_tokens") or get(b"output_tokens")
    output = output or get(b"predicted_n") or get(b"eval_count")
    prompt = None
    if whole := get(b"prompt_tokens") or get(b"prompt_eval_count"):
        prompt = int(whole)
    elif given := get(b"input_tokens") or get(b"prompt_n"):
        # The messages API and llama.cpp's timings leave cached tokens out of that count.
        left_out = 0 if b"cached_tokens" in counts else int(cached or 0)
        prompt = int(given) + left_out + int(get(b"cache_creation_input_tokens", 0))
    if prompt is None and not (cached or output):
        return None
    return Usage(prompt, int(cached) if cached else None, int(output) if output else None)


def usages_in(reply: bytes) -> list[Usage | None]:
    """From each whole `usage` object, wherever it stands."""
    if not (found := _USAGE.findall(reply)):
        return found
    del found[_USAGES_READ:-_USAGES_READ]
    return [usage_from(dict(_COUNT.findall(each))) for each in found]


def response_id(reply: bytes) -> str | None:
    found = _ID.search(reply)
    return found[1].decode() if found else None
