"""Token counts, as `router.sim.replay` imports them."""

from router.apis.usage import TAIL_BYTES, token_counts, usage_from

__all__ = ["TAIL_BYTES", "token_counts", "usage_from"]
