"""A restarted router remembers an engine's cache, unless the engine has restarted too."""

from tests.real.engines.isolation import ask, new_prompt
from tests.real.engines.servers import Router, wait_until


def check_remembering(folder, engine):
    config = f'state_dir = "{folder}/state"\n[[workers]]\nurl = "{engine.url}"\nkv_events = "off"'
    prompt, saved = new_prompt() * 5, folder / "state" / "memory.bin"

    def ask_a_new_router():
        with Router(folder, config) as router:
            router.wait_ready("/readiness")
            reply = ask(router, "", "/v1/completions", prompt)
            saved.unlink(missing_ok=True)
            wait_until(saved.exists)
        return reply.predicted > 0, reply.cached > 0

    engine.wait_ready()
    assert ask_a_new_router() == (False, False)
    assert ask_a_new_router() == (True, True)
    engine.kill()
    engine.start()
    engine.wait_ready()
    assert ask_a_new_router() == (False, False)
