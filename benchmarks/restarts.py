"""Run the real coding agents through `milepost run`, press Ctrl-C, start it again, and see what their next turns reuse.

    python -m benchmarks.restarts
    python -m benchmarks.restarts codex --program /tmp/venv/bin/milepost

Milepost is built into a wheel and installed outside the checkout, unless --program names one. It is given no flag, and
an empty home folder. Each client is run by the very command that Milepost prints for it. The model is the tiny hybrid
under Qwen3.5's own template, with its sampling biased so that each answer is one word.
"""

import argparse
import asyncio
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.report import Row, print_json, print_table
from rig.clients.programs import CLIENTS, Client
from rig.make_models import model_path
from rig.run_server import RunServer, llama_command, tokens_read
from rig.servers import LOOPBACK, Argument, free_port
from rig.tools import ROOT, chat_template, smollm2_file

ANSWER = "Done"
PROMPTS = ("What is in this folder?", "And what should I do next?")
TURN_SECONDS = 180
COLUMNS = {
    "Client": "{client}",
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


def engine_command() -> list[Argument]:
    vocabulary = json.loads(smollm2_file("tokenizer.json").read_bytes())["model"]["vocab"]
    one_word = ["-l", f"{vocabulary[ANSWER]}+100", "-l", f"{vocabulary['<|im_end|>']}+70"]
    one_word += ["--presence-penalty", "60", "--repeat-last-n", "1", "--reasoning", "off"]
    template = chat_template("Qwen3.5-4B")
    return llama_command("-m", model_path("hybrid"), "-c", 65536, "--chat-template-file", template, *one_word)


async def printed_command(server: RunServer, client: Client) -> str:
    heading = f"\n{client.title}:\n"
    while heading not in server.log():  # noqa: ASYNC110 - it is printed just after the first answer of /health
        await asyncio.sleep(0.05)
    return server.log().rpartition(heading)[2].partition("\n")[0].strip()


async def take_turn(server: RunServer, client: Client, number: int) -> Row:
    """Run one turn, and return the counts of its longest request, with all that the engine prefilled meanwhile."""
    home = server.folder / client.package.program
    project = home / "project"
    project.mkdir(parents=True, exist_ok=True)
    nowhere = f"http://{LOOPBACK}:{free_port()}"
    # Of the usual configuration only what keeps it off the network counts: the printed command overrides the rest.
    offline = {name: value for name, value in client.configure(nowhere, home).items() if "DISABLE" in name}
    offline |= {"HTTP_PROXY": nowhere, "HTTPS_PROXY": nowhere, "NO_PROXY": LOOPBACK}
    path = f"{(await asyncio.to_thread(client.package.install)).parent}:{os.environ['PATH']}"
    arguments = shlex.join(client.arguments(PROMPTS[number], resume=number > 0))
    line = f"git init -q && {await printed_command(server, client)} {arguments}"
    logged, before = len(server.log()), await tokens_read(server.engines[0])
    done = await asyncio.to_thread(
        subprocess.run,
        line,
        shell=True,
        cwd=project,
        env={"PATH": path, "HOME": str(home), **offline},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=TURN_SECONDS,
    )
    if done.returncode or ANSWER not in done.stdout:
        raise RuntimeError(f"{client.title} got no answer:\n{done.stdout}{done.stderr}\n{server.log()[-3000:]}")
    records = [json.loads(line) for line in server.log()[logged:].splitlines() if line.startswith('{"id"')]
    longest = max((each for each in records if "cached_tokens" in each), key=lambda each: each["prompt_tokens"])
    read = await tokens_read(server.engines[0]) - before
    return {"prompt": longest["prompt_tokens"], "cached": longest["cached_tokens"], "read": read}


async def measure(clients: list[Client], program: Path, folder: Path) -> list[Row]:
    homes = dict.fromkeys(("XDG_CACHE_HOME", "XDG_STATE_HOME", "XDG_CONFIG_HOME", "PYTHONPATH"), "")
    server = RunServer(engine_command(), folder=folder, program=program, env=homes | {"HOME": str(folder)})
    async with server:
        earlier = [(await take_turn(server, client, 0))["prompt"] for client in clients]
        await server.press_ctrl_c()
    rows = []
    async with server:
        for client, tokens in zip(clients, earlier, strict=True):
            turn = await take_turn(server, client, 1)
            title = f"{client.title} {client.package.version}"
            rows.append({"client": title, "earlier": tokens, **turn, "reuse": min(turn["cached"] / tokens, 1)})
            print_json(rows[-1])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clients", nargs="*", metavar="CLIENT", default=CLIENTS, help=f"default: {' '.join(CLIENTS)}")
    parser.add_argument("--program", type=Path, help="an installed `milepost`")
    parser.add_argument("--logs", type=Path, metavar="DIR", help="keep the log and the home folders under this folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="milepost-") as scratch:
        folder = Path(tempfile.mkdtemp(dir=options.logs or scratch)).resolve()
        program = options.program or install_wheel(Path(scratch))
        print_table(asyncio.run(measure([CLIENTS[name] for name in options.clients], program, folder)), COLUMNS)


if __name__ == "__main__":
    main()
