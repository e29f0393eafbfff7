"""A router in front of simulated gRPC workers."""

import pytest

from tests.support.cluster import Cluster, start_worker

either_service = pytest.mark.parametrize("framework", ["vllm", "sglang"])
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    },
}


async def start_grpc_worker(nursery, feed="zmq", **engine):
    return await start_worker(nursery, feed, **{"grpc": True, "speed": 100} | engine)


async def route(nursery, *workers, **config):
    cluster = Cluster(nursery, list(workers), **config)
    await cluster.start_router()
    await cluster.settled()
    return cluster


async def shown(cluster):
    return (await cluster.admin.get("/workers")).json["workers"]


def last_request(worker):
    """As protobuf's JSON, which leaves out zeros."""
    return worker.engine.received[-1].body


def message_of(reply, index=0):
    """A chat's message and finish reason, put together as a client would if it was streamed."""
    if not reply.streamed:
        choice = reply.json["choices"][index]
        return choice["message"], choice["finish_reason"]
    message, calls, reason = {}, {}, None
    for choice in (c for event in reply.events for c in event["choices"] if c["index"] == index):
        assert reason is None, "a chunk follows the finish reason"
        reason, delta = choice["finish_reason"], dict(choice["delta"])
        for call in delta.pop("tool_calls", ()):
            if (number := call.pop("index")) in calls:
                calls[number]["function"]["arguments"] += call["function"]["arguments"]
            else:
                calls[number] = call
        for field, text in delta.items():
            message[field] = message.get(field, "") + text
    return message | ({"tool_calls": list(calls.values())} if calls else {}), reason


def calls_of(message):
    return [tuple(call["function"].values()) for call in message.get("tool_calls", ())]
