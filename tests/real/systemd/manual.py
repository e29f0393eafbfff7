"""The steps of docs/deployment.md, so that the tests run what a reader would."""

import re
from pathlib import Path

_NEEDS_PIP = re.compile(r"python3 -m venv |\S+/bin/pip ")


class Manual:
    def __init__(self, checkout):
        self.checkout = Path(checkout)
        self._text = (self.checkout / "docs/deployment.md").read_text()

    def block(self, heading, language="sh"):
        """The first block of code in that language under the heading."""
        section = re.search(rf"^#+ {re.escape(heading)}\n(.*?)(^##|\Z)", self._text, re.M | re.S)
        return re.search(rf"^```{language}\n(.*?)^```", section[1], re.M | re.S)[1]

    def pip_steps(self, heading):
        """These are too slow for the emulator, and run in a chroot beforehand."""
        return "\n".join(filter(_NEEDS_PIP.match, self.block(heading).splitlines()))

    def steps(self, heading):
        lines = self.block(heading).splitlines()
        return "\n".join(line for line in lines if not _NEEDS_PIP.match(line))
