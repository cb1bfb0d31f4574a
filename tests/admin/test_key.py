"""The admin API has a key of its own whenever clients need one, and the operator can find it."""

import asyncio
import os
import re
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import pytest

from milepost.admin.checkup import checkup
from milepost.admin.key_file import ensure_key, find_key
from milepost.cli import status
from milepost.cli.serve import parse
from milepost.cli.service import dashboard_link
from milepost.config import Settings, Tenant
from milepost.config.errors import ConfigError
from rig.engines import PagedCache, PlainEngine
from rig.simulated import rigged
from tests.support.admin import admin
from tests.support.scripted import Scripted, proxying


@pytest.fixture(autouse=True)
def state_home(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("MILEPOST_") and "_TEST_" not in name]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))


@pytest.mark.parametrize("clients", [{"api_key": "client"}, {"tenants": (Tenant("ann", "client"),)}])
@pytest.mark.parametrize("stored", [True, False])
async def test_a_loopback_caller_needs_the_generated_admin_key_once_clients_need_a_key(clients, stored, tmp_path, log):
    async with rigged(PlainEngine(PagedCache()), state_dir=tmp_path if stored else None, **clients) as rig:
        for credentials in ({}, {"x-api-key": "client"}):
            await admin(rig.proxy, "POST", "backends/A/drain", status=401, **credentials)
        assert (await admin(rig.proxy, "GET", "backends/A", **{"x-api-key": rig.proxy.context.settings.admin_key}))[
            "state"
        ] == "up"
    assert find_key(tmp_path) == (rig.proxy.context.settings.admin_key if stored else None)
    assert rig.proxy.context.settings.admin_key not in f"{log}{rig.proxy}"


async def test_a_request_that_shows_signs_of_forwarding_is_not_local():
    signs = [{name: "1"} for name in ("Forwarded", "X-Forwarded-For", "x-forwarded-proto", "X-Real-IP", "Via")]
    signs += [{"CF-Connecting-IP": "1"}, {"Origin": "https://llm.example", "Sec-Fetch-Site": "same-origin"}]
    async with proxying(Scripted()) as milepost:
        for headers in signs:
            await admin(milepost, "GET", "backends", status=403, **headers)
        async with aiohttp.ClientSession(version=aiohttp.HttpVersion10) as old:
            assert (await old.get(f"{milepost.url}/admin/backends")).status == 403
        await admin(milepost, "GET", "backends", status=200)
    async with proxying(Scripted(), admin_key="root") as milepost:
        await admin(milepost, "GET", "backends", status=200, **{"X-Forwarded-For": "1", "x-api-key": "root"})


def test_replicas_that_start_together_make_one_private_key_and_keep_it(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        keys = set(pool.map(ensure_key, [tmp_path / "new"] * 8))
    assert keys == {ensure_key(tmp_path / "new")}
    assert [(path.name, path.stat().st_mode & 0o777) for path in (tmp_path / "new").iterdir()] == [("admin-key", 0o600)]


@pytest.mark.parametrize(("text", "mode"), [("k" * 48, 0o644), ("", 0o600), ("short", 0o600)])
def test_an_admin_key_that_others_could_read_or_guess_is_replaced(text, mode, tmp_path):
    (tmp_path / "admin-key").write_text(text)
    (tmp_path / "admin-key").chmod(mode)
    assert ensure_key(tmp_path) == find_key(tmp_path) != text


async def test_status_and_doctor_find_the_generated_admin_key(tmp_path, monkeypatch, capsys):
    folder = tmp_path / "milepost"
    (config := tmp_path / "m.toml").write_text('state-dir = "milepost"')
    async with proxying(Scripted(), api_key="client", state_dir=folder) as milepost:

        def run(*flags):
            return asyncio.to_thread(status.run, ["--url", milepost.url, *map(str, flags)])

        assert await run() == 0
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "elsewhere"))
        assert await run("--state-dir", folder) == await run("--config", config) == 0
        monkeypatch.setattr(status, "is_this_machine", lambda _url: False)
        with pytest.raises(ConfigError, match="needs its admin key"):
            await run("--state-dir", folder)
    checks = [check async for check in checkup(Settings((), api_key="client", state_dir=folder), trial=False)]
    assert f"the admin key is in {folder / 'admin-key'}" in [check.message for check in checks]
    assert find_key(folder) not in f"{checks}{capsys.readouterr()}"


def test_a_name_that_could_be_any_host_is_not_sent_the_stored_admin_key():
    assert status.is_this_machine("http://localhost:8800")
    assert not status.is_this_machine("http://llm.example:8800")


async def test_the_link_that_serve_prints_opens_the_dashboard(milepost_process, page):
    async with Scripted() as backend:
        milepost = await milepost_process("--backend", backend.url, "--api-key", "client", "--tokenizer", "estimate")
        link, key = re.search(r"dashboard is at (\S+#key=(\w+))", milepost.log()).groups()
        await page.goto(link)
        await page.get_by_text("Recent misses").wait_for(timeout=10_000)
    assert (page.url, milepost.log().count(key)) == (f"{milepost.url}/admin/", 1)


def test_the_dashboard_link_names_an_address_that_a_browser_can_open():
    assert dashboard_link("http://0.0.0.0:8800", "a&b") == "http://127.0.0.1:8800/admin/#key=a%26b"


@pytest.mark.parametrize("client", ["--api-key=same", "--tenant=ann=same"])
def test_a_clients_key_cannot_be_the_admin_key(client):
    with pytest.raises(ConfigError, match="a key of its own"):
        parse(["--backend=127.0.0.1:1", client, "--admin-key=same"])


@pytest.mark.parametrize(
    ("flags", "warned"),
    [
        ("--host=0.0.0.0", True),
        ("--host=:: --admin-key=root", True),
        ("--host=nas", True),
        ("--host=::1", False),
        ("--host=0.0.0.0 --api-key=k", False),
        ("--host=0.0.0.0 --tenant=ann=k", False),
    ],
)
def test_listening_beyond_loopback_without_a_key_draws_a_warning(flags, warned):
    _, warnings = parse(["--backend=127.0.0.1:1", *flags.split()])
    assert any("set --api-key" in warning for warning in warnings) == warned


def test_allowed_origins_and_hosts_are_written_as_browsers_send_them():
    flags = ["--backend=127.0.0.1:1", "--allow-origin=HTTPS://Chat.example:443/", "--allow-host=LLM.example."]
    settings, _ = parse(flags)
    assert (settings.allowed_origins, settings.allowed_hosts) == (("https://chat.example",), ("llm.example",))
    for wrong in ("--allow-origin=chat.example", "--allow-origin=http://a/b", "--allow-host=a.example:80"):
        with pytest.raises(ConfigError, match="expected"):
            parse([*flags, wrong])
