"""Fills the manual's tables of settings, and of other routers' flags. `make docs` runs it."""

from collections import defaultdict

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
from router.config.flags import COMMON_SETTINGS, spelled
from router.config.migration.table import rules
from router.config.schema import settings_of
from router.daemon import RESTART_SETTINGS
from tests.support.paths import ROOT

PAGE = ROOT / "docs" / "configuration.md"
MIGRATING = ROOT / "docs" / "migrating.md"

# Each of these has a section of its own.
TABLES = {
    "cluster",
    "workers",
    "discovery",
    "models",
    "policy_settings",
    "client_keys",
    "queue_classes",
}


def default_of(setting):
    if setting.required:
        return "required"
    return "" if setting.default in (None, "", (), {}) else f"`{spelled(setting.default)}`"


def meaning_of(setting):
    """The description, with what the default does not show: the choices, or a small maximum."""
    sentences, kind = [setting.shape.description], setting.shape.type
    if len(getattr(kind, "values", ())) > 1:
        sentences.append("One of " + ", ".join(f"`{value}`" for value in kind.values) + ".")
    if (most := getattr(kind, "le", None)) and most <= 1024:
        sentences.append(f"At most {most:g}.")
    return " ".join(sentences)


def table(settings, flags=False, restart=()):
    lines = [f"| {'Flag' if flags else 'Key'} | Default | Meaning |\n", "|---|---|---|\n"]
    for setting in settings:
        name = f"`{setting.flag if flags else setting.name}`" + "\\*" * (setting.name in restart)
        lines.append(f"| {name} | {default_of(setting)} | {meaning_of(setting)} |\n")
    return "".join(lines)


def struct_table(struct, **options):
    return table(settings_of(struct).values(), **options)


def policy_tables():
    """A table for each policy that has settings of its own."""
    tables, seen = [], set()
    for policy, struct in sorted(policy_settings_types().items()):
        if own := [setting for name, setting in settings_of(struct).items() if name not in seen]:
            tables.append(f"For `{policy}`:\n\n{table(own)}")
            seen.update(settings_of(struct))
    return "\n".join(tables)


def filled(page):
    top, sources = settings_of(Config), settings_of(DiscoverySettings)
    others = [name for name in top if name not in TABLES and name not in COMMON_SETTINGS]
    tables = {
        "common": table(map(top.get, COMMON_SETTINGS), restart=RESTART_SETTINGS),
        "top": table(map(top.get, others), restart=RESTART_SETTINGS),
        "workers": struct_table(WorkerSpec),
        "discovery": table(map(sources.get, DiscoverySettings.__annotations__)),
        "kubernetes": struct_table(KubernetesPods),
        "models": struct_table(ModelSettings),
        "shared_cache": struct_table(SharedCache),
        "policies": policy_tables(),
        "client_keys": struct_table(ClientKey),
        "queue_classes": struct_table(QueueClass),
        "cluster": struct_table(ClusterSettings),
        "bridge": struct_table(BridgeSettings, flags=True),
    }
    return with_tables(page, tables)


def flag_row(rule):
    flags = ", ".join(f"`{flag}`" for flag in rule.flags)
    if rule.values:
        flags += " with " + " or ".join(f"`{each}`" if each else "no value" for each in rule.values)
    if rule.program and rule.verdict != "other_default":
        flags += f" of {rule.program}"
    advice = f"Write `{rule.write}`. {rule.note}" if rule.write else rule.note
    return f"| {flags} | {advice.strip() or 'The same.'} |\n"


def filled_with_flags(page):
    tables = defaultdict(lambda: "| Flags | In warmroute |\n|---|---|\n")
    for rule in rules():
        tables[rule.verdict] += flag_row(rule)
    return with_tables(page, tables)


def with_tables(page, tables):
    for name, text in tables.items():
        before, marker, rest = page.partition(f"<!-- table: {name} -->\n")
        page = before + marker + text + rest[rest.index("<!-- end -->") :]
    return page


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text()))
    MIGRATING.write_text(filled_with_flags(MIGRATING.read_text()))
