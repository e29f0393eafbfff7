"""What the importable warmroute declares, as one line for each promise."""

import argparse
import importlib
import inspect
import re
import tomllib
from pathlib import Path

import msgspec
from msgspec import inspect as types
from prometheus_client.metrics import MetricWrapperBase

import messages.config
from actors.selector import policy, policy_settings_types
from router.bridge import BridgeSettings
from router.commands.cli import COMMANDS
from router.daemon import Metrics
from router.sim.settings import EngineSettings

ROOT = Path(messages.__file__).parents[1]


def flags():
    for name in COMMANDS:
        parser = argparse.ArgumentParser()
        importlib.import_module(f"router.commands.{name}").add_arguments(parser)
        for action in parser._actions:
            flag = f"{name} {'/'.join(action.option_strings) or action.dest}"
            yield f"{flag} takes {1 if action.nargs is None else action.nargs}"
            yield from (f"{flag} may be {choice}" for choice in action.choices or ())
            if not action.required:
                yield f"{flag} is optional"
            if action.default not in (argparse.SUPPRESS, None):
                yield f"{flag} = {action.default}"


def settings():
    structs = {"": messages.config.Config, "bridge.": BridgeSettings, "sim.": EngineSettings}
    structs |= {f"policy.{name}.": each for name, each in policy_settings_types().items()}
    for prefix, struct in structs.items():
        yield f"{prefix}* exists"
        yield from _accepted(prefix.rstrip("."), types.type_info(struct))


def _accepted(key, kind):
    match kind:
        case types.Metadata():
            yield from _accepted(key, kind.type)
        case types.UnionType():
            for each in kind.types:
                yield from _accepted(key, each)
        case types.StructType():
            for field in kind.fields:
                name = f"{key}.{field.name}".lstrip(".")
                if field.default is not msgspec.NODEFAULT:
                    yield f"{name} = {msgspec.json.encode(field.default).decode()}"
                yield from _accepted(name, field.type)
        case types.CollectionType():
            yield from _accepted(f"{key}[]", kind.item_type)
        case types.DictType():
            yield from _accepted(f"{key}.*", kind.value_type)
        case types.LiteralType():
            yield from (f"{key} may be {value}" for value in kind.values)
        case _:
            bounds = {k: v for k, v in msgspec.structs.asdict(kind).items() if v is not None}
            yield f"{key} may be {type(kind).__name__} {bounds or ''}".strip()


def plugin_interface():
    """The two modules' names, and the attributes of all that a plugin can reach from them."""
    waiting, seen = [], set()
    for module in (policy, messages.config):
        for name, value in vars(module).items():
            home = getattr(value, "__module__", "")
            borrowed = callable(value) and not home.startswith(("actors", "messages"))
            is_alias = hasattr(value, "__origin__")
            if name[0] != "_" and not inspect.ismodule(value) and (is_alias or not borrowed):
                yield f"{module.__name__}.{name}"
                waiting.append(value)
    booking = importlib.import_module("messages.routing")
    fleet = importlib.import_module("messages.fleet")
    waiting += [booking.Prompt, booking.Leg, booking.Constraints, fleet.Worker, fleet.WorkerFacts]
    for value in waiting:
        if inspect.isfunction(value) and value.__module__.startswith(("actors", "messages")):
            yield f"{value.__name__}({', '.join(inspect.signature(value).parameters)})"
        elif inspect.isclass(value) and value not in seen:
            seen.add(value)
            if value.__module__.startswith(("actors", "messages")):
                yield from _attributes(value)


def _attributes(cls):
    assigned = re.findall(r"self\.([a-z]\w*)(?:: [^=]+)? =", inspect.getsource(cls))
    for name in {*dir(cls), *assigned, *getattr(cls, "__members__", ())}:
        if name[0] != "_" and not hasattr(int, name):
            yield f"{cls.__name__}.{name}"
        if inspect.isfunction(method := getattr(cls, name, None)) and name[0] != "_":
            yield f"{cls.__name__}.{name}({', '.join(inspect.signature(method).parameters)})"


def instruments():
    """A running router shows the labels of only those that it has counted."""
    for each in vars(Metrics()).values():
        if isinstance(each, MetricWrapperBase):
            yield f"{each._name} {sorted(each._labelnames)}"


def packaging():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    yield f"{project['name']} runs on Python {project['requires-python']}"
    yield from (f"script {name}" for name in project["scripts"])
    for requirement in project["dependencies"]:
        if ";" not in requirement:
            yield "brings " + re.match(r"[\w.-]+", requirement)[0]


DECLARED = (flags, settings, plugin_interface, instruments, packaging)
