"""Runs `warmroute status`."""

import os

import trio

from tests.support.command import warmroute


async def status(*arguments, token=""):
    done = await trio.run_process(
        warmroute("status", *arguments),
        env=os.environ | {"WARMROUTE_ADMIN_TOKEN": token},
        capture_stdout=True,
        capture_stderr=True,
        check=False,
    )
    return done.returncode, (done.stdout + done.stderr).decode()
