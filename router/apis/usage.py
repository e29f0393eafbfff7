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
    def first(*names: bytes) -> int | None:
        for name in names:
            if name in counts:
                return int(counts[name])
        return None

    prompt = first(b"prompt_tokens", b"prompt_eval_count")
    if prompt is None and (prompt := first(b"input_tokens", b"prompt_n")) is not None:
        # The messages API and llama.cpp's timings leave cached tokens out of that count.
        if b"cached_tokens" not in counts:
            prompt += first(b"cache_read_input_tokens", b"cache_n") or 0
        prompt += first(b"cache_creation_input_tokens") or 0
    cached = first(b"cached_tokens", b"cache_read_input_tokens", b"cache_n")
    output = first(b"completion_tokens", b"output_tokens", b"predicted_n", b"eval_count")
    return None if prompt is cached is output is None else Usage(prompt, cached, output)


def usages_in(reply: bytes) -> list[Usage | None]:
    """From each whole `usage` object, wherever it stands."""
    if not (found := _USAGE.findall(reply)):
        return found
    del found[_USAGES_READ:-_USAGES_READ]
    return [usage_from(dict(_COUNT.findall(each))) for each in found]


def response_id(reply: bytes) -> str | None:
    found = _ID.search(reply)
    return found[1].decode() if found else None
