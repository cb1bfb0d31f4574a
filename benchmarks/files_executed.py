"""Count the source files that run for the second turn of a chat, on a real llama-server.

python -m benchmarks.files_executed [--list]
"""

import asyncio
import random
import sys
import tempfile
import threading
from pathlib import Path
from types import FrameType

import aiohttp

from benchmarks.report import Row, print_json, print_table
from milepost import logs
from milepost.app import serving
from milepost.config import BackendSettings, Settings
from rig.agents import Message, say
from rig.servers import LlamaServer
from rig.tools import ROOT

SOURCE = (str(ROOT / "proxy"), str(ROOT / "tokenizers"))


async def files_of_a_second_turn(folder: Path, steer: str, displaced: bool) -> set[str]:
    """Profile one turn. If `displaced`, a side request has taken its slot, so the store saves and restores."""
    files: set[str] = set()

    def note(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and frame.f_code.co_filename.startswith(SOURCE):
            files.add(frame.f_code.co_filename)

    async def send(messages: list[Message]) -> Message:
        body = {"model": "tiny", "messages": messages, "max_tokens": 4}
        async with http.post(f"{proxy.url}/v1/chat/completions", json=body, raise_for_status=True) as response:
            reply: Message = (await response.json())["choices"][0]["message"]
        return reply

    rng = random.Random(1)
    async with LlamaServer("hybrid", "-np", 1, "--cache-ram", 0, "--slot-save-path", folder, folder=folder) as engine:
        backends = (BackendSettings(engine.url, engine.name),)
        settings = Settings(backends, port=0, steer=steer, checkpoint_dir=folder, probe_interval=3600)
        async with serving(settings) as proxy, aiohttp.ClientSession() as http:
            await proxy.ready()
            await proxy.context.fleet.pools[0].identifier.load()
            history = [say("system", 600, rng), say("user", 600, rng)]
            history += [await send(history), say("user", 100, rng)]
            if displaced:
                await send([say("user", 1000, rng)])
            threading.setprofile(note)
            sys.setprofile(note)
            await send(history)
            sys.setprofile(None)
            return set(files)


def main() -> None:
    logs.configure("info", "json")
    rows: list[Row] = []
    cases = {"no flags": ("hints", False), "store": ("store", False), "store after a side request": ("store", True)}
    for case, (steer, displaced) in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            files = asyncio.run(files_of_a_second_turn(Path(folder), steer, displaced))
        rows.append({"case": case, "files": len(files)})
        names = sorted(str(Path(file).relative_to(ROOT)) for file in files)
        print_json(rows[-1] | ({"names": names} if "--list" in sys.argv else {}))
    print_table([{row["case"]: row["files"] for row in rows}], {case: f"{{{case}}}" for case in cases})


if __name__ == "__main__":
    main()
