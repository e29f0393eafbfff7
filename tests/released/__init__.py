"""What the releases promised: the names in ae8ee81's manual, and the files that both stored."""

from pathlib import Path

FIXTURES = Path(__file__).with_name("fixtures")
