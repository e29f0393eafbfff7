"""Asks a worker how many tokens the stored response has that a request continues."""

from urllib.parse import quote

import msgspec
import trio
from msgspec.structs import replace

from messages.routing import Booking
from router.apis import STORED_RESPONSE
from router.apis.usage import token_counts, usage_from
from router.gateway.dispatch.transports import Transports
from router.gateway.plan.plan import Plan
from router.http.client import HttpError
from router.http.response import Errand

_PATIENCE_SECS = 5.0
_MOST_BYTES = 2**23


class _Response(msgspec.Struct):
    usage: msgspec.Raw  # its prompt holds all the responses before it


async def earlier_tokens(transports: Transports, plan: Plan, booking: Booking) -> int | None:
    """None if the worker does not tell, as for a response that has not ended."""
    name = quote(plan.routing.follows_response or "", safe="")
    target = STORED_RESPONSE.name.format(id=name)
    reading = replace(plan, endpoint=STORED_RESPONSE, method="GET", target=target, body=b"")
    deadline = trio.current_time() + _PATIENCE_SECS
    try:
        transport = transports.to(booking.worker)
        response = await transport.send(reading, booking, 0, {}, deadline, Errand(booking.worker))
        try:
            await response.fill(_MOST_BYTES)
            told = msgspec.json.decode(response.take(), type=_Response).usage
        finally:
            response.release()
    except (HttpError, ValueError, RecursionError):
        return None
    usage = usage_from(token_counts(b'"usage":%b' % bytes(told)))
    if not (usage and usage.prompt_tokens):
        return None
    return usage.prompt_tokens + (usage.output_tokens or 0)
