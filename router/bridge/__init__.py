"""The bridge: runs beside an engine, and serves its KV events as block keys over a websocket."""

from router.bridge.server import run_bridge
from router.bridge.settings import BridgeSettings

__all__ = ["BridgeSettings", "run_bridge"]
