"""Milepost as a service: TLS, SIGHUP, and what it tells systemd."""

import asyncio
import json
import os
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
from pathlib import Path

import aiohttp
import pytest
import trustme

from milepost.app import serving
from milepost.cli import main
from milepost.cli.serve import parse
from milepost.config.errors import ConfigError
from rig.engines import EntryCache, PlainEngine
from rig.servers import free_port
from tests.support.client import client_of
from tests.support.conversations import talk

HELLO = talk("Hello", max_tokens=1)


@pytest.fixture
async def engine():
    async with PlainEngine(EntryCache()) as engine:
        yield engine


@pytest.fixture
def systemd():
    """A socket like systemd's. Its path must be short, which pytest's folders are not."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(f"{folder}/notify")
        listener.settimeout(20)
        yield listener


def issue_certificate():
    """Write a certificate and its key, and return a client's context that trusts only them."""
    authority, trusting = trustme.CA(), ssl.create_default_context()
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path("cert.pem")
    issued.private_key_pem.write_to_path("key.pem")
    authority.configure_trust(trusting)
    return trusting


def configure(engine, *lines):
    Path("milepost.toml").write_text("\n".join([f'backend = ["{engine.url}"]', *lines]))


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


async def test_sighup_replaces_backends_keys_and_the_certificate_and_bad_settings_change_nothing(engine, systemd):
    async def heard():
        return (await asyncio.to_thread(systemd.recv, 4096)).decode()

    async def reload():
        process.send_signal(signal.SIGHUP)
        assert (await heard()).startswith("RELOADING=1\nMONOTONIC_USEC=")
        assert await heard() == "READY=1"

    tls, port, old = ('tls-cert = "cert.pem"', 'tls-key = "key.pem"'), free_port(), issue_certificate()
    configure(engine, *tls, 'api-key = "old"', 'log-level = "error"')
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "milepost", "serve", "--config", "milepost.toml", "--port", str(port)),
        env=os.environ | {"NOTIFY_SOCKET": systemd.getsockname()},
        stderr=subprocess.PIPE,
    )
    try:
        assert await heard() == "READY=1"
        async with client_of(f"https://127.0.0.1:{port}") as client, PlainEngine(EntryCache()) as other:
            assert (await client.post(HELLO, headers=bearer("old"), ssl=old)).status == 200

            new = issue_certificate()
            configure(other, *tls, 'api-key = "new"', 'admin-key = "admin"', 'steer = "off"', 'backend-wait = "9s"')
            await reload()
            assert (await client.post(HELLO, headers=bearer("old"), ssl=new)).status == 401
            assert (await client.post(HELLO, "/admin/warm", headers=bearer("admin"), ssl=new)).status == 200
            assert (len(engine.served), len(other.served)) == (1, 1)
            assert await asyncio.to_thread(main, ["status", "--config", "milepost.toml", "--port", str(port)]) == 0

            issue_certificate()
            status = ["status", "--config", "milepost.toml", "--port", str(port)]
            assert await asyncio.to_thread(main, status) == 2  # that is not the certificate in use
            configure(engine, 'tls-cert = "absent.pem"', 'api-key = "never"')
            await reload()
            configure(engine, "not toml")
            await reload()
            assert (await client.post(HELLO, headers=bearer("new"), ssl=new)).status == 200
            assert len(other.served) == 2
            with pytest.raises(aiohttp.ClientConnectorCertificateError):
                await client.get("/healthz", ssl=ssl.create_default_context())
    finally:
        process.terminate()
        _, log = await process.communicate()
    assert (await heard(), process.returncode) == ("STOPPING=1", 0)
    records = [json.loads(line) for line in log.splitlines()]
    assert [each["settings"] for each in records if "settings" in each] == [["steer"]]
    assert [each["level"] for each in records if "cause" in each] == ["error", "error"]


async def test_a_reload_applies_limits_and_tenants(engine):
    def settings(*flags):
        return parse(["--backend", engine.url, "--port", "0", *flags])[0]

    async with serving(settings()) as proxy, client_of(proxy.url) as client:
        await proxy.reconfigure(settings("--tenant", "ann=hers", "--max-body", "1KiB"))
        assert (await client.post(HELLO)).status == 401
        assert (await client.get("/admin/stats")).status == 401
        assert (await client.get("/v1/models", headers=bearer("hers"))).status == 200
        assert (await client.post(talk("long " * 300), headers=bearer("hers"))).status == 413


async def test_a_reload_cannot_drop_the_key_on_the_strength_of_a_host_that_is_not_yet_in_force(engine):
    flags = ["--backend", engine.url, "--port", "0"]
    async with serving(parse([*flags, "--api-key", "key"])[0]) as proxy:
        proxy.context.settings.host = "192.0.2.1"  # as if it listened there
        with pytest.raises(ConfigError, match="no key"):
            await proxy.reconfigure(parse(flags)[0])
        assert proxy.context.settings.api_key == "key"


async def test_a_request_waits_for_a_backend_no_longer_than_it_may():
    settings, _ = parse(["--backend", f"127.0.0.1:{free_port()}", "--port", "0", "--backend-wait", "200ms"])
    async with serving(settings) as proxy, client_of(proxy.url) as client:
        assert (await client.get("/health")).status == 503
        assert (await client.post(HELLO)).error["code"] == "no_backend"


async def test_doctor_is_quiet_when_its_reader_leaves(engine):
    reader, writer = os.pipe()
    os.close(reader)
    command = sys.executable, "-m", "milepost", "doctor", "--backend", engine.url
    process = await asyncio.create_subprocess_exec(*command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (await process.communicate())[1] == b""
