"""Judges every flag of a command line, and rewrites it for warmroute. No note holds a secret."""

import argparse
import re
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field, replace

from actors.selector import policy_settings_types
from router.config.convert import ConfigError, nearest
from router.config.loader import add_config_arguments, check_flag, flag_settings
from router.config.migration.table import (
    FlagRule,
    FlagVerdict,
    listed_flags,
    program_in,
    rule_for,
    rules,
)
from router.config.migration.words import GivenFlag, split_flags

STRAY_VALUE = "a value is not attached to any flag"
_LINK = re.compile(r"\[((?:`.*?`|[^]`])*)]\((.*?)\)")
_REFERENCE = re.compile(r"\$\{[^{}]+}")
_ENGINES_FLAG = "smg serve gives it to the engines that it starts. Start them yourself."


@dataclass(frozen=True)
class ReviewedFlag:
    flag: str
    verdict: FlagVerdict
    note: str = ""
    write: str = ""  # with placeholders for its values
    words: Sequence[str] = field(default=(), repr=False)  # for warmroute; they may hold a secret

    @property
    def is_refused(self) -> bool:
        return self.verdict not in ("taken", "other_default")

    @property
    def is_left_out(self) -> bool:
        """Whether the rewritten command line loses what the flag asked for."""
        return self.is_refused and self.verdict != "not_needed" and not self.words


@dataclass(frozen=True)
class FlagReview:
    flags: list[ReviewedFlag]
    own_words: list[str]  # the command's own flags, such as --json
    is_foreign: bool  # it names another router, or has something that only another takes

    @property
    def refused(self) -> list[ReviewedFlag]:
        return [each for each in self.flags if each.is_refused]

    @property
    def words(self) -> list[str]:
        """Rewritten flags go last, so that --disable-retries overrides --retry-max-retries."""
        ordered = sorted(self.flags, key=lambda each: each.is_refused)
        return [word for each in ordered for word in each.words]

    def words_to_show(self) -> Iterator[str]:
        """With a reference for each secret. Show them only if they load: a bad URL may hold one."""
        secrets = {s.flag: s.name.upper() for s in flag_settings().values() if s.shape.secret}
        for given in split_flags(self.words, listed_flags() | secrets.keys(), set())[0]:
            if given.name in secrets and not all(map(_REFERENCE.fullmatch, given.values)):
                yield from (given.name, f"${{{secrets[given.name]}}}")
            else:
                yield from given.words


def review_flags(parser: argparse.ArgumentParser, words: Sequence[str]) -> FlagReview:
    """`parser` is that of a command with the flags of `serve`."""
    add_config_arguments(settings_only := argparse.ArgumentParser(add_help=False))
    actions = parser._option_string_actions
    own = actions.keys() - settings_only._option_string_actions.keys() | {"--help-all"}
    switches = {name for name, action in actions.items() if action.nargs == 0}
    flags, loose = split_flags(words, actions.keys() | listed_flags(), switches)
    program = program_in(loose)
    reviewer = _FlagReviewer(actions, program)
    reviewed = [reviewer.review(given) for given in flags if given.name not in own]
    is_foreign = bool(program) or any(
        each.verdict in ("equivalent", "not_needed", "not_supported") for each in reviewed
    )
    if loose and not program:
        reviewed.append(ReviewedFlag("(a stray value)", "invalid", STRAY_VALUE))
    if is_foreign:
        reviewed += _other_defaults({given.name for given in flags}, program)
    own_words = [word for given in flags if given.name in own for word in given.words]
    return FlagReview(reviewed, own_words, is_foreign)


def _other_defaults(stated: Set[str], program: str) -> Iterator[ReviewedFlag]:
    for rule in rules():
        if rule.verdict == "other_default" and (not program or rule.program in ("", program)):
            for flag in rule.flags:
                if not stated & {flag, flag.replace("--", "--router-"), "--config"}:
                    yield ReviewedFlag(flag, rule.verdict, _plain(rule.note))


class _FlagReviewer:
    def __init__(self, actions: dict[str, argparse.Action], program: str) -> None:
        self._actions = actions
        self._program = program

    def review(self, given: GivenFlag) -> ReviewedFlag:
        name = given.name
        if given.is_run_together:
            return ReviewedFlag(name, "invalid", f"{name}: give its value as a further argument")
        if (bare := name.replace("--router-", "--")) != name and self._is_prefixed(name, bare):
            found = self._judge(GivenFlag(bare, [bare, *given.values]))
            if found.verdict == "taken":
                found = replace(found, verdict="equivalent", write=bare)
            return replace(found, flag=name)
        if self._program == "smg serve" and name not in listed_flags():
            return ReviewedFlag(name, "not_supported", _ENGINES_FLAG)
        return self._judge(given)

    def _is_prefixed(self, name: str, bare: str) -> bool:
        """`smg serve` starts the router's flags with --router-."""
        return bare in listed_flags() and name not in self._actions.keys() | listed_flags()

    def _judge(self, given: GivenFlag) -> ReviewedFlag:
        name, value = given.name, " ".join(given.values)
        # A plugin may bring a policy or a setting of the same name.
        rule = rule_for(name, None if value in policy_settings_types() else value, self._program)
        if name in self._actions and not (rule and (rule.values or rule.program)):
            note = _plain(rule.note) if rule and rule.verdict == "taken" else ""
            return self._checked(ReviewedFlag(name, "taken", note, words=given.words))
        if rule:
            return self._checked(_by_rule(rule, given))
        guess = nearest(name, self._actions, closeness=0.8)
        return ReviewedFlag(name, "unknown", f"unknown flag {name}{guess}")

    def _checked(self, found: ReviewedFlag) -> ReviewedFlag:
        try:
            for given in split_flags(found.words, self._actions.keys(), set())[0]:
                _check_count(given, self._actions[given.name])
                check_flag(given.name, given.values)
        except ConfigError as error:
            note = f"{error}. {found.note}" if found.write and found.note else str(error)
            return ReviewedFlag(found.flag, "invalid", note, found.write)
        return found


def _by_rule(rule: FlagRule, given: GivenFlag) -> ReviewedFlag:
    flag = " ".join([given.name, *given.values]) if rule.values else given.name
    write, words = " ".join(rule.template(given.name)), rule.rewritten(given.name, given.values)
    return ReviewedFlag(flag, rule.verdict, _plain(rule.note), write, words)


def _check_count(given: GivenFlag, action: argparse.Action) -> None:
    """argparse would stop at this flag, and might repeat a value."""
    count = len(given.values)
    if action.nargs == 0 and count:
        raise ConfigError(given.name, "takes no value")
    if action.nargs == "+" and not count:
        raise ConfigError(given.name, "needs a value")
    if action.nargs is None and count != 1:
        raise ConfigError(given.name, "takes one value")


def _plain(markdown: str) -> str:
    pages = dict.fromkeys(f"docs/{page}" for _, page in _LINK.findall(markdown))
    text = _LINK.sub(r"\1", markdown).replace("`", "")
    return f"{text} See {' and '.join(pages)}" if pages else text
