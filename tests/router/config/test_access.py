import pytest

from router.config import access
from router.config.convert import ConfigError
from tests.router.config.files import WORKER, load

WIDE = 'host = "0.0.0.0"\n'


def risks(folder, text):
    config = load(folder, text)
    return [risk.detail for risk in access.risks(config, [config.host])]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (WORKER + 'api_key = "hunter2"', "api_key under the worker http://a is sent to it"),
        (WIDE, "beyond loopback"),
    ],
)
def test_a_likely_mistake_is_named_without_its_secret(tmp_path, text, expected):
    [detail] = risks(tmp_path, text)
    assert expected in detail and "hunter2" not in detail


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('api_key = "$hunter2"', "api_key: looks like a variable's name"),
        ('api_key = "${INDIRECT}"', "api_key: looks like"),
        ('admin_token = "%hunter2%"', "admin_token: looks like"),
        ('client_keys = [{name = "a", key = "$(hunter2)"}]', "client_keys[0].key: looks"),
        (WORKER + 'api_key = "$hunter2"', "workers[0].api_key: looks"),
        (WIDE + WORKER + 'api_key = "hunter2"', "set api_key above the file's first [table]"),
        ('api_key = "hunter2"\nallow_anonymous = true', "allow_anonymous: cannot be true beside"),
    ],
)
def test_what_would_let_anyone_in_is_refused(tmp_path, text, expected):
    with pytest.raises(ConfigError) as raised:
        load(tmp_path, text, INDIRECT="$hunter2")
    assert expected in str(raised.value) and "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    "text",
    [
        "",
        WORKER,
        'api_key = "k"\n' + WIDE + WORKER + 'api_key = "$2b$x"',
        "allow_anonymous = true\n" + WIDE + WORKER + 'api_key = "k"',
    ],
)
def test_sound_files_get_no_warning(tmp_path, text):
    assert risks(tmp_path, text) == []


@pytest.mark.parametrize("saved", [b"s3cret", b" s3cret\r\n\r\n", "s3cret\n".encode("utf-16")])
def test_a_secret_comes_from_a_file_however_it_was_saved(tmp_path, saved):
    (tmp_path / "key").write_bytes(saved)
    assert load(tmp_path, f'api_key = "${{file:{tmp_path}/key}}"').api_key == "s3cret"
    assert load(tmp_path, 'api_key = "${file:${AT}/key}"', AT=str(tmp_path)).api_key == "s3cret"


@pytest.mark.parametrize(
    ("saved", "expected"),
    [
        (None, "No such file"),
        (b"\n", "is empty"),
        (b"hunter2\nhunter3\n", "only printable ASCII"),
        (b"hunter2\xff", "save it as UTF-8"),
    ],
)
def test_a_bad_file_of_a_secret_is_named_and_not_shown(tmp_path, saved, expected):
    if saved:
        (tmp_path / "key").write_bytes(saved)
    with pytest.raises(ConfigError, match=f"api_key: .*{expected}") as raised:
        load(tmp_path, f'api_key = "${{file:{tmp_path}/key}}"')
    assert "hunter2" not in str(raised.value)
