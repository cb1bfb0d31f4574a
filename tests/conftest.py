"""Real servers as fixtures, and what a test does when something that it needs cannot be had."""

import asyncio
import os
import tempfile
from pathlib import Path

import pytest
from playwright.async_api import async_playwright
from structlog.testing import capture_logs

from milepost.store.io.pressure import is_in_ram
from milepost.store.io.ram_folder import SHARED_MEMORY
from milepost.store.upkeep.maintenance import StoreMaintenance
from rig.servers import LlamaServer, MilepostServer, Server
from rig.steady import make_steady, steady_python_path
from rig.tools import Unavailable, find_program

REAL_FIXTURES = frozenset({"llama", "page", "redis"})


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    """A test whose fixtures start a real program needs no marker of its own."""
    for item in items:
        if not REAL_FIXTURES.isdisjoint(item.fixturenames):
            item.add_marker("real")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A missing program or download skips the test, except in CI, where a skip would pass for success."""
    try:
        return (yield)
    except Unavailable as missing:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(missing))


pytest_runtest_setup = pytest_runtest_call


@pytest.fixture(autouse=True)
def steady_store(monkeypatch):
    """Every Milepost that a test starts, in this process or another, is steady. A store with no proxy is left alone."""
    start = StoreMaintenance.__init__

    def start_steady(*arguments, **options):
        make_steady(monkeypatch.setattr)
        start(*arguments, **options)

    monkeypatch.setattr(StoreMaintenance, "__init__", start_steady)
    monkeypatch.setenv("PYTHONPATH", steady_python_path())


@pytest.fixture
def log():
    """The records that an in-process Milepost logs, as dictionaries."""
    with capture_logs() as records:
        yield records


@pytest.fixture
def ram():
    """An empty folder in RAM. Name it before the servers that write there, so that it outlasts them."""
    if not is_in_ram(Path(SHARED_MEMORY)):
        pytest.skip("there is no RAM file system")
    with tempfile.TemporaryDirectory(dir=SHARED_MEMORY) as folder:
        yield Path(folder)


@pytest.fixture
async def launch():
    """`await launch(server)` starts it until the test ends. A failed test shows the end of its log."""
    servers = []

    async def start(server):
        servers.append(server)
        return await server.start()

    yield start
    await asyncio.gather(*(server.stop() for server in servers))
    for server in servers:
        print(f"--- {server.log_path}", *server.log().splitlines()[-25:], sep="\n")


@pytest.fixture
def llama(launch, tmp_path):
    """`await llama("hybrid", "-np", "2")` gives a running llama-server."""

    def start(kind, *flags, **options):
        return launch(LlamaServer(kind, *flags, folder=tmp_path, **options))

    return start


@pytest.fixture
def milepost_process(launch, tmp_path):
    """`await milepost_process(engine, "--steer", "off")` gives a ready `milepost serve`.

    Each server among the arguments becomes a `--backend`; the others are passed as they are.
    """

    def start(*arguments, **options):
        backends = [argument.url for argument in arguments if isinstance(argument, Server)]
        flags = [argument for argument in arguments if not isinstance(argument, Server)]
        return launch(MilepostServer(backends, *flags, folder=tmp_path, **options))

    return start


# Without these, Chromium calls home at every start.
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture
async def page():
    chromium = find_program("chromium", "chromium-browser", "google-chrome")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=QUIET)
        yield await browser.new_page()
        await browser.close()
