"""Loads a configuration from text."""

import argparse

import pytest

from router.config.convert import ConfigError
from router.config.loader import add_config_arguments, load_config


def load(folder, text="", *flags, **environment):
    path = folder / "warmroute.toml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    parser = argparse.ArgumentParser()
    add_config_arguments(parser)
    return load_config(parser.parse_args(["--config", str(path), *flags]), environment)


def refusal(folder, *arguments, **environment):
    with pytest.raises(ConfigError) as raised:
        load(folder, *arguments, **environment)
    assert "\n" not in str(raised.value)
    return str(raised.value)


WORKER = '[[workers]]\nurl = "http://a"\n'
