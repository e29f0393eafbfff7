"""Runs the router as its users do."""

import argparse
import os
from contextlib import asynccontextmanager

from router.config.loader import add_config_arguments, load_config
from tests.support.client import Client
from tests.support.command import free_ports, running, warmroute


@asynccontextmanager
async def serving(nursery, folder, settings, *flags):
    """`warmroute serve`, with the plugins in `folder`, and clients for its two ports."""
    port, admin_port = free_ports(2)
    path = folder / "warmroute.toml"
    path.write_text(f"port = {port}\nadmin_port = {admin_port}\n{settings}")
    environment = os.environ | {"PYTHONPATH": str(folder)}
    async with running(warmroute("serve", "--config", path, *flags), env=environment) as router:
        router.config, router.port = path, port
        router.client = Client(nursery, f"http://127.0.0.1:{port}")
        router.admin = Client(nursery, f"http://127.0.0.1:{admin_port}")
        await router.ready(router.client)
        yield router


def listed(workers):
    return f"min_initial_workers = {len(workers)}\n" + "".join(
        f'[[workers]]\nurl = "{each.url}"\nkv_events = "{each.spec.kv_events or "off"}"\n'
        for each in workers
    )


def loaded(*flags):
    """The configuration that `warmroute serve` would run with."""
    add_config_arguments(parser := argparse.ArgumentParser(allow_abbrev=False))
    return load_config(parser.parse_args(list(map(str, flags))))
