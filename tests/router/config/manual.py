"""Fills the tables of docs/configuration.md from the structs. `make docs` runs it."""

import re
from pathlib import Path

from actors.selector import policy_settings_types
from messages.config import (
    ClientKey,
    ClusterSettings,
    Config,
    DiscoverySettings,
    KubernetesPods,
    ModelSettings,
    QueueClass,
    SharedCache,
    WorkerSpec,
)
from router.bridge import BridgeSettings
from router.config.flags import spelled
from router.config.schema import describe, settings_of
from router.daemon import RESTART_SETTINGS

PAGE = Path(__file__).parents[3] / "docs" / "configuration.md"


def cells(setting):
    values = "secret text" if setting.shape.secret else describe(setting.shape)
    values = re.sub(r"text of .*", "text", values)
    if setting.required:
        default = "required"
    else:
        default = "" if setting.default in (None, (), {}) else f"`{spelled(setting.default)}`"
    return [default, re.sub(r"^an? (finite )?", "", values).replace("'", "`")]


def table(heads, rows):
    lines = [heads, ["---"] * len(heads), *rows]
    return "".join("| " + " | ".join(c.replace("|", "\\|") for c in row) + " |\n" for row in lines)


def struct_table(struct, flags=False, restart=(), only=None):
    rows = [
        [
            f"`{setting.flag if flags else name}`",
            *cells(setting),
            setting.shape.description + (" Needs a restart." if name in restart else ""),
        ]
        for name, setting in settings_of(struct).items()
        if only is None or name in only
    ]
    return table(["Flag" if flags else "Key", "Default", "Values", "Meaning"], rows)


def policy_table():
    readers = {}
    for policy, struct in sorted(policy_settings_types().items()):
        for name, setting in settings_of(struct).items():
            row = (f"`{name}`", *cells(setting), setting.shape.description)
            readers.setdefault(row, []).append(f"`{policy}`")
    rows = [[*row, ", ".join(policies)] for row, policies in readers.items()]
    return table(["Key", "Default", "Values", "Meaning", "Policies"], rows)


def filled(page):
    tables = {
        "top": struct_table(Config, restart=RESTART_SETTINGS),
        "workers": struct_table(WorkerSpec),
        "discovery": struct_table(DiscoverySettings, only=DiscoverySettings.__annotations__),
        "kubernetes": struct_table(KubernetesPods),
        "models": struct_table(ModelSettings),
        "shared_cache": struct_table(SharedCache),
        "policies": policy_table(),
        "client_keys": struct_table(ClientKey),
        "queue_classes": struct_table(QueueClass),
        "cluster": struct_table(ClusterSettings),
        "bridge": struct_table(BridgeSettings, flags=True),
    }
    for name, text in tables.items():
        before, marker, rest = page.partition(f"<!-- table: {name} -->\n")
        page = before + marker + text + rest[rest.index("<!-- end -->") :]
    return page


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text()))
