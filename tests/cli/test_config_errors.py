"""Every configuration error gets one line that names it, status 2, and no echo of a secret."""

import shlex
from pathlib import Path

import pytest

from milepost.cli import main

TABLE = '[[backend]]\nurl = "x:1"\n'


@pytest.fixture
def complaint(capsys):
    def run(command):
        assert main(shlex.split(command)) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert "hunter2" not in line
        return line

    return run


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("serv", "'serv'; did you mean serve?"),
        ("--verison", "did you mean --version?"),
        ("--api-key=hunter2", "`milepost serve`"),
        ("serve", "no backend given"),
        ("serve --backend", "--backend: expected one argument"),
        ("serve --backnd x", "'--backnd'; did you mean --backend?"),
        ("serve --api-kye=hunter2", "'--api-kye'; did you mean --api-key?"),
        ("serve --api-key a hunter2", "unexpected argument"),
        ("serve --backend x:1 y:2", "'y:2'; put --backend before each URL"),
        ("serve --backend x --cache-ram 0", "[[backend]] table"),
        ("serve --backend x --strategy longest", "did you mean longest-prefix?"),
        ("serve --backend x --tokenizer estimat", "--tokenizer"),
        ("serve --backend x --port 70000", "--port: expected a whole number from 0 to 65535, not '70000'"),
        ("serve --backend x --max-body 64XB", "--max-body: expected a size such as 64MiB"),
        ("serve --backend x --max-body 1e999", "--max-body: expected a size"),
        ("serve --backend x --probe-interval 0", "--probe-interval: expected a time above 0"),
        ("serve --backend x --queue-timeout nan", "--queue-timeout: expected 0, or a time"),
        ("serve --backend x --pass slots", "--pass: expected a path that starts with /"),
        ("serve --backend x --api-key ''", "--api-key: expected a key"),
        ("serve --backend x --api-key 'hunter2 é'", "--api-key: expected a key"),
        ("serve --backend htp://x", "did you mean http?"),
        ("serve --backend http:/x", "expected a URL"),
        ("serve --backend http//x:1", "expected a URL"),
        ("serve --backend 8080", "did you mean 127.0.0.1:8080?"),
        ("serve --backend ::1:8080", "[::1]:8080"),
        ("serve --backend x:99999", "a port from 1 to 65535"),
        ("serve --backend x:1,y:2", "expected a URL"),
        ("serve --backend 'a\nb'", "expected a URL"),
        ("serve --backend http://me:hunter2@x", "must not hold credentials"),
        ("serve --backend http://x?key=hunter2", "no query"),
        ("serve --backend x:1 --backend http://x:1/v1", "http://x:1 is listed twice"),
        ("serve --backend x:1/a --backend x:1/b", "two backends are named 'x:1'"),
        ("serve --config absent.toml", "cannot read the config file absent.toml: No such file"),
        ("serve --config .", "Is a directory"),
        ("demo --kep", "did you mean --keep?"),
    ],
)
def test_a_wrong_flag_gets_one_line_that_names_the_error(complaint, command, expected):
    assert expected in complaint(command)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("max_body = 1", "m.toml: unknown key 'max_body'; did you mean max-body?"),
        ('[[backends]]\nurl = "x"', "did you mean backend?"),
        ("port = 1\napi-key = hunter2", "not valid TOML: Invalid value (at line 2"),
        ("# caf\xe9", "line 1 is not UTF-8"),
        ("slots = 2", "move it into a [[backend]] table"),
        ("backend = []", "no backend given"),
        ("backend = [1]", "expected a URL"),
        ("port = true\n" + TABLE, "port: expected a whole number from 0 to 65535, not true"),
        ('api-key = ["hunter2"]\n' + TABLE, "api-key: expected a key"),
        ('[[backend]]\nname = "x"', "backend 1: url is missing"),
        (TABLE + "port = 1", "move it above the first [[backend]]"),
        (TABLE + 'api-key = "hunter2"', "a backend's own is `key`"),
        (TABLE + TABLE + "slot = 2", "backend 2: unknown key 'slot'; did you mean slots?"),
        (TABLE + "slots = 1.5", "slots: expected a whole number"),
        (TABLE + 'engine = "llamacpp"', "did you mean llama.cpp?"),
        (TABLE + 'kv-unified = "maybe"', "expected true or false"),
        (TABLE + 'name = "a\\r\\nb"', "sent as a header"),
        (TABLE + 'key = "hunter2\\nx"', "key: expected a key"),
        (TABLE + 'ca-file = "absent.pem"', "ca-file: cannot read absent.pem"),
        (TABLE + 'ca-file = "m.toml"', "holds no PEM certificate"),
    ],
)
def test_a_wrong_config_file_gets_one_line_that_names_the_error(complaint, text, expected):
    Path("m.toml").write_bytes(text.encode("latin-1"))
    assert expected in complaint("serve --config m.toml")


def test_a_wrong_environment_variable_gets_one_line_that_names_the_error(complaint, monkeypatch):
    monkeypatch.setenv("MILEPOST_STEER", "hint")
    line = complaint("serve --backend x")
    assert line.startswith("milepost: MILEPOST_STEER: 'hint'")
    assert line.endswith("did you mean hints?")
