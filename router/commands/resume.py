"""`warmroute resume`: undoes `warmroute drain`."""

import argparse
from functools import partial

from messages.admin import WorkerView
from router.commands.admin_port import AdminPort
from router.commands.drain import add_worker_arguments, path_of, run_on_worker
from router.commands.terminal import print_lines, printable

add_arguments = add_worker_arguments


def run(arguments: argparse.Namespace) -> int:
    return run_on_worker(partial(_resume, AdminPort(arguments), arguments.worker))


async def _resume(port: AdminPort, name: str) -> int:
    worker = await port.call("PATCH", path_of(name), WorkerView, {"draining": False})
    if worker.withdrawn:
        raise OSError(printable(f"{worker.url} stays drained: {worker.origin} has withdrawn it"))
    print_lines([f"{worker.url} is resumed, and its status is {worker.status}."])
    return 0
