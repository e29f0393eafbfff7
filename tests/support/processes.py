"""Finds a daemon's gateway processes, and adds up their metrics."""

import os
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.support.command import children_of


def gateway_pids(parent=None):
    """By number."""
    found = {}
    for pid in children_of(parent or os.getpid()):
        words = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
        if "router.multiprocess" in words:
            found[int(words[words.index("router.multiprocess") + 1])] = pid
    return found


async def total(cluster, name, **labels):
    text = (await cluster.admin.get("/metrics")).body.decode()
    samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
    named = [s for s in samples if s.name == f"warmroute_{name}"]
    assert len({frozenset(s.labels.items()) for s in named}) == len(named)
    return sum(s.value for s in named if labels.items() <= s.labels.items())
