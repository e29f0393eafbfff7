"""The clients' port. `gateway.py` lists the steps of a request, and each step is a folder."""

from router.gateway.server import GatewayServer

__all__ = ["GatewayServer"]
