import pytest

from tests.router.prompts.conftest import folder
from tests.support.browser import open_browser
from tests.support.faults import real_tokenizer, wrong_template
from tests.support.store import Store
from tests.support.systemd import manager

__all__ = ["folder", "manager", "real_tokenizer", "wrong_template"]


@pytest.fixture
def store():
    with Store() as server:
        yield server


@pytest.fixture
def key(tmp_path):
    (tmp_path / "key").write_text("0123456789abcdef" * 4 + "\n")
    return str(tmp_path / "key")


@pytest.fixture
async def browser(tmp_path):
    async with open_browser(tmp_path / "chromium") as opened:
        yield opened
        assert opened.complaints == []
