"""Upgrading in place: the daemon starts a successor, and gives it the ports once it is ready."""

from router.upgrade.handover import UpgradeError
from router.upgrade.predecessor import Predecessor
from router.upgrade.successor import Successor

__all__ = ["Predecessor", "Successor", "UpgradeError"]
