import os
import subprocess
import sys

import pytest

from router.process.log_file import LogFile, why_unwritable


def write(log, *lines):
    for line in lines:
        log.write(line)
    log.flush()


def program(code, *arguments, **options):
    head = "import sys\nfrom router.process.log_file import LogFile\n"
    head += "log = LogFile('test log', sys.argv[1])\n"
    return subprocess.Popen([sys.executable, "-c", head + code, *map(str, arguments)], **options)


def test_it_follows_a_rename_a_truncation_and_a_deletion(tmp_path):
    path, old = tmp_path / "log", tmp_path / "log.1"
    log = LogFile("test log", str(path))
    write(log, "a")
    path.rename(old)
    write(log, "b")
    assert (old.read_text(), path.read_text()) == ("a\n", "b\n")
    os.truncate(path, 0)
    write(log, "c")
    assert path.read_text() == "c\n"
    path.unlink()
    write(log, "d")
    assert (path.read_text(), log.dropped) == ("d\n", 0)


def test_lost_lines_are_counted_until_the_disk_has_room(tmp_path):
    (path := tmp_path / "log").symlink_to("/dev/full")
    log = LogFile("test log", str(path))
    write(log, "a", "b")
    assert (log.dropped, log.problem) == (2, f"{path}: No space left on device")
    path.unlink()
    write(log, "c")
    assert (path.read_text(), log.dropped, log.problem) == ("c\n", 2, None)


def test_a_line_that_only_half_fits_is_taken_back(tmp_path):
    code = """
import resource
_, most = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (25, most))
for letter in "abcd":
    log.write(letter * 9)
log.flush()
resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
log.write(f"lost {log.dropped}")
"""
    child = program(code, tmp_path / "log", stdout=subprocess.PIPE)
    said, _ = child.communicate(timeout=30)
    assert (tmp_path / "log").read_text() == "aaaaaaaaa\nbbbbbbbbb\nlost 2\n"
    assert said.count(b"test log failing") == 1


@pytest.mark.parametrize("through", ["file", "pipe"])
def test_the_lines_of_several_processes_never_mix(tmp_path, through):
    code = "for _ in range(5000): log.write(sys.argv[2] * 700)"
    path, (read_end, write_end) = tmp_path / "log", os.pipe()
    target = path if through == "file" else "-"
    children = [program(code, target, letter, stdout=write_end) for letter in "abc"]
    os.close(write_end)
    with open(read_end) as pipe:
        piped = pipe.read()
    assert [child.wait(30) for child in children] == [0, 0, 0]
    lines = (piped or path.read_text()).splitlines()
    assert len(lines) == 15000 and set(lines) == {letter * 700 for letter in "abc"}


def test_a_path_that_cannot_work_is_told_from_a_full_disk(tmp_path):
    os.mkfifo(tmp_path / "unread")
    assert why_unwritable(str(tmp_path / "absent" / "log")) == "No such file or directory"
    assert why_unwritable(str(tmp_path)) == "Is a directory"
    assert why_unwritable(str(tmp_path / "unread")) and why_unwritable("a\0b")
    assert why_unwritable("/dev/full") is why_unwritable("-") is None
