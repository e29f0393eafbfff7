"""What the core process and its gateway processes say to each other, beyond requests' messages."""

from typing import Literal

from msgspec import Struct

from messages.address import Reply
from messages.config import Config
from messages.fleet import Fleet, ModelPools, Worker


class Reconfigured(Struct, frozen=True):
    config: Config


class ChangedPools(Struct, frozen=True):
    pools: ModelPools  # without its targets
    targets: list[tuple[int, int]]  # worker ids and ranks


class FleetChange(Struct, frozen=True):
    """How the fleet differs from the last one sent. None stands for something that has gone."""

    workers: dict[int, Worker | None]
    models: dict[str, ChangedPools | None]
    rest: Fleet  # without workers and models


class MetricFamily(Struct, frozen=True, array_like=True):
    name: str
    meaning: str
    kind: str
    samples: list[tuple[str, dict[str, str], float]]  # name, labels and value


class GatewayReport(Struct, frozen=True, kw_only=True):
    metrics: list[MetricFamily] = []
    tokenizers: dict[str, str] = {}  # their states, by model
    changing_heads: dict[str, str] = {}  # remedies, by cause
    access_log_problem: str | None = None  # why its lines are being lost
    closed_connections: int = 0  # of those that it was handed
    was_ready: bool = False


class InspectGateway(Struct, frozen=True):
    reply: Reply[GatewayReport]


class GoUnready(Struct, frozen=True):
    """The router is about to stop."""


GatewayMethod = Literal["unready_reason", "hand_over", "see_out", "drain"]


class CallGateway(Struct, frozen=True):
    """Answered with what that method of the process's `GatewayServer` returns."""

    method: GatewayMethod
    reply: Reply[str | None]
