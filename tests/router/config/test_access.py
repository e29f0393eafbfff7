import pytest

from router.config import access
from tests.router.config.test_loader import WORKER, load

CLOSED = 'api_key = "k"\nadmin_token = "t"\n'


def risks(folder, text, before=None):
    before = before and load(folder, before)
    config = load(folder, text)
    return [risk.detail for risk in access.risks(config, [config.host], before)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (WORKER + 'api_key = "hunter2"', "api_key under the worker http://a is sent to that"),
        ('host = "0.0.0.0"', "beyond loopback"),
        ('api_key = "hunter2"', "admin port"),
        ('client_keys = [{name = "a", key = "hunter2"}]', "admin port"),
        ('admin_token = "t"\napi_key = "$hunter2"', "api_key looks like a variable's name"),
        ('admin_token = "%hunter2%"', "admin_token looks like"),
        (CLOSED + 'client_keys = [{name = "a", key = "$hunter2"}]', "client_keys[0].key looks"),
        (CLOSED + WORKER + 'api_key = "$hunter2"', "api_key of the worker http://a looks"),
    ],
)
def test_a_likely_mistake_is_named_without_its_secret(tmp_path, text, expected):
    [detail] = risks(tmp_path, text)
    assert expected in detail and "hunter2" not in detail


@pytest.mark.parametrize(
    "text", ["", WORKER, CLOSED + 'host = "0.0.0.0"\n' + WORKER + 'api_key = "$2b$x"']
)
def test_sound_files_get_no_warning(tmp_path, text):
    assert risks(tmp_path, text, before=text) == []
