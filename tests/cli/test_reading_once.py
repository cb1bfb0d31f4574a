"""Settings that come from pipes, or from files that have been emptied, at the start and at a reload."""

import asyncio
import os
import signal
import threading
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import pytest
import trustme

from milepost.cli.serve import parse
from milepost.cli.service import Service
from milepost.cli.settings import read_admin_settings
from milepost.gateway.http.tls import load_certificate
from rig.engines import EntryCache, PlainEngine
from tests.support.client import client_of, until
from tests.support.conversations import talk
from tests.support.pipes import pipe_with


@asynccontextmanager
async def service_with(config, log):
    """Serve in this process. Yields a client, and a function that sends SIGHUP and returns what that logs."""

    async def reload():
        log.clear()
        os.kill(os.getpid(), signal.SIGHUP)
        await until(lambda: any("settings" in record["event"] for record in log))
        return [record["event"] for record in log]

    async with PlainEngine(EntryCache()) as engine:
        read = partial(parse, ["--backend", engine.url, "--port", "0", "--config", config])
        settings, _ = await asyncio.to_thread(read)
        async with Service(read).serving(settings) as proxy, client_of(proxy.url) as client:
            yield client, reload


async def statuses(client):
    """Return what a caller with no key gets for inference and from the admin API, and what one with the key gets."""
    hello = talk("Hello", max_tokens=1)
    answers = [await client.post(hello), await client.get("/admin/stats")]
    answers.append(await client.get("/v1/models", headers={"x-api-key": "secret"}))
    return [answer.status for answer in answers]


@pytest.mark.parametrize("line", ['api-key = "secret"', 'tenant = ["ann=secret"]'])
async def test_a_config_file_that_is_emptied_cut_short_or_deleted_leaves_the_key_in_force(line, log, tmp_path):
    config = tmp_path / "milepost.toml"
    config.write_text(f'max-body = "1MiB"\n{line}\n')
    async with service_with(str(config), log) as (client, reload):
        for spoil in (partial(config.write_text, ""), partial(config.write_text, 'max-body = "1MiB"\n'), config.unlink):
            spoil()
            assert "the new settings are bad, so the old ones stay" in await reload()
            assert await statuses(client) == [401, 401, 200]


async def test_a_key_that_one_reload_adds_is_not_taken_away_by_the_next(log, tmp_path):
    config = tmp_path / "milepost.toml"
    config.write_text("")
    async with service_with(str(config), log) as (client, reload):
        for text in ('api-key = "secret"', ""):
            config.write_text(text)
            await reload()
            assert await statuses(client) == [401, 401, 200]


async def test_a_config_from_a_pipe_is_remembered_for_a_reload(log):
    async with service_with(pipe_with('api-key = "secret"'), log) as (client, reload):
        assert "settings reloaded" in await reload()
        assert await statuses(client) == [401, 401, 200]


def test_a_named_pipe_is_opened_once_however_often_the_settings_are_read():
    os.mkfifo("config")
    threading.Thread(target=Path("config").write_text, args=['admin-key = "admin"'], daemon=True).start()
    assert [read_admin_settings({"config": "config"}, {}).admin_key for _ in range(2)] == ["admin", "admin"]


def test_a_certificate_from_a_pipe_can_be_loaded_again():
    issued = trustme.CA().issue_cert("127.0.0.1")
    certificate, key = pipe_with(issued.cert_chain_pems[0].bytes()), pipe_with(issued.private_key_pem.bytes())
    for _ in range(2):
        assert load_certificate(parse(["--backend", "127.0.0.1:1", "--tls-cert", certificate, "--tls-key", key])[0])


def test_relative_paths_in_a_piped_config_start_from_the_working_folder():
    settings, _ = parse(["--backend", "127.0.0.1:1", "--config", pipe_with('state-dir = "state"')])
    assert settings.state_dir == Path("state")
