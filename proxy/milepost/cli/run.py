"""`milepost run` starts the user's engine on a private port, and serves in its place."""

import asyncio
import os
from collections.abc import Sequence
from contextlib import closing, suppress
from socket import socket
from typing import TYPE_CHECKING

import uvloop

from milepost.cli.early_listener import EarlyListener
from milepost.cli.flags import read_flags
from milepost.cli.orphans import drop_orphans, record_claim
from milepost.cli.running import Running, RunRecord, local_url
from milepost.cli.service import Service, say, start_log
from milepost.cli.sidecar import BACKEND_WAIT, ENGINE, Sidecar
from milepost.cli.supervisor import Supervisor
from milepost.cli.welcome import welcome
from milepost.config import Settings
from milepost.config.errors import ConfigError
from milepost.config.settings import BACKEND, CONFIG, OPTIONS

if TYPE_CHECKING:
    from milepost.app import Proxy

BUDGET_INTERVAL = 2.0  # seconds between looks at the other models' folders
# What --help shows in place of the defaults of `milepost serve`.
DEFAULTS = {
    "host": "the engine's --host, or 127.0.0.1",
    "port": "the engine's own",
    "steer": "store if the engine can save, or else hints",
    "backend-wait": BACKEND_WAIT,
    "checkpoint-dir": "the engine's --slot-save-path, or a folder under ~/.cache/milepost",
    "prompt-cache-budget": "a quarter of the free disk, up to 64GiB, for all models together",
}

EXAMPLE = "milepost run -- llama-server -m model.gguf"
EPILOG = f"""\
Milepost's flags go before the `--`, and are those of `milepost serve`. The
engine's own --host, --port, --api-key and TLS flags become Milepost's.

examples:
  {EXAMPLE}
  milepost run --prompt-cache-budget 100GiB -- llama-server --models-dir models
  milepost run -- ollama serve
  milepost run -- vllm serve Qwen/Qwen3-8B --port 8000"""


def run(arguments: Sequence[str], listener: EarlyListener) -> int:
    """Run `milepost run`, and return its exit status. `listener` may have the port open already."""
    separator = len(arguments)
    if "--" in arguments:
        separator = arguments.index("--")
    own_words = arguments[:separator]
    engine_words = arguments[separator + 1 :]
    if own_words and not own_words[0].startswith("-"):
        raise ConfigError(f"put -- before the engine's command, as in: {EXAMPLE}")
    flags = read_flags(
        own_words,
        (ENGINE, CONFIG, *(option for option in OPTIONS if option is not BACKEND)),
        shown_defaults=DEFAULTS,
        prog="milepost run",
        usage="%(prog)s [FLAG ...] -- COMMAND [ARGUMENT ...]",
        description="Start your inference server, and serve in its place.",
        epilog=EPILOG,
    )
    if not engine_words:
        raise ConfigError(f"no engine given; try: {EXAMPLE}")
    with closing(Sidecar(engine_words, flags, os.environ)) as sidecar:
        start_log(sidecar.settings, sidecar.warnings)
        bound = listener.take(sidecar.settings.host, sidecar.settings.port)
        with closing(RunRecord(os.environ)) as record:
            return uvloop.run(_run(sidecar, bound, record))


async def _run(sidecar: Sidecar, bound: socket | None, record: RunRecord) -> int:
    """Run the engine and the proxy until a signal comes, or the supervisor gives up."""
    service = Service(sidecar.read_settings)
    supervisor = Supervisor(sidecar)  # first, so that the model loads while the proxy does
    ready = asyncio.Event()

    def announce() -> None:
        service.ready()
        ready.set()

    try:
        serving = service.serving(sidecar.settings, sidecar.folder.path, sidecar.ram_path, bound)
        async with serving as proxy:
            await asyncio.to_thread(record.update, _as_running(sidecar, proxy))
            stopped = asyncio.create_task(service.stop.wait())
            supervising = asyncio.create_task(supervisor.supervise(proxy, announce))
            keeping_folder = asyncio.create_task(_keep_folder(sidecar, proxy, record, ready))
            welcoming = asyncio.create_task(_say_welcome(sidecar, proxy, ready))
            tasks = (stopped, supervising, keeping_folder)
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in (*tasks, welcoming):
                task.cancel()
            if ready.is_set():  # a reload may have changed the keys just now
                await asyncio.to_thread(_claim_folder, sidecar, proxy.context.settings)
        await record_claim(sidecar.claim, proxy.context)
    finally:
        await supervisor.engine.stop()  # last, since leaving the proxy saves the slots
    if supervising in done:
        return supervising.result()
    return 0


async def _say_welcome(sidecar: Sidecar, proxy: "Proxy", ready: asyncio.Event) -> None:
    await ready.wait()
    say(await welcome(sidecar, proxy))


def _as_running(sidecar: Sidecar, proxy: "Proxy") -> Running:
    """Return what other commands need to know of this run. A reload may change it."""
    settings = proxy.context.settings
    certificate = None
    if settings.tls_cert:
        certificate = str(settings.tls_cert.absolute())
    folder = str(sidecar.folder.path)
    return Running(local_url(proxy.url), sidecar.model, folder, settings.admin_key, certificate)


async def _keep_folder(
    sidecar: Sidecar, proxy: "Proxy", record: RunRecord, ready: asyncio.Event
) -> None:
    """Keep the folder claimed and its budget current, since other runs may start and stop.

    It waits for `ready`, because a command that never serves, such as one with --version or a
    mistake, must take and delete nothing.
    """
    await ready.wait()
    while True:
        with proxy.context.metrics.survive("background"):  # the run would end with this task
            await asyncio.to_thread(_claim_folder, sidecar, proxy.context.settings)
            await asyncio.to_thread(record.update, _as_running(sidecar, proxy))
            await drop_orphans(sidecar.claim, proxy.context)
            budget = await asyncio.to_thread(sidecar.own_budget, trim=True)
            proxy.update(prompt_cache_budget=budget)
        await asyncio.sleep(BUDGET_INTERVAL)


def _claim_folder(sidecar: Sidecar, settings: Settings) -> None:
    with suppress(OSError):  # the store reports a folder that cannot be written
        sidecar.folder.claim(sidecar.owner(settings))
