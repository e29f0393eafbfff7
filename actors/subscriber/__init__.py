"""The subscriber: one worker's KV events, from ZeroMQ or a bridge, into its models' indexes."""

from actors.subscriber.actor import Subscriber

__all__ = ["Subscriber"]
