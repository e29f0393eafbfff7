import os
import re
import subprocess

import pytest

from messages.config import Config
from router.config.flags import COMMON_SETTINGS
from router.config.loader import policy_settings
from router.config.schema import is_table, settings_of
from tests.support.command import warmroute


def printed_by(flag, command="serve"):
    environment = os.environ | {"COLUMNS": "100"}
    return subprocess.check_output(warmroute(command, flag), env=environment, text=True)


def flags_in(text):
    return set(re.findall(r"^  (--[\w-]+)", text, re.M))


def test_help_shows_the_common_settings_on_one_screen():
    text = printed_by("--help")
    common = {settings_of(Config)[name].flag for name in COMMON_SETTINGS}
    assert flags_in(text) == common | {"--config", "--help-all"}
    assert len(text.splitlines()) <= 45


@pytest.mark.parametrize("command", ["check", "demo"])
def test_other_commands_add_only_their_own_flags_to_that_help(command):
    own = flags_in(printed_by("--help-all", command)) - flags_in(printed_by("--help-all"))
    assert own and flags_in(printed_by("--help", command)) == flags_in(printed_by("--help")) | own


def test_help_all_shows_every_setting():
    settings = settings_of(Config) | policy_settings()
    flags = {setting.flag for setting in settings.values() if not is_table(setting.shape)}
    others = {"--config", "--prefill", "--model-alias", "--cluster-url"}
    assert flags_in(printed_by("--help-all")) >= flags - {"--version"} | others
