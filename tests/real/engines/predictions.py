"""Holds a router's predictions against a real engine."""

import json
import time
from contextlib import contextmanager

from tests.real.engines.clients import Clients
from tests.real.engines.servers import (
    Router,
    wait_until,
)

BLOCK_TOKENS = 32
FEED_DELAY_SECS = 0.5  # nothing outside the router shows that a reply's last events are in


@contextmanager
def routing(folder, servers, models=""):
    engine, bridge = servers
    feed = bridge.url.replace("http", "ws")
    config = f'[[workers]]\nurl = "{engine.url}"\nkv_events = "{feed}"\n{models}'
    with Router(folder, config) as router, Clients(router.url) as clients:
        router.wait_ready("/readiness")
        wait_until(lambda: is_live(router))
        yield router, clients


def is_live(router):
    [worker] = router.workers()
    return worker["available"] and (worker["feed"] or {}).get("state") == "live"


def cached_as_predicted(clients, api, body, stream=False):
    time.sleep(FEED_DELAY_SECS)
    answer = getattr(clients, api)(body, stream)
    print(f"{api}: predicted {clients.predicted_tokens}, {answer}")
    assert clients.predicted_tokens == answer.cached_tokens, json.dumps(body)
    return answer
