"""The inference port. A request is admitted, planned, dispatched and relayed, in that order."""

from router.gateway.gateway import Gateway
from router.gateway.refusals import REFUSAL_STATUS, rejection_for

__all__ = ["REFUSAL_STATUS", "Gateway", "rejection_for"]
