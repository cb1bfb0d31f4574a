"""`milepost run` starts the user's engine on a private port, and serves in its place."""

import asyncio
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import structlog
import uvloop

from milepost.cli.client_commands import CLIENTS, KEY_VARIABLE, Endpoint
from milepost.cli.engine_process import EngineProcess
from milepost.cli.flags import read_flags
from milepost.cli.service import Service, local_url, say, start_log
from milepost.cli.sidecar import ENGINE, Sidecar
from milepost.config import Settings
from milepost.config.errors import ConfigError
from milepost.config.settings import BACKEND, CONFIG, OPTIONS

if TYPE_CHECKING:
    from milepost.app import Proxy

log = structlog.get_logger()

FIRST_PAUSE = 0.25  # seconds before a restart, doubled for each crash in a row
LONGEST_PAUSE = 30.0
STEADY_SECONDS = 60.0  # of serving, after which a crash counts as the first
MOST_FAILED_STARTS = 5  # in a row
BUDGET_SECONDS = 2.0  # between looks at the other models' folders

EXAMPLE = "milepost run -- llama-server -m model.gguf"
EPILOG = f"""\
Milepost's flags go before the `--`, and are those of `milepost serve`. The
engine's own --host, --port, --api-key and TLS flags become Milepost's.

examples:
  {EXAMPLE}
  milepost run --prompt-cache-budget 100GiB -- llama-server --models-dir models
  milepost run -- vllm serve Qwen/Qwen3-8B --port 8000"""


def run(arguments: Sequence[str]) -> int:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    own, words = arguments[:split], arguments[split + 1 :]
    if own and not own[0].startswith("-"):
        raise ConfigError(f"put -- before the engine's command, as in: {EXAMPLE}")
    flags = read_flags(
        own,
        (ENGINE, CONFIG, *(option for option in OPTIONS if option is not BACKEND)),
        prog="milepost run",
        usage="%(prog)s [FLAG ...] -- COMMAND [ARGUMENT ...]",
        description="Start llama-server, vLLM or mlx-lm, and serve in its place.",
        epilog=EPILOG,
    )
    if not words:
        raise ConfigError(f"no engine given; try: {EXAMPLE}")
    sidecar = Sidecar(words, flags, os.environ)
    settings, warnings = sidecar.read_settings()
    start_log(settings, warnings)
    return uvloop.run(_run(sidecar, settings))


async def _run(sidecar: Sidecar, settings: Settings) -> int:
    service = Service(sidecar.read_settings)
    supervisor = Supervisor(sidecar, service)  # first, so that the model loads while the proxy does
    try:
        async with service.serving(settings, sidecar.folder.path) as proxy:
            stopped = asyncio.create_task(service.stop.wait())
            supervising = asyncio.create_task(supervisor.supervise(proxy))
            tasks = stopped, supervising, asyncio.create_task(_keep_to_budget(sidecar, proxy))
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            status = supervising.result() if supervising.done() else 0
            for task in tasks:
                task.cancel()
    finally:
        await supervisor.engine.stop()  # last, since leaving the proxy saves the slots
    return status


class Supervisor:
    """Starts the engine, and starts it again when it has crashed."""

    def __init__(self, sidecar: Sidecar, service: Service) -> None:
        self._sidecar = sidecar
        self._service = service
        self._command = sidecar.command
        self.engine = EngineProcess(sidecar.command.words, sidecar.command.environ)

    async def supervise(self, proxy: "Proxy") -> int:
        """Return the engine's status if it never serves, as when its command is wrong, or if it no longer starts."""
        if not await self._comes_up(proxy):
            return self._give_up("the engine ended before it was ready")
        say(_welcome(self._sidecar, proxy))
        self._service.ready()
        pause, failed_starts = FIRST_PAUSE, 0
        while failed_starts < MOST_FAILED_STARTS:
            since = time.monotonic()
            status = await asyncio.shield(self.engine.exited)
            if time.monotonic() - since >= STEADY_SECONDS:
                pause = FIRST_PAUSE
            log.warning("the engine ended; starting it again", status=status, seconds=pause)
            proxy.note_engine_exit()
            await self.engine.stop()
            await asyncio.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE)
            self._start_again()
            failed_starts = 0 if await self._comes_up(proxy) else failed_starts + 1
        return self._give_up("the engine no longer starts") or 1

    def _start_again(self) -> None:
        try:
            self.engine = EngineProcess(self._command.words, self._command.environ)
        except ConfigError as error:  # as while it is being upgraded; this counts as a failed start
            log.warning(str(error))

    async def _comes_up(self, proxy: "Proxy") -> bool:
        up = asyncio.create_task(proxy.backend_up())
        try:
            await asyncio.wait([up, self.engine.exited], return_when=asyncio.FIRST_COMPLETED)
            return not self.engine.exited.done()
        finally:
            up.cancel()

    def _give_up(self, why: str) -> int:
        status = self.engine.exited.result()
        if status:  # it ends well after --help or --version
            log.error(why, status=status)
        return status if status >= 0 else 128 - status


async def _keep_to_budget(sidecar: Sidecar, proxy: "Proxy") -> None:
    """Follow the other models' folders, since other Mileposts may start and stop."""
    while True:
        await asyncio.sleep(BUDGET_SECONDS)
        with suppress(OSError):  # the store reports a folder that has gone
            proxy.update(prompt_cache_budget=await asyncio.to_thread(sidecar.own_budget))


def _welcome(sidecar: Sidecar, proxy: "Proxy") -> str:
    settings, url = proxy.context.settings, local_url(proxy.url)
    lines = ["", f"Milepost is serving at {url}/v1, with its dashboard at {url}/admin/"]
    lines.append(f"To see it in a terminal: milepost status --url {url}")
    lines.append(f"It started the engine with: {' '.join(sidecar.command.added)}")
    if settings.steer == "store":
        size = f"{sidecar.budget / 1024**3:.3g} GiB" + " for all models together" * sidecar.shares_budget
        lines.append(f"Conversations, with their prompts, are saved in {settings.checkpoint_dir}, up to {size}.")
    if settings.guarded:
        lines.append(f"The commands below take the key from ${KEY_VARIABLE}.")
    # mlx-lm lists every model that has been downloaded.
    pools = sorted(proxy.context.fleet.pools, key=lambda pool: Path(pool.model).name != Path(sidecar.model).name)
    for pool in pools[:1]:
        backend = pool.backends[0]
        endpoint = Endpoint(url, pool.model or "local", backend.engine.info.context, settings.guarded)
        for title, (route, command) in CLIENTS.items():
            if backend.has_route(route):
                lines += ["", f"{title}:", f"  {command(endpoint)}"]
    return "\n".join([*lines, ""])
