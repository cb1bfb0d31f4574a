"""Record a session of the real Aider, and replay it on the hybrid model, directly and through `milepost run`.

    python -m benchmarks.aider
    python -m benchmarks.aider diff --recordings /tmp/recordings --engine-flags='--checkpoint-min-step 512'

Aider is installed from PyPI on first use. The tokens are by the engine's counter, so they include whatever Milepost has
it prefill. *Turns* are the requests that edit. The others ask for a commit's message or for a summary. The status is 1
if Milepost's turns take more than half of a direct connection's.
"""

import argparse
import asyncio
import shlex
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import aiohttp

from benchmarks.published_sizes import engine_counter
from benchmarks.report import Row, print_json, print_table
from rig.clients import aider
from rig.clients.recording import Request, load, save
from rig.clients.replay import OUTPUT_TOKENS
from rig.desk_servers import Arm, Setup
from rig.one_server import probed
from rig.paced import Pace
from rig.run_server import RunServer
from rig.tools import chat_template

MAX_RATIO = 0.5
COLUMNS = {
    "Edit format": "{edit_format}",
    "Turns, direct": "{direct[main]:,}",
    "Turns, `milepost run`": "{run[main]:,}",
    "Ratio": "{ratio:.2f}",
    "All requests, direct": "{direct[all]:,}",
    "All requests, `milepost run`": "{run[all]:,}",
    "Ratio of all": "{ratio_of_all:.2f}",
}


def recording_of(edit_format: str, options: argparse.Namespace) -> list[Request]:
    """Return a recording from the folder of recordings, or else make it."""
    name = f"aider-{aider.PACKAGE.version}-{edit_format}-{options.turns}-{options.modules}.jsonl"
    if options.recordings and (options.recordings / name).exists():
        return load(options.recordings / name)
    requests = asyncio.run(aider.record(edit_format, aider.changes(options.turns), options.modules))
    if options.recordings:
        save(requests, options.recordings / name)
    return requests


async def replay(requests: Sequence[Request], arm: Arm, each_request: bool) -> Counter[str]:
    """Return the tokens that the engine prefilled for each kind of request, and for "all"."""
    server = arm.servers[0]
    prefilled = Counter[str]()
    async with arm.running(), aiohttp.ClientSession(arm.url, raise_for_status=True) as http:
        if isinstance(server, RunServer):
            await probed(server)
        total = await engine_counter(server)
        for request in requests:
            body = request.body | {"max_tokens": OUTPUT_TOKENS}
            async with http.post(request.path, json=body, headers=request.headers) as response:
                await response.read()
            before = total
            total = await engine_counter(server)
            prefilled.update({request.kind: total - before, "all": total - before})
            if each_request:
                print(f"{request.kind:4} prefilled {total - before:6,}", file=sys.stderr)
    return prefilled


def compare(edit_format: str, options: argparse.Namespace) -> Row:
    requests = recording_of(edit_format, options)
    prefilled = {}
    for name, own_flags in {"direct": [], "run": options.engine_flags}.items():
        flags = ["--chat-template-file", str(chat_template("Qwen3.5-4B")), *options.slots_flags, *own_flags]
        setup = Setup("hybrid", Pace(options.prefill), flags)
        with tempfile.TemporaryDirectory(prefix="milepost-") as folder:
            arm = Arm(name, setup, aider.CONTEXT, Path(folder))
            prefilled[name] = asyncio.run(replay(requests, arm, options.each_request))
    direct, run = prefilled["direct"], prefilled["run"]
    ratios = {"ratio": run["main"] / direct["main"], "ratio_of_all": run["all"] / direct["all"]}
    return {"edit_format": edit_format, **prefilled, **ratios}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("edit_formats", nargs="*", metavar="FORMAT", default=[*aider.EDIT_FORMATS], help=" ".join(aider.EDIT_FORMATS))
    add("--turns", type=int, default=10)
    add("--modules", type=int, default=aider.MAX_MODULES, choices=range(1, aider.MAX_MODULES + 1), metavar="N")
    add("--prefill", type=float, default=20_000, help="tokens a second, on the paced engine")
    add("--one-slot", dest="slots_flags", action="store_const", const=["-np", "1"], default=[], help="in both arms")
    add("--engine-flags", type=shlex.split, default=[], metavar="WORDS", help="under `milepost run` alone")
    add("--recordings", type=Path, metavar="DIR", help="reuse the recordings here, and add any others")
    add("--each-request", action="store_true", help="print what each request prefilled, to standard error")
    options = parser.parse_args()
    if unknown := set(options.edit_formats) - set(aider.EDIT_FORMATS):
        parser.error(f"no such edit format: {', '.join(sorted(unknown))}")

    rows = []
    for edit_format in options.edit_formats:
        rows.append(compare(edit_format, options))
        print_json(rows[-1])
    print_table(rows, COLUMNS)
    if over := [row["edit_format"] for row in rows if row["ratio"] > MAX_RATIO]:
        raise SystemExit(f"milepost run prefilled too much: {', '.join(over)}")


if __name__ == "__main__":
    main()
