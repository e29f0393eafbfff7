import json
import os

from router.process.logs import LineWriter, render

FORGERY = 'x" ok=1\n<3>error forged\r\x1b[2J\u2028\ud800'


def line(form, journal=False, **fields):
    event = {"level": "warning", "event": "it happened", **fields}
    return render(None, "warning", event, form=form, journal=journal)


def test_a_value_stays_one_value_on_one_line():
    console = line("console", journal=True, worker="http://a:1", error=FORGERY, absent=None)
    assert console == f"<4>it happened worker=http://a:1 error={json.dumps(FORGERY)}"
    assert console.isprintable()
    record = json.loads(line("json", error=FORGERY, ratio=float("nan")))
    assert (record["error"], record["ratio"], record["level"]) == (FORGERY, "nan", "warning")


def test_each_line_of_a_traceback_is_marked():
    _, *rest = line("console", journal=True, exception=FORGERY).split("\n")
    assert rest and all(text.startswith("<4>  | ") and text.isprintable() for text in rest)


def test_a_long_traceback_keeps_its_error():
    text = line("console", exception="Traceback\n" + "  a frame\n" * 10_000 + "KeyError: 1")
    assert "| Traceback" in text and text.endswith("| KeyError: 1") and len(text) < 20_000


def test_a_stalled_reader_costs_lines_and_never_blocks():
    read_end, write_end = os.pipe()
    writer = LineWriter(write_end, capacity=10)
    for _ in range(1000):
        writer.write("x" * 9999)
    assert writer.dropped > 800
    with open(read_end, "rb") as reader:
        for _ in range(1000 - writer.dropped):
            assert reader.readline() == b"x" * 9999 + b"\n"
    os.close(write_end)
