"""`warmroute demo`: takes the flags of `serve`."""

import argparse
from functools import partial

import trio

from router.commands import raise_descriptor_limit, until_stopped
from router.commands.flag_report import parse_or_refuse
from router.config.convert import ConfigError
from router.config.loader import add_config_arguments, load_config
from router.process.logs import configure_logs
from router.sim.demo import run_demo
from router.sim.demo_agents import AGENTS, run_agents_demo

_MOST_AGENTS = 200

parse = parse_or_refuse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--agents",
        metavar="N",
        type=int,
        nargs="?",
        const=AGENTS,
        help=f"Simulate coding agents instead of chats: {AGENTS} unless N is given, which is more "
        "than the caches can keep. Add --cache-wait-secs 0 to see them thrash.",
    )
    add_config_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    config, agents = load_config(arguments), arguments.agents
    if agents is not None and not 1 <= agents <= _MOST_AGENTS:
        raise ConfigError("--agents", f"must be from 1 to {_MOST_AGENTS}")
    configure_logs(config.log_level, config.log_format)
    raise_descriptor_limit()
    demo = partial(run_agents_demo, config, agents) if agents else partial(run_demo, config)
    trio.run(until_stopped, demo)
    return 0
