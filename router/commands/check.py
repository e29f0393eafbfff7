"""`warmroute check`: takes the flags of `serve`, and tries what they describe."""

import argparse
import json
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

import trio
from msgspec.structs import replace

from actors.findings import Cause
from actors.registry.sources import listed_by
from messages.config import Config
from messages.findings import Finding
from router.commands import raise_descriptor_limit
from router.commands.checks import check_fleet
from router.commands.checks.report import CheckReport
from router.commands.flag_report import (
    flag_json,
    flag_lines,
    parse_or_refuse,
    parse_rewritten,
    proposal_lines,
)
from router.commands.terminal import counted, print_lines
from router.config import access
from router.config.certificates import load_certificate
from router.config.convert import ConfigError
from router.config.loader import add_config_arguments, load_config
from router.config.migration.review import FlagReview, review_flags
from router.discovery import Discovery, list_once, statuses_of
from router.process.logs import configure_logs
from router.storage.shared_key import load_shared_key

_JSON_VERSION = 1
_BAD_FLAGS = 2  # as for any bad setting
_SWITCHES = {
    "--offline": "Only validate the configuration.",
    "--passive": "Send no inference request; else each worker gets a few, of one output token.",
    "--strict": "Exit with 1 on warnings too.",
    "--json": "Print JSON.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for flag, description in _SWITCHES.items():
        parser.add_argument(flag, action="store_true", help=description)
    add_config_arguments(parser)


def parse(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    review = review_flags(parser, words)
    if not review.is_foreign:
        return parse_or_refuse(parser, words)
    arguments = parse_rewritten(parser, review)
    arguments.flag_review = review
    return arguments


def run(arguments: argparse.Namespace) -> int:
    review: FlagReview | None = getattr(arguments, "flag_review", None)
    if review and not _report_flags(arguments, review):
        return _BAD_FLAGS
    config = load_config(arguments)
    load_certificate(config)
    load_shared_key(config.shared_key_path)
    configure_logs("error")
    found = CheckReport("configuration")
    workers = len(config.workers)
    found.ok("settings", f"Valid: {counted(workers, 'worker')}, policy {config.policy}.")
    if config.discovery and not arguments.offline:
        config = _with_discovered(config, found)
    if len(config.workers) < config.min_initial_workers and not (
        config.discovery and arguments.offline
    ):
        detail = (
            f"The router is unready until it has {counted(config.min_initial_workers, 'worker')}."
        )
        found.warning("settings", Cause.too_few_workers(detail))
    found.ok("access", f"The gateway serves {access.gateway_users(config, [config.host])}.")
    found.ok("access", f"The admin port serves {access.admin_users(config)}.")
    for risk in access.risks(config, [config.host]):
        found.warning("access", risk)
    findings = found.all
    if not arguments.offline:
        raise_descriptor_limit()
        findings += trio.run(partial(check_fleet, config, passive=arguments.passive))

    levels = Counter(finding.level for finding in findings)
    failed = bool(levels["error"] or (arguments.strict and levels["warning"]))
    if arguments.json:
        _print_json(not failed, findings, review)
    else:
        summary = f"{counted(levels['error'], 'error')}, {counted(levels['warning'], 'warning')}."
        print_lines([*_lines(findings), summary])
    return int(failed)


def _report_flags(arguments: argparse.Namespace, review: FlagReview) -> bool:
    """Whether `serve` would take them as they are. If not, this is the whole report."""
    found, command = CheckReport("configuration"), None
    try:
        load_config(arguments)
        if review.refused:
            command = shlex.join(["warmroute", "serve", *review.words_to_show()])
    except ConfigError as error:
        found.error("settings", str(error))
    usable = not (review.refused or found.all)
    if not arguments.json:
        print_lines(["flags", *flag_lines(review.flags), "", *_lines(found.all)])
        print_lines(proposal_lines(review, command))
    elif not usable:
        _print_json(False, found.all, review, command)
    return usable


def _print_json(
    ok: bool, findings: list[Finding], review: FlagReview | None, command: str | None = None
) -> None:
    report = {"version": _JSON_VERSION, "ok": ok, "findings": [*map(_json, findings)]}
    if review:
        report |= {"flags": [*map(flag_json, review.flags)], "command": command}
    print(json.dumps(report, indent=2))


def _with_discovered(config: Config, found: CheckReport) -> Config:
    sources = Discovery().sources_for(config.discovery)
    trio.run(list_once, sources)
    for status in statuses_of(sources):
        if status.finding:
            found.error("discovery", status.finding)
        else:
            found.ok("discovery", f"{status.place} lists {counted(status.workers, 'worker')}.")
    configured = {spec.url for spec in config.workers}
    more = (
        each.spec
        for url, each in listed_by(sources).items()
        if url not in configured and not each.withdrawn
    )
    return replace(config, workers=(*config.workers, *more))


def _json(finding: Finding) -> dict[str, object]:
    same = {name: getattr(finding, name) for name in ("subject", "level", "detail", "engine_flag")}
    return same | {"topic": finding.title, "remedy": finding.remedy or None}


def _lines(findings: list[Finding]) -> Iterator[str]:
    by_subject: dict[str, list[Finding]] = {}
    for finding in findings:
        by_subject.setdefault(finding.subject, []).append(finding)
    for subject, its_own in by_subject.items():
        yield subject
        for finding in its_own:
            yield f"  {finding.level:<9}{finding.title:<11}{finding.detail}"
            if finding.remedy:
                yield f"{'':22}{finding.remedy}"
        if flags := dict.fromkeys(each.engine_flag for each in its_own if each.engine_flag):
            yield f"  Start the engine with: {' '.join(flags)}"
        yield ""
