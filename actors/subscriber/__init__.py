"""The subscriber: one worker's KV events, from ZeroMQ or a bridge, into its models' indexes."""

from actors.subscriber.actor import run_subscriber

__all__ = ["run_subscriber"]
