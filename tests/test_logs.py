import json
import os
import pty
import subprocess
import sys
import threading

import pytest

from milepost.logs import Writer

PRELUDE = "import logging, structlog; from milepost import logs; log = structlog.get_logger()\n"


def logged(script, style="json", level="info"):
    """What a process that runs `script` leaves on stderr by the time it has exited."""
    command = [sys.executable, "-c", f"{PRELUDE}logs.configure({level!r}, {style!r})\n{script}"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stderr


def test_a_log_to_a_pipe_is_json_and_every_line_arrives_before_exit():
    lines = logged("for n in range(2000): log.info('request', n=n); log.debug('hidden')", "auto").splitlines()
    assert [json.loads(line)["n"] for line in lines] == list(range(2000))


def test_a_log_to_a_terminal_has_console_lines():
    screen, terminal = pty.openpty()
    script = PRELUDE + "logs.configure('info', 'auto'); log.info('request', n=1)"
    subprocess.run([sys.executable, "-c", script], stderr=terminal, env=os.environ | {"NO_COLOR": "1"}, check=True)
    shown = os.read(screen, 1000).decode()
    os.close(screen)
    os.close(terminal)
    assert shown.split()[-2:] == ["request", "n=1"]


@pytest.mark.parametrize("style", ["console", "json"])
def test_a_logged_value_cannot_forge_a_line_or_drive_the_terminal(style):
    output = logged(r"log.info('a\nb', model='\x1b[2J\r\n\u2028', nested={'id': ['\ud83d']}, fine='é')", style)
    assert output.removesuffix("\n").isprintable()
    if style == "json":
        record = json.loads(output)
        assert (record["nested"], record["fine"]) == ({"id": ["\\ud83d"]}, "é")


@pytest.mark.parametrize("style", ["console", "json"])
def test_the_standard_librarys_tracebacks_arrive_without_locals(style):
    output = logged(
        "def handle(prompt): raise KeyError(7)\n"
        "try: handle('private'.upper())\n"
        "except KeyError: logging.getLogger('aiohttp.server').exception('failed %s', 'here')",
        style,
    )
    assert all(text in output for text in ("failed here", "aiohttp.server", "KeyError: 7", "in handle"))
    assert "PRIVATE" not in output


def test_a_header_that_aiohttp_could_not_parse_is_not_quoted():
    output = logged(
        "from aiohttp.http_exceptions import LineTooLong\n"
        "logging.getLogger('aiohttp.server').error('bad request', exc_info=LineTooLong('Bearer sk-1', 8190))"
    )
    assert json.loads(output)["error"] == "LineTooLong"
    assert "sk-1" not in output


def test_a_stalled_reader_costs_lines_and_the_log_says_how_many():
    stalled, resumed, written = threading.Event(), threading.Event(), []

    def write(line):
        stalled.set()
        resumed.wait()
        written.append(line)

    writer = Writer(write, notice="lost {}".format, backlog=2)
    writer.info("a")
    stalled.wait()
    for line in "bcdef":
        writer.info(line)
    resumed.set()
    writer.close()
    assert written == ["a", "lost 3", "b\nc"]


def test_a_process_exits_although_nobody_reads_its_log():
    script = PRELUDE + "logs.FLUSH_SECONDS = 0.05; logs.configure()\nfor _ in range(200): log.info('x' * 5000)"
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE) as process:
        assert process.wait(30) == 0
