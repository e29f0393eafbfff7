"""Takes the promised names from a release's manual, and keeps those that the release shows."""

import re

import trio

from tests.released import FIXTURES
from tests.released.observed import observe
from tests.released.refusals import refusals
from tests.support.command import warmroute
from tests.support.store import Store

MANUAL = FIXTURES / "manual"
FOR_DEVELOPERS = ("architecture.md", "testing.md")
WITHDRAWN = {"reservation_id"}  # the changelog names each
TABLES = {  # configuration.md's, by the name in their markers
    "top": "",
    "workers": "workers.",
    "discovery": "discovery.",
    "kubernetes": "discovery.kubernetes.",
    "models": "models.m.",
    "shared_cache": "models.m.shared_cache.",
    "policies": "policy_settings.",
    "client_keys": "client_keys.",
    "queue_classes": "queue_classes.gold.",
    "cluster": "cluster.",
}


def promised(name):
    return (MANUAL / name).read_text().splitlines()


def _write(name, lines):
    (MANUAL / name).write_text("".join(f"{line}\n" for line in sorted(set(lines))))


async def record_manual(nursery, folder, source):
    pages = [source / "README.md", *(source / "docs").glob("*.md")]
    text = "".join(page.read_text() for page in pages if page.name not in FOR_DEVELOPERS)
    names = set(re.findall(r"[\w/-]+", text + text.lower())) - WITHDRAWN

    plugins = (source / "docs" / "plugins.md").read_text()
    for language, name in (("python", "plugin.py.txt"), ("toml", "plugin.toml")):
        (MANUAL / name).write_text(re.search(rf"```{language}\n(.*?)```", plugins, re.S)[1])
    _write("settings.txt", _settings((source / "docs" / "configuration.md").read_text()))
    _write("flags.txt", [line async for line in _flags(names)])
    with Store() as store:
        shown = await observe(nursery, folder, store)
    for name, lines in (("shown.txt", shown), ("refusals.txt", await refusals(nursery, folder))):
        _write(name, (line for line in lines if line.split()[-1] in names))


def _settings(page):
    """Each one's place in the file, and its default if it has one."""
    for table, rows in re.findall(r"<!-- table: (\w+) -->(.*?)<!-- end -->", page, re.S):
        for key, default in re.findall(r"^\| `(\w+)` \| (?:`(.*?)`)?", rows, re.M):
            yield f"{TABLES[table]}{key} {default}".strip()


async def _flags(names):
    """Each command's own, with a value if it takes one."""
    for command in ("serve", "bridge", "demo", "check", "status", "replay"):
        done = await trio.run_process(warmroute(command, "--help"), capture_stdout=True)
        own = re.split(r"^settings:", done.stdout.decode(), flags=re.M)[-1 * (command == "bridge")]
        for flag, value in re.findall(r"^  (--[\w-]+)(?: \[?\{?([\w=]+))?", own, re.M):
            if flag in names:
                yield f"{command} {flag} {'1' if value.isupper() else value}".strip()
