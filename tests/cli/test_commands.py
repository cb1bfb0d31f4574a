"""The commands as processes."""

import asyncio
import json
import re
import shlex
import signal
import socket
import sys
from importlib.metadata import version

import aiohttp
import pytest

from milepost.cli import main
from milepost.config.settings import OPTIONS
from rig.engines import EntryCache, PlainEngine


@pytest.fixture
async def milepost():
    processes = []

    async def start(*arguments):
        pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
        processes.append(await asyncio.create_subprocess_exec(sys.executable, "-m", "milepost", *arguments, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        if process.returncode is None:
            process.kill()
            await process.communicate()


@pytest.fixture
async def engine():
    async with PlainEngine(EntryCache()) as engine:
        yield engine


def test_the_version_flag_prints_the_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"milepost {version('milepost')}\n"


def test_help_lists_every_flag_with_its_default(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["serve", "--help"])
    shown = " ".join(capsys.readouterr().out.split())
    assert all(option.flag in shown for option in OPTIONS)
    assert "(default: 64MiB)" in shown


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
async def test_serve_answers_until_a_signal_and_then_leaves_cleanly(milepost, engine, stop):
    process = await milepost("serve", "--backend", engine.url, "--port", "0")
    async for line in process.stderr:
        if url := re.search(rf"http://127\.0\.0\.1:(?!{engine.port})\d+", line.decode()):
            break
    async with aiohttp.ClientSession() as http:
        assert (await http.get(f"{url[0]}/healthz")).status == 200
    process.send_signal(stop)
    _, log = await process.communicate()
    assert process.returncode == 0
    assert {json.loads(line)["level"] for line in log.splitlines()} == {"info"}


async def test_a_port_in_use_is_reported_in_one_line(milepost, engine):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        process = await milepost("serve", "--backend", engine.url, "--port", str(port))
        _, log = await process.communicate()
    assert process.returncode == 2
    assert (
        log.decode() == f"milepost: cannot listen on 127.0.0.1:{port}: Address already in use; choose another --port\n"
    )


async def test_the_demo_beats_round_robin_and_its_curl_line_works(milepost):
    process = await milepost("demo", "--keep")
    shown = (await process.stdout.readuntil(b"  curl ")).decode()
    _, url, *_, body = shlex.split((await process.stdout.readline()).decode())
    async with aiohttp.ClientSession() as http:
        response = await http.post(url, json=json.loads(body))
    process.send_signal(signal.SIGINT)
    await process.communicate()

    rotated, routed, floor = (int(count.replace(",", "")) for count in re.findall(r"([\d,]+) +[\d.]+x", shown))
    assert floor <= routed < 0.7 * rotated
    assert "Simulated" in shown
    assert "\x1b" not in shown
    assert (response.status, process.returncode) == (200, 0)
    assert "x-milepost-backend" in response.headers
