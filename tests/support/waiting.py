import inspect

import trio


async def eventually(check, timeout=30):
    """Poll `check`, plain or async, until it returns a truthy value, which is returned.

    A failed assertion counts as "not yet", and the last one is raised at the deadline.
    """
    deadline = trio.current_time() + timeout
    while True:
        try:
            result = check()
            if inspect.isawaitable(result):
                result = await result
            assert result, f"{check} gave {result!r} for {timeout} s"
            return result
        except AssertionError:
            if trio.current_time() > deadline:
                raise
        await trio.sleep(0.02)
