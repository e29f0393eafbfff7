import hmac

import pytest

from router.config.convert import ConfigError
from router.config.store import store_address
from router.storage.shared_key import load_shared_key
from tests.router.config.files import load


def test_flags_and_the_file_make_one_table(tmp_path):
    file = '[cluster]\nurl = "rediss://me:p%40ss@[::1]/2"\nname = "old"'
    cluster = load(tmp_path, file, "--cluster-name", "new").cluster
    address = store_address(cluster)
    assert (cluster.name, address.username, address.password) == ("new", "me", "p@ss")
    assert str(address) == "rediss://[::1]:6379/2" and "p@ss" not in repr(address)


@pytest.mark.parametrize(
    "url",
    [
        "http://:s3cret@127.0.0.1",
        "s3cret",
        "redis://:s3cret@",
        "redis://:s3cret/x@127.0.0.1",
        "redis://:s3cret@127.0.0.1:0",
        "redis://:s3cret@127.0.0.1/db",
        "redis://127.0.0.1?password=s3cret",
    ],
)
def test_a_bad_url_is_refused_and_not_repeated(tmp_path, url):
    with pytest.raises(ConfigError, match=r"^cluster\.url: must") as refusal:
        load(tmp_path, f'[cluster]\nurl = "{url}"')
    assert "s3cret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("reuse_port = true", r"reuse_port: needs \[cluster\] url"),
        ('[cluster]\nname = "a"', "cluster.url: is required"),
        ('[cluster]\nshared_key_path = "a"', "belongs above"),
    ],
)
def test_incomplete_settings_are_refused(tmp_path, file, message):
    with pytest.raises(ConfigError, match=message):
        load(tmp_path, file)


def test_a_key_file_gives_the_documented_seed_however_it_was_saved(tmp_path):
    path, secret = tmp_path / "key", b"0123456789abcdef" * 2
    expected = hmac.digest(secret, b"warmroute block keys", "sha256")[:8]
    for form in (b"%b%b", b"%b%b\n", b"%b\n%b\n", b"%b \r\n%b \r\n", b"\xef\xbb\xbf%b%b\r\n"):
        path.write_bytes(form % (secret[:16], secret[16:]))
        assert load_shared_key(str(path)).seed.to_bytes(8, "little") == expected
    path.write_bytes(binary := b"\xfe \n" * 16)
    expected = hmac.digest(binary, b"warmroute block keys", "sha256")[:8]
    assert load_shared_key(str(path)).seed.to_bytes(8, "little") == expected
    path.write_bytes(b"short")
    (tmp_path / "long").write_bytes(secret + b"\n" * 4096 + secret)
    for bad, message in (("key", "must hold 32"), ("long", "to 4095"), ("missing", "cannot read")):
        with pytest.raises(ConfigError, match=message):
            load_shared_key(str(tmp_path / bad))


def test_a_shared_caches_url_is_checked_and_normalised(tmp_path):
    file = '[models.m.shared_cache]\npage_size = 64\nurl = "{}"'
    config = load(tmp_path, file.format("HTTP://LocalHost:9003/"))
    assert config.models["m"].shared_cache.url == "http://localhost:9003"
    for bad in ("localhost:9003", "http://localhost:90030", "http://me:s3cret@localhost"):
        with pytest.raises(ConfigError, match=r"^models\.m\.shared_cache\.url: ") as refusal:
            load(tmp_path, file.format(bad))
        assert "s3cret" not in str(refusal.value)
