import re
import shlex

from actors.runtime.replies import ask
from messages.config import Config
from messages.supervision import InspectSupervisor
from router.sim import demo, demo_agents
from tests.support.client import Client
from tests.support.command import running, warmroute
from tests.support.waiting import eventually


async def test_the_demo_serves_its_curl_line_and_runs_a_drill(nursery, capsys, monkeypatch):
    monkeypatch.setattr(demo, "FIRST_DRILL_SECS", 0)
    daemon = await nursery.start(demo.run_demo, Config(port=0, admin_port=0))
    printed = capsys.readouterr().out
    assert daemon.admin_url in printed
    words = shlex.split(printed[printed.index("curl ") :].partition("\n\n")[0])
    client, path = Client(nursery, daemon.url), words[2].removeprefix(daemon.url)

    async def hits_the_cache():
        reply = await client.post(path, words[-1].encode())
        return reply.predicted_tokens == reply.cached_tokens > 0

    async def drilled():
        status = await ask(daemon.core.supervisor, InspectSupervisor)
        return status.failures.get("subscriber") == {"drill": 1}

    await eventually(hits_the_cache)
    await eventually(drilled)
    await eventually(hits_the_cache)
    logged = printed + "".join(capsys.readouterr())
    assert "worker degraded" not in logged


async def test_the_command_prints_no_debug_lines():
    async with running(warmroute("demo", "--port", 0, "--admin-port", 0)) as program:
        await eventually(lambda: "Ctrl-C" in program.output, timeout=60)
        assert "debug" not in program.output


async def test_the_agents_take_turns_and_their_progress_is_printed(nursery, capsys, monkeypatch):
    monkeypatch.setattr(demo_agents, "REPORT_SECS", 0.2)
    config = Config(port=0, admin_port=0, api_key="key")
    daemon = await nursery.start(demo_agents.run_agents_demo, config, demo_agents.AGENTS)
    await eventually(lambda: re.search(r"turns a second +9\d% cache hits", capsys.readouterr().out))
    token = {"authorization": f"Bearer {daemon.dashboard_url.partition('#token=')[2]}"}
    admin = Client(nursery, daemon.admin_url, headers=token)
    decisions = (await admin.get("/explanations")).json["decisions"]
    assert decisions and all(decision["session"] for decision in decisions)
