"""Every flag of the other routers, with its default or each of its choices.

`python -m tests.router.config.peer_flags` installs them, and records that again.
"""

import subprocess

from tests.bench.peers import VERSIONS, install
from tests.support.paths import ROOT

PEERS = ("smg", "vllm-router")

_LIST_FLAGS = """
import argparse, importlib, sys
parser = argparse.ArgumentParser(add_help=False)
importlib.import_module(sys.argv[1] + ".router_args").RouterArgs.add_cli_args(parser)
for action in parser._actions:
    usual = action.default if isinstance(action.default, (str, int, float)) else "VALUE"
    values = [""] if action.nargs == 0 else action.choices or [usual]
    for flag in action.option_strings:
        print(flag, *sorted(filter(None, map(str, values))))
"""


def _recording(peer):
    return ROOT / "tests" / "fixtures" / "flags" / f"{peer}-{VERSIONS[peer]}.txt"


def recorded(peer):
    """Each flag's values, of which a switch has none. VALUE stands for any."""
    lines = map(str.split, _recording(peer).read_text().splitlines())
    return {flag: values for flag, *values in lines}


def record(peer, python):
    command = [python, "-c", _LIST_FLAGS, peer.replace("-", "_")]
    _recording(peer).write_bytes(subprocess.check_output(command))


if __name__ == "__main__":
    for name in PEERS:
        record(name, install(name) / "python")
