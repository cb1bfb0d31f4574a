"""Spans reach otel-tui, a viewer that is built on the OpenTelemetry Collector's receiver."""

import asyncio
import os
import re
import termios
from contextlib import asynccontextmanager

from rig.engines import PagedCache, VllmEngine
from rig.redis_servers import until
from rig.servers import LOOPBACK, free_port
from rig.simulated import conversation
from rig.tools import kit_program
from tests.support.client import client_of

ESCAPE = re.compile(rb"\x1b(\[[0-9;?>]*[a-zA-Z]|\(B)")


class Screen:
    """All the text that has been drawn on a terminal."""

    def __init__(self, terminal):
        self.terminal = terminal
        self.drawn = b""

    def read(self):
        self.drawn += os.read(self.terminal, 2**16)

    def type(self, keys):
        os.write(self.terminal, keys)

    async def shows(self, *words):
        async def has_all():
            text = ESCAPE.sub(b"", self.drawn).decode(errors="replace")
            return all(word in text for word in words)

        await until(has_all)


@asynccontextmanager
async def viewer(port, folder):
    terminal, device = os.openpty()
    termios.tcsetwinsize(device, (50, 240))
    screen = Screen(terminal)
    flags = (f"--host={LOOPBACK}", f"--http={port}", f"--grpc={free_port()}")
    # It draws on its controlling terminal, which `setsid` makes of its input.
    process = await asyncio.create_subprocess_exec(
        *("setsid", "--ctty", kit_program("otel-tui"), *flags),
        env={"TERM": "xterm-256color", "HOME": str(folder), "PATH": os.environ["PATH"]},
        stdin=device,
        stdout=device,
        stderr=device,
    )
    asyncio.get_running_loop().add_reader(terminal, screen.read)
    try:
        yield screen
    finally:
        asyncio.get_running_loop().remove_reader(terminal)
        process.kill()
        await process.wait()
        os.close(terminal)
        os.close(device)


async def test_a_real_receiver_shows_a_request_and_its_phases(milepost_process, tmp_path):
    port = free_port()
    async with viewer(port, tmp_path) as screen, VllmEngine(PagedCache()) as engine:
        await screen.shows("Traces")
        milepost = await milepost_process(f"--backend={engine.url}", f"--otlp-endpoint={LOOPBACK}:{port}")
        async with client_of(milepost.url) as client:
            assert (await client.post({"model": "sim", "messages": conversation(50, [50], "x")[0]})).status == 200
        await screen.shows("milepost")
        screen.type(b"\r")
        await screen.shows("/v1/chat/completions", "identify", "choose", "prepare", "relay", "learn")
    assert '"tracing"' not in milepost.log()
