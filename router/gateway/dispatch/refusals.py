"""The error that a client gets if the selector refuses its request, or no worker answers it."""

from messages.routing import Refusal, RefusalCode
from router.gateway.dispatch.send import Silence
from router.http.wire import RefusalError

REFUSAL_STATUS: dict[RefusalCode, int] = {
    "model_not_found": 404,
    "pinned_worker_not_allowed": 400,
    "request_rejected": 400,
    "workers_overloaded": 429,
    "queue_full": 429,
    "queue_timeout": 503,
    "no_available_workers": 503,
    "workers_filtered_out": 503,
    "retry_budget_exhausted": 503,
    "shutting_down": 503,
    "router_unavailable": 503,
}
_WORTH_ASKING_AGAIN = ("workers_overloaded", "queue_full", "queue_timeout")


def error_for(refusal: Refusal) -> RefusalError:
    headers = {"retry-after": "1"} if refusal.code in _WORTH_ASKING_AGAIN else {}
    return RefusalError(REFUSAL_STATUS[refusal.code], refusal.code, refusal.message, headers)


def error_after(last: Silence, refusal: Refusal | None) -> RefusalError:
    if last.timed_out:
        return RefusalError(504, "worker_timeout", last.message)
    if refusal and refusal.code != "retry_budget_exhausted":
        return RefusalError(503, "no_available_workers", f"{last.message} No other can take over.")
    return RefusalError(502, "worker_failed", last.message)
