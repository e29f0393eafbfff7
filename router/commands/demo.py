"""`warmroute demo`: takes the flags of `serve`."""

import argparse
from functools import partial

import trio

from router.commands import raise_descriptor_limit, until_stopped
from router.config.loader import add_config_arguments, load_config
from router.process.logs import configure_logs
from router.sim.demo import run_demo

add_arguments = add_config_arguments


def run(arguments: argparse.Namespace) -> int:
    config = load_config(arguments)
    configure_logs(config.log_level, config.log_format)
    raise_descriptor_limit()
    trio.run(until_stopped, partial(run_demo, config))
    return 0
