"""The inference port. A request is parsed, planned, dispatched and relayed, in that order."""

from router.gateway.gateway import Gateway

__all__ = ["Gateway"]
