"""`${NAME}` and `${file:PATH}`, with which a secret stays out of the configuration."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from router.config.convert import ConfigError, Referenced, subkey
from router.config.text import read_text

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_REFERENCE = re.compile(
    rf"\$\$\{{|\$\{{(?:(?P<variable>{_NAME})\}}|file:(?P<path>(?:[^{{}}]|\{{{_NAME}\}})+)\}})?"
)
# How shells, Kubernetes and Windows write a variable.
_OTHER_SPELLINGS = re.compile(r"\$(env:)?[A-Za-z_]\w*|\$\(.+\)|%\w+%")


def expand(value: Any, environment: Mapping[str, str], key: str = "") -> Any:
    """Replace the references in every text. `$${` stands for a literal `${`."""
    if isinstance(value, dict):
        return {name: expand(item, environment, subkey(key, name)) for name, item in value.items()}
    if isinstance(value, list):
        return [expand(item, environment, f"{key}[{i}]") for i, item in enumerate(value)]
    if not isinstance(value, str) or "${" not in value:
        return value

    def lookup(reference: re.Match[str]) -> str:
        if reference[0] == "$${":
            return "${"
        if path := reference["path"]:
            return _read(expand(path.strip(), environment, key), key)
        if not (name := reference["variable"]):
            spellings = "${NAME} or ${file:PATH}, and a literal '${' as '$${'"
            raise ConfigError(key, f"write a reference as {spellings}")
        if not environment.get(name, "").strip():
            raise ConfigError(key, f"the environment variable {name} is unset or empty")
        return environment[name]

    return Referenced(_REFERENCE.sub(lookup, value))


def refuse_unexpanded(secret: str | None, key: str) -> None:
    """Anyone could guess it, since the variable's very name would be the secret."""
    if secret and _OTHER_SPELLINGS.fullmatch(secret):
        raise ConfigError(key, "looks like a variable's name; write it as ${NAME}")


def _read(path: str, key: str) -> str:
    try:
        content = read_text(Path(path)).strip()
    except OSError as error:
        raise ConfigError(key, f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise ConfigError(key, f"cannot read {path}: {error}") from None
    if not content:
        raise ConfigError(key, f"{path} is empty")
    return content
