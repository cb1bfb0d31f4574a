"""Check that what an earlier release stored is used: its slot files, with its state folder or its Redis.

    python -m benchmarks.upgrade [--release COMMIT]

That release is taken from this repository's history. It saves a conversation and stops. This one then starts on the
same state, in front of a restarted engine, and is sent the conversation's next turn.
"""

import argparse
import asyncio
import os
import subprocess
import tempfile
from contextlib import AsyncExitStack, suppress
from itertools import product
from pathlib import Path

from benchmarks.report import Row, print_json, print_table, span
from rig.dialogues import aside, dialogue, extended
from rig.make_models import ARCHITECTURES
from rig.one_server import ONE_SLOT, STORE, Rig
from rig.redis_servers import RedisServer
from rig.servers import Argument, LlamaServer, MilepostServer
from rig.tools import ROOT

FIRST_RELEASE = "ee8edc4f1855ecb83ef36a5d19164e88512e14ca"
TRIAL_SECONDS = 10
COLUMNS = {"Runs": "{runs}", "Reused of the earlier turn": "{share}"}


async def upgrade(earlier: Path, kind: str, old_engine: bool, redis: bool, folder: Path) -> Row:
    chat = dialogue(600, 3000, 4)
    async with AsyncExitStack() as stack:
        engine = LlamaServer(kind, *ONE_SLOT, "--slot-save-path", folder, folder=folder, old=old_engine)
        await stack.enter_async_context(engine)
        flags: list[Argument] = [*STORE, "--checkpoint-dir", folder]
        if redis:
            flags += ["--redis", (await stack.enter_async_context(RedisServer(folder=folder))).url]
        env = {"PYTHONPATH": f"{earlier / 'proxy'}{os.pathsep}{earlier / 'tokenizers'}"}
        if redis:
            env["XDG_STATE_HOME"] = str(folder / "elsewhere")  # so that only Redis can tell the later release
        async with MilepostServer([engine.url], *flags, folder=folder, env=env) as proxy:
            first = await Rig(engine, proxy, folder).send(chat)
            await aside(Rig(engine, proxy, folder), seed=5)
        await engine.restart()
        async with MilepostServer([engine.url], *flags, folder=folder) as proxy:
            await (client := Rig(engine, proxy, folder)).settled()
            await _until_recognised(proxy)
            last = await client.send(extended(chat, 100))
    where = {"engine": "build 9222" if old_engine else "today's", "state": "Redis" if redis else "the state folder"}
    return {**where, "model": kind, "share": last.reused / first.prompt}


async def _until_recognised(proxy: MilepostServer) -> None:
    """Wait for the trial of the earlier files, which takes idle time and would otherwise be charged to the turn."""
    with suppress(TimeoutError):  # files that are never recognised show as no reuse
        async with asyncio.timeout(TRIAL_SECONDS):
            while "shares saved conversations" not in proxy.log():  # noqa: ASYNC110 - it is another process's log
                await asyncio.sleep(0.05)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--release", default=FIRST_RELEASE, metavar="COMMIT", help="default: the first")
    release, rows = parser.parse_args().release, []
    with tempfile.TemporaryDirectory(prefix="milepost-") as earlier:
        archive = subprocess.run(["git", "archive", release], cwd=ROOT, check=True, capture_output=True).stdout
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        for old_engine, kind, redis in product((False, True), ARCHITECTURES, (False, True)):
            with tempfile.TemporaryDirectory(prefix="milepost-") as folder:
                rows.append(asyncio.run(upgrade(Path(earlier), kind, old_engine, redis, Path(folder))))
            print_json(rows[-1])
    print_table([{"runs": len(rows), "share": span(rows, "share", ".1%")}], COLUMNS)


if __name__ == "__main__":
    main()
