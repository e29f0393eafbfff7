"""Workers that can copy a prefix from a peer."""

P2P = {"host_capacity_tokens": 262144, "p2p_tokens_per_sec": 1e6, "speed": 1}
TOKENS = 8192


def prompt(topic=1):
    return [topic, *range(1, TOKENS + 1)]


async def complete(cluster, worker, topic=1, **fields):
    body = {"prompt": prompt(topic), "max_tokens": 1, **fields}
    pin = {"x-warmroute-pin-worker": str(cluster.registered(worker).id)} if worker else {}
    reply = await cluster.client.post("/v1/completions", body, headers=pin)
    await cluster.settled()
    return reply
