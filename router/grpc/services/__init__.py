"""Engines that are reached over gRPC. A new one is a `Service` in a module here, and an entry.

Those modules need the `grpc` extra, so they are loaded when a worker first needs one.
"""

from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from actors.probe import ProbeFailed

if TYPE_CHECKING:
    from router.grpc.services.service import Service

# By framework, in the order of asking. A worker that does not tell is taken for the last.
SERVICES = {"vllm": "vllm_engine", "sglang": "sglang_scheduler"}
STANDARD_HEALTH = "/grpc.health.v1.Health/Check"
NOT_SERVING = b"\x08\x02"  # its answer during a warm-up or a shutdown


@cache
def service_for(framework: str) -> "Service":
    try:
        module = import_module(f"{__name__}.{SERVICES[framework]}")
    except ImportError:
        raise ProbeFailed("gRPC workers need an extra: pip install 'warmroute[grpc]'") from None
    service: Service = module.SERVICE
    return service
