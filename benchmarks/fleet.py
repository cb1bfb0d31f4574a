"""Play the agent workload through several routers, each in front of a fresh reference fleet.

    python -m benchmarks.fleet
    python -m benchmarks.fleet milepost smg-tuned --cache-ram 8192 --seeds 1 2 3
    python -m benchmarks.fleet 'milepost --steer store --checkpoint-dir {slots}' smg --save-path
    python -m benchmarks.fleet run

A router is a name, optionally followed by its own flags, in which {slots} stands for the shared folder.
`run` stands for one engine with its default flags under `milepost run`, in place of the fleet.
"""

import argparse
import asyncio
import shlex
import tempfile
from contextlib import AsyncExitStack
from itertools import product
from pathlib import Path
from statistics import fmean

from benchmarks.reference import add_fleet_options, fresh_fleet
from benchmarks.report import Row, grouped, print_json, print_table, span
from benchmarks.routers import ROUTERS, router_server
from rig.agents import play
from rig.folders import FolderGauge
from rig.make_models import ARCHITECTURES, model_path
from rig.redis_servers import RedisServer
from rig.run_server import RunServer, llama_command, tokens_read
from rig.servers import counter

RUN = "run"
COLUMNS = {
    "Router": "{router}",
    "Prefilled": "{read:,.0f}",
    "Over the floor": "{over_floor}",
    "Mean (s)": "{mean_s:.3f}",
    "p95 (s)": "{p95_s:.3f}",
    "Errors": "{errors}",
}
AVERAGED = ("read", "read_over_floor", "mean_s", "p95_s", "least_reuse")


def over_seeds(runs: list[Row]) -> Row:
    """Give the means of runs that differ only in their seed, with the sum of their errors."""
    row: Row = runs[0] | {key: fmean(run[key] for run in runs) for key in AVERAGED}
    row["errors"] = sum(run["errors"] for run in runs)
    row["over_floor"] = f"{row['read_over_floor']:.2f}"
    if len(runs) > 1:
        row["over_floor"] += f" ({span(runs, 'read_over_floor', '.2f')})"
    return row


async def contest(router: str, kind: str, seed: int, options: argparse.Namespace, tenants: int = 0) -> Row:
    name, *flags = shlex.split(router)
    if name == RUN:
        result = await _play_under_run(flags, kind, seed, options)
        return {"router": router, "model": kind, "seed": seed, "tenants": 0, **result}
    keys = [f"key-{number}" for number in range(tenants)]
    flags += [f"--tenant=tenant-{number}={key}" for number, key in enumerate(keys)]
    gauge = FolderGauge()
    async with fresh_fleet(kind, options) as fleet, AsyncExitStack() as stack:
        if options.replicas > 1 and name == "milepost":
            flags += ["--redis", (await stack.enter_async_context(RedisServer(folder=fleet.folder))).url]
        servers = [await stack.enter_async_context(router_server(name, flags, fleet)) for _ in range(options.replicas)]
        watching = asyncio.create_task(gauge.watch(fleet.slot_folder))
        try:
            result = await _play([server.url for server in servers], fleet.urls, seed, options, keys)
        finally:
            watching.cancel()
        stored = name == "milepost" and options.save_path
        written = sum([await counter(server.url, "milepost_saved_bytes_total") for server in servers]) if stored else 0
    peak = {"peak_folder_bytes": gauge.peak, "written_bytes": round(written)} if options.save_path else {}
    return {"router": router, "model": kind, "seed": seed, "tenants": tenants, **result, **peak}


async def _play(urls: list[str], engines: list[str], seed: int, options: argparse.Namespace, keys: list[str]) -> Row:
    return await play(
        urls,
        engines,
        agents=options.agents,
        turns=options.turns,
        parallel=options.parallel,
        seed=seed,
        reword_replies=options.reword_replies,
        keys=keys,
    )


async def _play_under_run(flags: list[str], kind: str, seed: int, options: argparse.Namespace) -> Row:
    """Play against `milepost run`. Its engine is private, so its counter is read here, probes included."""
    command = llama_command("-m", model_path(kind).absolute(), "-a", "tiny", "-c", 32768, *options.engine_flags)
    with tempfile.TemporaryDirectory(prefix="milepost-") as folder:
        async with RunServer(command, *flags, folder=Path(folder)) as server:
            result = await _play([server.url], [], seed, options, keys=[])
            read = await tokens_read(server.engines[0])
    return result | {"read": read, "read_over_floor": round(read / result["floor"], 2)}


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("routers", nargs="*", metavar="ROUTER", default=ROUTERS, help=f"default: {' '.join(ROUTERS)}")
    parser.add_argument("--models", nargs="+", choices=ARCHITECTURES, default=["hybrid"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1], metavar="N")
    parser.add_argument("--reword-replies", action="store_true", help="replies come back changed in the next turn")
    parser.add_argument("--agents", type=int, default=8, metavar="N")
    parser.add_argument("--turns", type=int, default=16, metavar="N")
    parser.add_argument("--parallel", type=int, default=2, metavar="N", help="requests in flight (default: 2)")
    parser.add_argument("--replicas", type=int, default=1, metavar="N", help="of each router; Milepost's share a Redis")
    parser.add_argument("--tenants", nargs="+", type=int, default=[0], metavar="N", help="that share the agents")
    add_fleet_options(parser)
    options = parser.parse_args(arguments)
    for router in options.routers:
        if router.partition(" ")[0] not in (*ROUTERS, RUN):
            parser.error(f"unknown router {router!r}: choose from {', '.join(ROUTERS)}, {RUN}")
        if "{slots}" in router and not options.save_path:
            parser.error("{slots} needs --save-path")
    return options


def main() -> None:
    options = parse_options()
    rows = []
    for kind, seed, router, tenants in product(options.models, options.seeds, options.routers, options.tenants):
        row = asyncio.run(contest(router, kind, seed, options, tenants))
        print_json(row)
        rows.append(row | {"arm": (kind, router, tenants)})
    columns = dict(COLUMNS)
    if len(options.models) > 1:
        columns["Model"] = "{model}"
    if any(options.tenants):
        columns |= {"Tenants": "{tenants}", "Least reuse of a tenant": "{least_reuse:.1%}"}
    print_table([over_seeds(runs) for runs in grouped(rows, "arm").values()], columns)


if __name__ == "__main__":
    main()
