"""How the selector's refusals and the workers' statuses are read."""

from messages.routing import Outcome, Refusal, RefusalCode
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

RETRIED_STATUSES = frozenset({408, 429, 500, 502, 503, 504})


def error_for(refusal: Refusal) -> RefusalError:
    headers = {"retry-after": "1"} if refusal.code in _WORTH_ASKING_AGAIN else {}
    return RefusalError(REFUSAL_STATUS[refusal.code], refusal.code, refusal.message, headers)


def outcome_of(status: int) -> Outcome:
    """An error response may be the request's fault, so `blame` judges it apart."""
    return "ok" if status < 400 else "declined"
