"""Finds policies and classifiers by name, and builds them from the configuration."""

from difflib import get_close_matches
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, get_args

import msgspec
from cachetools import FIFOCache

from actors.runtime.snapshots import Published
from actors.selector.classifier import Classifier, FleetClassifier
from actors.selector.policies import BUILT_IN
from actors.selector.policy import AnyPolicyType, Input, Part, Policy, PolicyType
from messages.config import Config, ModelSettings, Role, Settings

POLICY_GROUP = "warmroute.policies"
CLASSIFIER_GROUP = "warmroute.classifiers"

_NO_OVERRIDES = ModelSettings()
_MODELS_KEPT = 4096


def policy_name(config: Config, model: str, role: Role) -> str:
    own = config.models.get(model, _NO_OVERRIDES)
    for_role = {
        "prefill": own.prefill_policy or config.prefill_policy,
        "decode": own.decode_policy or config.decode_policy,
    }
    return for_role.get(role) or own.policy or config.policy


def build_policy(config: Config, model: str, role: Role) -> Policy:
    name = policy_name(config, model, role)
    kind = _policy_type(name)
    settings = _settings(name, kind, config, model)
    try:
        policy = kind.build(settings)
        inputs_of(policy)
    except Exception as error:
        raise ValueError(f"policy {name!r} cannot be built: {error!r}") from error
    return policy


def build_classifier(config: Config) -> Classifier | FleetClassifier | None:
    if config.classifier is None:
        return None
    installed = _installed(CLASSIFIER_GROUP)
    if config.classifier not in installed:
        raise ValueError(_unknown("classifier", config.classifier, list(installed)))
    classifier: Classifier | FleetClassifier = _load(installed[config.classifier])
    if not callable(classifier):
        raise ValueError(f"classifier {config.classifier!r} is not callable")
    return classifier


def parts_of(policy: Policy) -> tuple[Part, ...]:
    return (*policy.filters, *policy.scorers, policy.picker)


def inputs_of(policy: Policy) -> Input:
    inputs = Input.NONE
    for part in parts_of(policy):
        inputs |= part.inputs
    return inputs


def reads_cache(config: Config, model: str) -> bool:
    policies = (build_policy(config, model, role) for role in get_args(Role))
    return any(Input.CACHE in inputs_of(policy) for policy in policies)


class CacheReaders:
    """`reads_cache` under the current configuration, remembered for each model."""

    def __init__(self, config: Published[Config]) -> None:
        self._config = config
        self._known = FIFOCache[str, bool](_MODELS_KEPT)
        self._known_under = config.value

    def __call__(self, model: str) -> bool:
        config, known = self._config.value, self._known
        if config is not self._known_under:
            self._known_under = config
            known.clear()
        if model not in known:
            try:
                known[model] = reads_cache(config, model)
            except ValueError:  # its plugin fails to build, which the selector reports
                return True
        return known[model]


def policy_settings_types() -> dict[str, type[Settings]]:
    """A plugin that fails to load is left out here, and is an error only where it is used."""
    types = {}
    for name in (*BUILT_IN, *_installed(POLICY_GROUP)):
        try:
            types[name] = _policy_type(name).settings
        except ValueError:
            continue
    return types


def check_policies(config: Config) -> None:
    """Raises ValueError for an unknown name or a bad setting."""
    build_classifier(config)
    for model in ("", *config.models):
        for name, kind in BUILT_IN.items():
            _settings(name, kind, config, model)
        for role in get_args(Role):
            build_policy(config, model, role)


def _settings(name: str, kind: AnyPolicyType, config: Config, model: str) -> Settings:
    given = config.policy_settings | config.models.get(model, _NO_OVERRIDES).policy_settings
    own = {key: value for key, value in given.items() if key in kind.settings.__struct_fields__}
    try:
        settings: Settings = msgspec.convert(own, kind.settings)
    except msgspec.ValidationError as error:
        reason, _, path = str(error).partition(" - at `$")
        raise ValueError(f"policy_settings{path.rstrip('`')}: {reason} (for {name})") from None
    try:
        return kind.resolve(settings, config) if kind.resolve else settings
    except Exception as error:
        raise ValueError(f"policy_settings: {error} (for {name})") from error


def _policy_type(name: str) -> AnyPolicyType:
    installed = _installed(POLICY_GROUP)
    if name in BUILT_IN:
        if name in installed:
            raise ValueError(f"policy {name!r} is both built in and installed as a plugin")
        return BUILT_IN[name]
    if name not in installed:
        raise ValueError(_unknown("policy", name, [*BUILT_IN, *installed]))
    kind = _load(installed[name])
    if not isinstance(kind, PolicyType):
        raise ValueError(f"policy {name!r}: {installed[name].value} is not a PolicyType")
    return kind


@cache
def _installed(group: str) -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group=group)}


def _load(entry: EntryPoint) -> Any:
    try:
        return entry.load()
    except Exception as error:
        raise ValueError(f"plugin {entry.name!r} failed to load: {error!r}") from error


def _unknown(key: str, name: str, known: list[str]) -> str:
    near = get_close_matches(name, known, n=1)
    hint = f"did you mean {near[0]!r}?" if near else f"known: {', '.join(known) or 'none'}"
    return f"{key}: there is no {key} named {name!r}; {hint}"
