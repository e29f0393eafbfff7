"""Runs the commands that call the admin port."""

import os
from functools import partial

import trio

from tests.support.command import warmroute


async def command(*arguments, token=""):
    done = await trio.run_process(
        warmroute(*arguments),
        env=os.environ | {"WARMROUTE_ADMIN_TOKEN": token},
        capture_stdout=True,
        capture_stderr=True,
        check=False,
    )
    return done.returncode, (done.stdout + done.stderr).decode()


status = partial(command, "status")
