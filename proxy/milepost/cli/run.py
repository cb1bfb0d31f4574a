"""`milepost run` starts the user's engine on a private port, and serves in its place."""

import asyncio
import os
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from socket import socket
from typing import TYPE_CHECKING

import uvloop

from milepost.cli.client_commands import CLIENTS, KEY_VARIABLE, Endpoint
from milepost.cli.early_listener import EarlyListener
from milepost.cli.flags import read_flags
from milepost.cli.orphans import drop_orphans, record_claim
from milepost.cli.service import Service, local_url, say, start_log
from milepost.cli.sidecar import ENGINE, Sidecar
from milepost.cli.supervisor import Supervisor
from milepost.config import Settings
from milepost.config.errors import ConfigError
from milepost.config.settings import BACKEND, CONFIG, OPTIONS

if TYPE_CHECKING:
    from milepost.app import Proxy

BUDGET_SECONDS = 2.0  # between looks at the other models' folders

EXAMPLE = "milepost run -- llama-server -m model.gguf"
EPILOG = f"""\
Milepost's flags go before the `--`, and are those of `milepost serve`. The
engine's own --host, --port, --api-key and TLS flags become Milepost's.

examples:
  {EXAMPLE}
  milepost run --prompt-cache-budget 100GiB -- llama-server --models-dir models
  milepost run -- vllm serve Qwen/Qwen3-8B --port 8000"""


def run(arguments: Sequence[str], listener: EarlyListener) -> int:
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
    with closing(Sidecar(words, flags, os.environ)) as sidecar:
        start_log(sidecar.settings, sidecar.warnings)
        return uvloop.run(_run(sidecar, listener.take(sidecar.settings.host, sidecar.settings.port)))


async def _run(sidecar: Sidecar, bound: socket | None) -> int:
    service = Service(sidecar.read_settings)
    supervisor = Supervisor(sidecar)  # first, so that the model loads while the proxy does
    ready = asyncio.Event()

    def announce() -> None:
        say(_welcome(sidecar, proxy))
        service.ready()
        ready.set()

    try:
        async with service.serving(sidecar.settings, sidecar.folder.path, sidecar.ram_path, bound) as proxy:
            stopped = asyncio.create_task(service.stop.wait())
            supervising = asyncio.create_task(supervisor.supervise(proxy, announce))
            tasks = stopped, supervising, asyncio.create_task(_keep_folder(sidecar, proxy, ready))
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in tasks:
                task.cancel()
            if ready.is_set():  # a reload may have changed the keys just now
                await asyncio.to_thread(_claim_folder, sidecar, proxy.context.settings)
        await record_claim(sidecar.claim, proxy.context)
    finally:
        await supervisor.engine.stop()  # last, since leaving the proxy saves the slots
    return supervising.result() if supervising in done else 0


async def _keep_folder(sidecar: Sidecar, proxy: "Proxy", ready: asyncio.Event) -> None:
    """Follow the disk and the other models' folders, since other Mileposts may start and stop.

    A command that never serves, such as one with --version or a mistake, must take and delete nothing.
    """
    await ready.wait()
    while True:
        await asyncio.to_thread(_claim_folder, sidecar, proxy.context.settings)
        await drop_orphans(sidecar.claim, proxy.context)
        proxy.update(prompt_cache_budget=await asyncio.to_thread(sidecar.own_budget, trim=True))
        await asyncio.sleep(BUDGET_SECONDS)


def _claim_folder(sidecar: Sidecar, settings: Settings) -> None:
    with suppress(OSError):  # the store reports a folder that cannot be written
        sidecar.folder.claim(sidecar.owner(settings))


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
