"""The selector: owns the open bookings, and chooses a worker for each request."""

from actors.selector.actor import run_selector
from actors.selector.catalogue import (
    CacheReaders,
    check_policies,
    policy_settings_types,
    reads_cache,
)
from actors.selector.replicas.succession import Succession

__all__ = [
    "CacheReaders",
    "Succession",
    "check_policies",
    "policy_settings_types",
    "reads_cache",
    "run_selector",
]
