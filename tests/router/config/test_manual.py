import re

from messages.config import Config
from router.config.loader import policy_settings
from router.config.schema import settings_of
from tests.router.config.files import load
from tests.router.config.manual import MIGRATING, PAGE, filled, filled_with_flags


def test_the_tables_match_the_structs():
    page = PAGE.read_text()
    assert page == filled(page), "run `make docs`"


def test_the_other_routers_flags_match_their_table():
    page = MIGRATING.read_text()
    assert page == filled_with_flags(page), "run `make docs`"


def test_every_setting_has_a_row_or_a_section():
    named = set(re.findall(r"^(?:\| `|## .*`\[+)(\w+)", PAGE.read_text(), re.M))
    assert named >= settings_of(Config).keys() | policy_settings().keys()


def test_the_example_loads(tmp_path):
    example = re.search(r"```toml\n(.*?)```", PAGE.read_text(), re.S)[1]
    config = load(tmp_path, example, WARMROUTE_API_KEY="k")
    assert (config.api_key, config.workers[0].labels) == ("k", {"pool": "long"})
