"""How a review of flags reads: as the report of `check`, and as the refusal of `serve`."""

import argparse
from collections.abc import Iterator, Sequence

from router.commands.terminal import counted
from router.config.convert import ConfigError
from router.config.migration.review import STRAY_VALUE, FlagReview, ReviewedFlag, review_flags


def parse_or_refuse(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    """The refusal names every flag that must change."""
    review = review_flags(parser, words)
    arguments = parse_rewritten(parser, review)  # first, for --help
    if len(refused := review.refused) == 1 and not review.is_foreign:
        parser.error(refused[0].note)
    if refused:
        advice = "`warmroute check` with the same flags proposes a command line."
        lines = ["these flags must change:", *flag_lines(refused), *[advice] * review.is_foreign]
        raise ConfigError("", "\n".join(lines))
    return arguments


def parse_rewritten(parser: argparse.ArgumentParser, review: FlagReview) -> argparse.Namespace:
    arguments, stray = parser.parse_known_args([*review.own_words, *review.words])
    if stray:  # argparse's own message would repeat it, and it may be a key
        parser.error(STRAY_VALUE)
    return arguments


def flag_lines(flags: Sequence[ReviewedFlag]) -> Iterator[str]:
    """Flags that share a verdict and its reason share a line."""
    groups: dict[tuple[str, str, str], dict[str, None]] = {}
    for each in flags:
        groups.setdefault((each.verdict, each.write, each.note), {})[each.flag] = None
    for (verdict, write, note), names in groups.items():
        yield f"  {verdict.replace('_', ' '):<15}{', '.join(names)}{f' -> {write}' * bool(write)}"
        if note:
            yield f"{'':19}{note}"


def proposal_lines(review: FlagReview, command: str | None) -> Iterator[str]:
    if command:
        yield from ("The nearest command line, with a variable for any secret:", f"  {command}")
        if lacking := dict.fromkeys(each.flag for each in review.flags if each.is_left_out):
            yield f"It has nothing for {', '.join(lacking)}: see above."
    if review.refused:
        yield f"{counted(len(review.refused), 'flag')} to change. No worker was probed."


def flag_json(found: ReviewedFlag) -> dict[str, str | None]:
    return {name: getattr(found, name) or None for name in ("flag", "verdict", "write", "note")}
