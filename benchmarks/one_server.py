"""Time agents that resume long conversations on one llama-server, with and without Milepost.

    python -m benchmarks.one_server
    python -m benchmarks.one_server direct store 'store --prompt-cache-budget 20MiB' --seeds 1
    python -m benchmarks.one_server --model hybrid-9b --turn-tokens 2000 --system-tokens 12000 \\
        --cache-ram 8192 --engine-flags '-ngl 99 -t 8 -c 262144' --folder /mnt/ssd

The arms, each run on a fresh server:

    direct      no proxy
    unlimited   no proxy, and a prompt cache that never fills
    milepost    Milepost with no flags
    store       Milepost with the store, and two slots on the server

Milepost's arms may be followed by more flags for it. $MILEPOST_TEST_LLAMA_SERVER
names another build of the engine, such as one for a GPU. Compare times only
within one run.
"""

import argparse
import asyncio
import shlex
import tempfile
from contextlib import AsyncExitStack
from dataclasses import fields
from itertools import product
from pathlib import Path
from statistics import mean

from benchmarks.report import Row, print_json, print_table
from benchmarks.timed_agents import Workload, play
from rig.folders import folder_size
from rig.make_models import KINDS
from rig.servers import Argument, LlamaServer, MilepostServer, counter

DIRECT_ARMS = ("direct", "unlimited")
ARMS = (*DIRECT_ARMS, "milepost", "store")
STORE_STEPS = ("save", "thin", "restore")
# `--cache-ram -1` lifts only the limit on bytes, and leaves the prompt cache at most `-c` tokens.
# A size raises the limit on tokens to as many as fit, so a terabyte is what never fills.
UNLIMITED_MIB = 1024**2
QUIET_SECONDS = 0.5
MB = 1e6
AVERAGED = ("read_over_floor", "ttft_mean_s", "saved_mb", "thinned_mb", "kept_mb")
COLUMNS = {
    "Arm": "{arm}",
    "Over the floor": "{read_over_floor:.2f}",
    "Time to first token (s)": "{ttft_mean_s:.3f}",
    "Against direct": "{against_direct}",
    "Saved (MB)": "{saved_mb:.0f}",
    "Rewritten by thinning (MB)": "{thinned_mb:.0f}",
    "Kept (MB)": "{kept_mb:.0f}",
    "Errors": "{errors}",
}


async def run(arm: str, seed: int, options: argparse.Namespace) -> Row:
    """Play the workload through one arm, on a cold engine and an empty folder."""
    name, *proxy_flags = shlex.split(arm)
    workload = Workload(**{field.name: getattr(options, field.name) for field in fields(Workload)})
    async with AsyncExitStack() as stack:
        slots = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=options.folder)))
        if options.logs:
            options.logs.mkdir(parents=True, exist_ok=True)
            logs = Path(tempfile.mkdtemp(prefix=f"{name}-{seed}-", dir=options.logs.absolute()))
        else:
            logs = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="milepost-")))

        engine = LlamaServer(options.model, *engine_flags(name, slots, options), folder=logs)
        url = (await stack.enter_async_context(engine)).url
        if name == "store":
            proxy_flags = ["--steer", "store", "--checkpoint-dir", str(slots), *proxy_flags]
        if name not in DIRECT_ARMS:
            url = (await stack.enter_async_context(MilepostServer([engine.url], *proxy_flags, folder=logs))).url

        tokens_before, seconds_before = await prefill_totals(engine)
        result = await play(url, workload, seed)
        kept = await final_size(slots)
        tokens, seconds = await prefill_totals(engine)
        read = tokens - tokens_before
        return {
            "arm": arm,
            "model": options.model,
            "seed": seed,
            **result,
            "read": read,
            "read_over_floor": round(read / result["floor"], 3),
            "prefill_tokens_per_s": round(read / (seconds - seconds_before)),
            "kept_mb": round(kept / MB, 2),
            **await store_figures(url),
        }


