"""The reference fleet: two small llama-servers whose prompt caches hold two or three conversations each."""

import argparse
import shlex
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from rig.servers import Argument, LlamaServer


@dataclass(frozen=True, slots=True)
class Fleet:
    urls: list[str]
    folder: Path  # for logs, the router's too
    slot_folder: Path | None


def add_fleet_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("engines")
    group.add_argument("--engines", type=int, default=2, metavar="N", help="how many (default: 2)")
    # 4 MiB scales the engine's default of 8 GiB to the tiny models.
    group.add_argument("--cache-ram", type=int, default=4, metavar="MIB", help="each one's prompt cache (default: 4)")
    group.add_argument("--default-flags", action="store_true", help="give them neither -np 2 nor --cache-ram")
    group.add_argument("--save-path", action="store_true", help="give them one shared --slot-save-path")
    group.add_argument("--engine-flags", type=shlex.split, default=[], metavar="'FLAGS'", help="give them these too")
    group.add_argument("--logs", type=Path, metavar="DIR", help="keep every server's log under this folder")


@asynccontextmanager
async def fresh_fleet(kind: str, options: argparse.Namespace) -> AsyncIterator[Fleet]:
    """Cold engines and an empty folder, so that no run inherits another's cache."""
    async with AsyncExitStack() as stack:
        folder = scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="milepost-")))
        if options.logs:
            options.logs.mkdir(parents=True, exist_ok=True)
            folder = Path(tempfile.mkdtemp(prefix=f"{kind}-", dir=options.logs.absolute()))

        flags: list[Argument] = [] if options.default_flags else ["-np", 2, "--cache-ram", options.cache_ram]
        slot_folder = scratch / "slots" if options.save_path else None
        if slot_folder:
            slot_folder.mkdir()
            flags += ["--slot-save-path", slot_folder]

        engines = [
            await stack.enter_async_context(LlamaServer(kind, *flags, *options.engine_flags, folder=folder))
            for _ in range(options.engines)
        ]
        yield Fleet([engine.url for engine in engines], folder, slot_folder)
