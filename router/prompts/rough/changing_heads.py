"""Notices a line at the head of prompts that is new in every request, as a timestamp is.

An engine reuses only an unchanged prefix, so such a line makes it compute all that follows again.
Only hashes are kept.
"""

from collections import Counter

import structlog
import trio

from router.engines import engine_for
from router.engines.chat_format import BILLING_LINE
from router.prompts.cooldowns import Cooldowns

REMEDIES = {
    "billing_line": "Start Claude Code with CLAUDE_CODE_ATTRIBUTION_HEADER=0.",
    "other": "Move what changes, such as a time or an id, to the end of the prompt.",
}
_HEAD_CHARACTERS = 512  # the line must end within these
WATCHED_CHARACTERS = _HEAD_CHARACTERS + 1024  # and the rest must be the same as before

_IN_A_ROW = 16
_REMEMBERED = 8192
_REPORT_SECS = 600.0

log = structlog.get_logger()


class ChangingHeads:
    def __init__(self) -> None:
        self.requests = Counter(dict.fromkeys(REMEDIES, 0))  # by cause, once it was noticed
        self._noticed_at: dict[str, float] = {}  # by cause
        # Every request adds to these, so they are plain tables that are emptied when full.
        self._heads: set[int] = set()
        self._new_in_a_row: dict[int, int] = {}  # by what follows the head
        self._warned = Cooldowns(_REPORT_SECS)

    def remedies(self) -> dict[str, str]:
        """For the causes that were seen in the last ten minutes."""
        since = trio.current_time() - _REPORT_SECS
        return {cause: REMEDIES[cause] for cause, at in self._noticed_at.items() if at > since}

    def observe(self, start: str, model: str, framework: str) -> None:
        """`start` is the first `WATCHED_CHARACTERS` of a flattened prompt, after its tools."""
        end = max(start.rfind("\n", 0, _HEAD_CHARACTERS), start.rfind("\0", 0, _HEAD_CHARACTERS))
        if end <= 0:
            return
        rest = hash((model, start[end : end + WATCHED_CHARACTERS - _HEAD_CHARACTERS]))
        if (head := hash((rest, start[:end]))) in self._heads:
            self._new_in_a_row.pop(rest, None)
            return
        if len(self._heads) >= _REMEMBERED:
            self._heads, self._new_in_a_row = set(), {rest: self._new_in_a_row.get(rest, 0)}
        self._heads.add(head)
        self._new_in_a_row[rest] = in_a_row = self._new_in_a_row.get(rest, 0) + 1
        if in_a_row >= _IN_A_ROW:
            self._report(BILLING_LINE in start, model, framework)

    def _report(self, billed: bool, model: str, framework: str) -> None:
        if billed and not engine_for(framework).kept_of_billing(BILLING_LINE):
            return
        cause = "billing_line" if billed else "other"
        self.requests[cause] += 1
        self._noticed_at[cause] = trio.current_time()
        if self._warned.once((model, cause)):
            log.warning("the head of a prompt keeps changing", model=model, remedy=REMEDIES[cause])
