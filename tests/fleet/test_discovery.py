"""Backends from a DNS name, with the resolver replaced by one that gives loopback addresses."""

import asyncio
import socket
import ssl
import threading
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
import trustme
from aiohttp import web

from milepost.app import serving
from milepost.config import Settings
from milepost.config.option import Source
from milepost.engines.settings import read_backends
from tests.support.client import client_of, until
from tests.support.scripted import Scripted, answer, sending
from tests.support.wire import chat

NAME, FIRST, SECOND = "engines.test", "127.0.0.1", "127.0.0.2"


@pytest.fixture
def addresses(monkeypatch):
    """The name's addresses. With none, a lookup fails."""
    listed, real = [], socket.getaddrinfo

    def resolve(host, port, *more, **options):
        if host != NAME:
            return real(host, port, *more, **options)
        assert threading.current_thread() is not threading.main_thread()
        if not listed:
            raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
        found = [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (address, port)) for address in listed]
        return [*found, (socket.AF_INET6, socket.SOCK_STREAM, 6, "", ("::1", port, 0, 0))]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    return listed


@asynccontextmanager
async def following(backend, **table):
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(backend)
        url = f"dns+{backend.url.replace(FIRST, NAME)}/v1"
        backends = read_backends(Source({"backend": [{"url": url, "name": "X", **table}]}, lambda _: "", []))
        settings = Settings(backends, port=0, tokenizer="estimate", drain_timeout=0, probe_interval=0.02)
        proxy = await stack.enter_async_context(serving(settings))
        await proxy.ready()
        yield await stack.enter_async_context(client_of(proxy.url)), proxy.context.fleet


async def test_addresses_come_and_go_a_failed_lookup_changes_nothing_and_requests_finish(addresses, log):
    addresses.append(FIRST)
    backend, gone = Scripted(), asyncio.Event()
    backend.then(sending(gone, answer))
    async with following(backend, key="secret") as (milepost, fleet):
        assert await milepost.health() == {f"X/{FIRST}": "up"}
        running = milepost.start(chat())
        await until(lambda: backend.calls)

        addresses.clear()
        await until(lambda: any(line["event"].startswith("lookup failed") for line in log))
        assert list(fleet.backends) == [f"X/{FIRST}"]

        await web.TCPSite(backend._runner, SECOND, backend.port).start()
        addresses.append(SECOND)
        await milepost.health_reaches(**{f"X/{SECOND}": "up"})
        assert list(fleet.backends) == [f"X/{SECOND}"]
        gone.set()
        results = [await running, await milepost.post(chat())]
    assert [(each.status, each.backend) for each in results] == [(200, f"X/{FIRST}"), (200, f"X/{SECOND}")]
    sent = {(call.request.headers["Host"], call.request.headers["Authorization"]) for call in backend.calls}
    assert sent == {(f"{NAME}:{backend.port}", "Bearer secret")}


@pytest.mark.parametrize(("certified", "health"), [(NAME, "up"), (FIRST, "down")])
async def test_a_certificate_is_checked_against_the_name_and_not_the_address(addresses, tmp_path, certified, health):
    addresses.append(FIRST)
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(certified).configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    async with following(Scripted(tls=tls), **{"ca-file": str(tmp_path / "ca.pem")}) as (milepost, _):
        assert await milepost.health() == {f"X/{FIRST}": health}


@pytest.mark.usefixtures("addresses")
async def test_milepost_starts_while_the_name_has_no_address():
    async with following(Scripted()) as (milepost, _):
        assert (await milepost.post(chat())).error["code"] == "no_backend"
