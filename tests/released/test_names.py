"""Each name that ae8ee81's manual shows still works. `record.py` took them from that release."""

import argparse
import importlib
import json
import re
import tomllib
from contextlib import suppress

import pytest

from tests.released.manual import MANUAL, promised
from tests.released.observed import CHAT, observe
from tests.released.programs import listed, loaded, serving
from tests.released.refusals import refusals
from tests.support.client import document
from tests.support.cluster import start_worker
from tests.support.plugins import install
from tests.support.store import Store, needs_redis
from tests.support.waiting import eventually

FLAG_PREFIXES = {"": "", "policy_settings": "", "cluster": "cluster_"}  # by table
AGENTS = [  # their headers, and what a plugin learns from them besides the session
    ({"x-dynamo-session-id": "a", "x-dynamo-parent-session-id": "b"}, [True, "subagent"]),
    ({"x-dynamo-session-id": "a", "x-dynamo-session-final": "true"}, [False, "is_last"]),
    ({"x-claude-code-session-id": "a", "x-claude-code-agent-id": "b"}, [True, "subagent"]),
    (
        {"x-claude-code-session-id": "a", "x-claude-code-context-compacted": "true"},
        [False, "starts_afresh"],
    ),
    (
        {"x-claude-code-session-id": "a", "x-claude-code-request-class": "compaction"},
        [False, "is_last"],
    ),
    (
        {"thread-id": "a", "x-codex-turn-metadata": '{"request_kind": "compaction"}'},
        [False, "is_last"],
    ),
    ({"thread-id": "a", "x-openai-subagent": "review"}, [False, "subagent"]),
    ({"thread-id": "a", "x-codex-parent-thread-id": "b"}, [True, "subagent"]),
    ({"x-session-affinity": "a", "x-parent-session-id": "b"}, [True, "subagent"]),
]


def as_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f'"{key}" = {as_toml(item)}' for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(as_toml, value)) + "]"
    return json.dumps(value)


@pytest.fixture
def load(tmp_path):
    def load(data, *flags):
        lines = (f"{key} = {as_toml(value)}\n" for key, value in data.items())
        (path := tmp_path / "warmroute.toml").write_text("".join(lines))
        return loaded("--config", path, *flags)

    return load


@pytest.mark.parametrize("line", promised("settings.txt"))
def test_a_setting_and_its_flag(load, line):
    place, _, default = line.partition(" ")
    *tables, key = place.split(".")
    table = data = tomllib.loads((MANUAL / "optional.toml").read_text())
    for name in tables:
        several = table[name] if isinstance(table[name], list) else [table[name]]
        table = next((each for each in several if key in each), several[0])
    if default:
        with suppress(ValueError):
            default = json.loads(default)
        table[key] = default
    elif key == "classifier":
        return  # it names a plugin, so the plugin's tests set it
    expected, value = load(data), table.pop(key)
    words = value if isinstance(value, list) else [value]
    prefix = FLAG_PREFIXES.get(".".join(tables))
    if prefix is not None and key != "version" and not isinstance(words[0], dict):
        flag = f"{prefix}{key}".replace("_", "-")
        flags = (
            [f"--{'' if value else 'no-'}{flag}"] if type(value) is bool else [f"--{flag}", *words]
        )
        assert load(data, *flags) == expected


@pytest.mark.parametrize("line", promised("flags.txt"))
def test_a_commands_flag(line):
    command, *words = line.split()
    parser = argparse.ArgumentParser(allow_abbrev=False)
    importlib.import_module(f"router.commands.{command}").add_arguments(parser)
    required = ["--source", "tcp://a:1"] if command == "bridge" else []
    assert parser.parse_known_args([*required, *words])[1] == []


def assert_kept(name, today):
    broken = [line for line in promised(name) if line not in today]
    assert not broken, "\n".join(["No longer true:", *broken])


@needs_redis
async def test_routes_headers_fields_and_metrics(nursery, tmp_path):
    with Store() as store:
        assert_kept("shown.txt", await observe(nursery, tmp_path, store))


async def test_refusals(nursery, tmp_path):
    assert_kept("refusals.txt", await refusals(nursery, tmp_path))


async def test_the_routing_key_header(nursery, tmp_path):
    workers = [await start_worker(nursery, "none") for _ in range(3)]
    async with serving(
        nursery, tmp_path, listed(workers), "--policy", "consistent_hashing"
    ) as router:

        async def worker_for(key, text):
            return (await router.client.chat(text, {"x-routing-key": str(key)})).worker

        assert len({await worker_for("same", f"{n}") for n in range(20)}) == 1
        assert len({await worker_for(n, "same") for n in range(20)}) > 1


async def test_the_plugin_example(nursery, tmp_path):
    project = tomllib.loads((MANUAL / "plugin.toml").read_text())["project"]
    install(tmp_path, "thrifty", (MANUAL / "plugin.py.txt").read_text(), project["entry-points"])
    large, small = [await start_worker(nursery, "none") for _ in range(2)]
    settings = (
        f'min_initial_workers = 2\n[[workers]]\nurl = "{large.url}"\nlabels = {{ price = "50" }}\n'
        f'[[workers]]\nurl = "{small.url}"\nlabels = {{ small = "yes" }}\n'
    )
    flags = ("--policy", "thrifty", "--small-max-tokens", 1000, "--classifier", "short_first")
    async with serving(nursery, tmp_path, settings, *flags) as router:
        client = router.client
        workers = [(await client.chat(document(n, n))).worker for n in (200, 800, 1500)]
        assert workers == [small.url, small.url, large.url]
        huge = await client.post(CHAT, client.chat_body("word " * 50_000))
        assert (huge.status, huge.json["error"]["code"]) == (400, "request_rejected")


async def test_the_plugin_interface_and_agents_headers(nursery, tmp_path):
    entry_points = {
        "warmroute.policies": {"reader": "reader:POLICY"},
        "warmroute.classifiers": {"reader": "reader:classify"},
    }
    install(tmp_path, "reader", (MANUAL / "reader.py.txt").read_text(), entry_points)
    workers, flags = [await start_worker(nursery)], ("--policy", "reader", "--classifier", "reader")
    async with serving(nursery, tmp_path, listed(workers), *flags) as router:
        for headers, _ in AGENTS:
            await router.client.chat("Hello", headers, max_tokens=100)
        await eventually(lambda: router.output.count("plugin released") == len(AGENTS))
        assert "Traceback" not in router.output
        assert router.output.count("plugin booked") == len(AGENTS)
        assert "plugin progressed" in router.output
        learnt = map(json.loads, re.findall("plugin agent (.*)", router.output))
        assert list(learnt) == [[True, *expected] for _, expected in AGENTS]
