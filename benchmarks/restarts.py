"""Run the real coding agents through `milepost run`, press Ctrl-C, start it again, and see what their next turns reuse.

    python -m benchmarks.restarts
    python -m benchmarks.restarts codex --interrupted later --program /tmp/venv/bin/milepost

Milepost is built into a wheel and installed outside the checkout, unless --program names one. It is given no flag, and
an empty home folder. Each client is run by the very command that Milepost prints for it. Before the Ctrl-C it is
interrupted twice, in a prefill and in a reply: in its first two turns, or later, after a whole turn; or never.
The engine is a paced llama-server with the tiny hybrid model under Qwen3.5's own template, and the counts are its own.
The status is 1 if a client reuses less than 95% of its earlier prompt.
"""

import argparse
import asyncio
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from benchmarks.report import Row, print_json, print_table
from rig.clients.programs import CLIENTS, Client
from rig.clients.turns import PACE, Turn, engine_command, take_turn
from rig.run_server import RunServer
from rig.tools import ROOT

MIN_REUSE = 0.95
# Each is long enough to push the last reply out of the sampler's sight, which would else cut the next one short.
MANNER = " Please keep your answer short, use plain words, do not run any tools, and do not change any file for now."
OPENING = "What is in this folder?" + MANNER
PASTED = "What does this log say? " + " ".join(f"Job {number} passed." for number in range(700)) + MANNER
SECOND_THOUGHT = "Never mind that. Which tests should I write first?" + MANNER
RESUMING = Turn("And what should I do next?" + MANNER)
# The turns before the Ctrl-C, by when they are interrupted.
STORIES = {
    "never": (Turn(OPENING),),
    "first": (Turn(OPENING, "prefill"), Turn(SECOND_THOUGHT, "reply")),
    "later": (Turn(OPENING), Turn(SECOND_THOUGHT, "reply"), Turn(PASTED, "prefill")),
}
COLUMNS = {
    "Client": "{client}",
    "Interrupted": "{story}",
    "Earlier prompt": "{earlier:,}",
    "Next prompt": "{prompt:,}",
    "Cached": "{cached:,}",
    "Of the earlier": "{reuse:.1%}",
    "Prefilled in that turn": "{read:,}",
}


def install_wheel(folder: Path) -> Path:
    """Build the wheel, install it in a new environment, and return its `milepost`."""
    quietly = {"PYTHONPATH": "", "PIP_QUIET": "1"}

    def run(*command: str | Path) -> None:
        subprocess.run(command, cwd=folder, env=os.environ | quietly, check=True, stdout=sys.stderr)

    run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT)
    run(sys.executable, "-m", "venv", "venv")
    run(folder / "venv/bin/pip", "install", *folder.glob("milepost-*.whl"))
    return folder / "venv/bin/milepost"


async def tell_story(server: RunServer, client: Client, story: str) -> int:
    """Run the turns before the Ctrl-C, and return the length of the last prompt that was prefilled to its end."""
    prefilled = 0
    for number, turn in enumerate(STORIES[story]):
        counts = await take_turn(server, client, turn, resume=number > 0)
        if turn.interrupted_in != "prefill":
            prefilled = counts.prompt
    return prefilled


async def measure(clients: list[Client], story: str, program: Path, folder: Path) -> list[Row]:
    homes = dict.fromkeys(("XDG_CACHE_HOME", "XDG_STATE_HOME", "XDG_CONFIG_HOME", "PYTHONPATH"), "")
    environment = homes | {"HOME": str(folder)} | PACE.environment()
    server = RunServer(engine_command(), folder=folder, program=program, env=environment)
    async with server:
        earlier = [await tell_story(server, client, story) for client in clients]
        await server.press_ctrl_c()
    rows = []
    async with server:
        for client, tokens in zip(clients, earlier, strict=True):
            counts = await take_turn(server, client, RESUMING, resume=True)
            title = f"{client.title} {client.package.version}"
            reuse = min(counts.cached / tokens, 1)
            rows.append({"client": title, "story": story, "earlier": tokens, **asdict(counts), "reuse": reuse})
            print_json(rows[-1])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clients", nargs="*", metavar="CLIENT", default=CLIENTS, help=f"default: {' '.join(CLIENTS)}")
    parser.add_argument("--interrupted", nargs="+", choices=STORIES, default=[*STORIES], help="default: each in turn")
    parser.add_argument("--program", type=Path, help="an installed `milepost`")
    parser.add_argument("--logs", type=Path, metavar="DIR", help="keep the log and the home folders under this folder")
    options = parser.parse_args()
    clients = [CLIENTS[name] for name in options.clients]
    rows = []
    with tempfile.TemporaryDirectory(prefix="milepost-") as scratch:
        program = options.program or install_wheel(Path(scratch))
        for story in options.interrupted:
            folder = Path(tempfile.mkdtemp(prefix=f"{story}-", dir=options.logs or scratch)).resolve()
            rows += asyncio.run(measure(clients, story, program, folder))
    print_table(rows, COLUMNS)
    if any(row["reuse"] < MIN_REUSE for row in rows):
        raise SystemExit(f"some clients reused less than {MIN_REUSE:.0%}")


if __name__ == "__main__":
    main()