def engine_flags(name: str, slots: Path, options: argparse.Namespace) -> list[Argument]:
    """Return llama-server's flags for an arm. `LlamaServer` adds one thread and a context of 32,768 by default."""
    flags: list[Argument] = ["-np", 2, "--slot-save-path", slots] if name == "store" else []
    cache_ram = UNLIMITED_MIB if name == "unlimited" else options.cache_ram
    return [*flags, *options.engine_flags, "--cache-ram", cache_ram]


async def prefill_totals(engine: LlamaServer) -> tuple[int, float]:
    """Return the tokens that the engine has prefilled since it started, and the seconds that they took."""
    return await engine.tokens_read(), await counter(engine.url, "llamacpp:prompt_seconds_total")


async def final_size(folder: Path) -> int:
    """Return the folder's size once it stops changing, since a save or a thinning may outlast the last reply."""
    before, size = 0, folder_size(folder)
    while size != before:
        await asyncio.sleep(QUIET_SECONDS)
        before, size = size, folder_size(folder)
    return size


async def store_figures(url: str) -> Row:
    """Return what the store wrote, and the count and mean seconds of each step. An arm with no store has none."""
    figures: Row = {
        "saved_mb": round(await counter(url, "milepost_saved_bytes_total") / MB, 2),
        "thinned_mb": round(await counter(url, "milepost_thinned_bytes_total") / MB, 2),
    }
    for step in STORE_STEPS:
        count = round(await counter(url, "milepost_steps_total", step=step))
        seconds = await counter(url, "milepost_step_seconds_total", step=step)
        figures[f"{step}_count"] = count
        figures[f"{step}_mean_s"] = round(seconds / count, 4) if count else None
    return figures


def summarise(rows: list[Row]) -> list[Row]:
    """Return a row for each arm, with its means over the seeds and its time to first token against direct's."""
    means: dict[str, Row] = {}
    for arm in dict.fromkeys(row["arm"] for row in rows):
        runs = [row for row in rows if row["arm"] == arm]
        means[arm] = {key: mean(run[key] for run in runs) for key in AVERAGED}
        means[arm] |= {"arm": arm, "errors": sum(run["errors"] for run in runs), "against_direct": ""}
    if "direct" in means:
        for row in means.values():
            row["against_direct"] = f"{row['ttft_mean_s'] / means['direct']['ttft_mean_s']:.2f}"
    return list(means.values())


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("arms", nargs="*", metavar="ARM", default=ARMS, help=f"default: {' '.join(ARMS)}")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3], metavar="N", help="default: 1 2 3")
    parser.add_argument("--model", choices=KINDS, default="hybrid-scale", help="default: hybrid-scale")
    # 4 MiB scales the engine's default of 8 GiB to the default model.
    parser.add_argument("--cache-ram", type=int, default=4, metavar="MIB", help="the prompt cache (default: 4)")
    parser.add_argument("--engine-flags", type=shlex.split, default=[], metavar="'FLAGS'", help="for every arm")
    parser.add_argument("--folder", type=Path, metavar="DIR", help="put the slot files in a new folder under this")
    parser.add_argument("--logs", type=Path, metavar="DIR", help="keep every server's log under this folder")
    group = parser.add_argument_group("workload")
    for field in fields(Workload):
        flag = "--" + field.name.replace("_", "-")
        group.add_argument(flag, type=field.type, default=field.default, metavar="N", help="default: %(default)s")
    options = parser.parse_args(arguments)
    if options.folder:
        options.folder = options.folder.absolute()  # the servers run in another directory
    for arm in options.arms:
        name, _, flags = arm.partition(" ")
        if name not in ARMS:
            parser.error(f"unknown arm {name!r}: choose from {', '.join(ARMS)}")
        if flags and name in DIRECT_ARMS:
            parser.error(f"{name} has no Milepost to take flags; the engine's go in --engine-flags")
    return options


def main() -> None:
    options = parse_options()
    rows = []
    # The arms take turns, so that a change in the machine's load falls on all of them alike.
    for seed, arm in product(options.seeds, options.arms):
        rows.append(asyncio.run(run(arm, seed, options)))
        print_json(rows[-1])
    print_table(summarise(rows), COLUMNS)


if __name__ == "__main__":
    main()
