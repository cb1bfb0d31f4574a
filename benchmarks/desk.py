"""Time coding agents on one paced engine at real sizes, through Milepost and beside a direct connection.

    python -m benchmarks.desk --seeds 1 2 3
    python -m benchmarks.desk team-131072 --arms run earlier --source ../earlier-release
    python -m benchmarks.desk solo --model thin-27b --scale 0.25 --prefill 1090

    solo          one agent
    delegate      one agent, with side requests and sub-agents between its turns
    team-CONTEXT  four agents at once, on an engine with that `-c`
    restart       one agent, then Ctrl-C, the same command again with a cold page cache, and one more turn

A request's excess is its time to the first token, less the prefill of the tokens that are new. Times are over the
requests that succeeded. Bytes written, and memory, cover the untimed start and the stop too. A run takes minutes, and
up to 16 GB of memory. With --results, a long series can be interrupted and taken up again.

The seconds spared are summed over the timed requests: as Milepost claims them, and as the measured difference from the
direct arm's times to the first token. Only seeds on which neither arm had an error are compared.
"""

import argparse
import asyncio
import json
import shlex
import shutil
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean, median_high

from xxhash import xxh3_64_hexdigest

from benchmarks.report import Row, grouped, print_json, print_table
from rig.desk import SCENES, Desk, Request, Scene
from rig.desk_servers import ARMS, CLAIMING_ARMS, Arm, Setup, written_by_children
from rig.make_models import KINDS, model_path
from rig.paced import Pace

GB = 10**9
MIN_KEPT_GB = 0.001  # less is Milepost's own state, and no conversation
MIN_COMPARED_SECONDS = 5.0  # a smaller difference is mostly noise, so a claim is not given as a share of it
LENGTHS = {
    "tokens": "of each conversation, when the timing starts",
    "system_tokens": "of the system prompt",
    "turns": "for each agent",
    "agents": "that work at once",
    "context": "the engine's -c",
}
COLUMNS = {
    "Scene": "{scene}",
    "Arm": "{arm}",
    "Seeds": "{seeds}",
    "First token (s)": "{first}",
    "Of direct": "{of_direct}",
    "Slowest (s)": "{slowest}",
    "Excess (s)": "{excess}",
    "Spared (s): claimed, measured": "{spared}",
    "Errors": "{errors}",
    "Written / kept (GB)": "{disk}",
    "Peak memory (GB)": "{memory:.1f}",
    "To stop (s)": "{stop:.1f}",
}


@dataclass(frozen=True)
class Run:
    """A run is one scene, played once on one arm."""

    scene_name: str
    scene: Scene
    arm: str
    seed: int
    setup: Setup

    @property
    def label(self) -> str:
        return f"{self.scene_name}-{self.arm}-{self.seed}"

    @property
    def key(self) -> str:
        """Tell this run from any other that could give other figures."""
        return xxh3_64_hexdigest(repr(replace(self, setup=replace(self.setup, source=None))).encode())


def print_request(run: Run, request: Request) -> None:
    outcome = request.error or f"first token {request.first_token:.2f} s, excess {request.excess:.2f} s"
    counts = f"{request.tokens} tokens, {request.new} new, {request.prefilled} prefilled"
    print(f"{run.label} {request.kind}: {counts}; {outcome}", file=sys.stderr, flush=True)


def summarise(requests: Sequence[Request]) -> Row:
    """Sum up the timed requests. The times are left out if none of them succeeded."""
    timed = [request for request in requests if request.timed]
    served = [request for request in timed if not request.error]
    row: Row = {
        "requests": len(timed),
        "errors": len(timed) - len(served),
        "untimed_errors": sum(1 for request in requests if request.error and not request.timed),
    }
    if not served:
        return row
    first_tokens = [request.first_token for request in served]
    excesses = [request.excess for request in served]
    measures = {
        "first_mean_s": fmean(first_tokens),
        "first_max_s": max(first_tokens),
        "excess_mean_s": fmean(excesses),
        "excess_p50_s": median_high(excesses),
        "excess_max_s": max(excesses),
        "worst_gap_s": max(request.longest_gap for request in served),
        "read_over_floor": sum(request.prefilled for request in served) / sum(request.new for request in served),
    }
    return row | {name: round(measure, 3) for name, measure in measures.items()}


async def play(run: Run, arm: Arm, verbose: bool) -> Row:
    on_request = None
    if verbose:
        on_request = partial(print_request, run)
    desk = Desk(arm.url, run.scene, run.seed, run.setup.pace.prefill, on_request)
    written_before = written_by_children()
    if run.scene.restarts:
        async with arm.running():
            await desk.play()
        arm.empty_page_cache()
    claim: Row = {}
    async with arm.running():
        if run.scene.restarts:
            await desk.resume()
        else:
            await desk.play()
        if run.arm in CLAIMING_ARMS:
            claim["claimed_s"] = round(await desk.claimed_seconds(), 2)
    return {
        "key": run.key,
        "scene": run.scene_name,
        "arm": run.arm,
        "seed": run.seed,
        "model": run.setup.model,
        **summarise(desk.requests),
        **claim,
        "written_gb": round((written_by_children() - written_before) / GB, 3),
        "kept_gb": round(arm.kept_bytes() / GB, 3),
        "peak_memory_gb": round(arm.peak_memory / GB, 2),
        "stop_s": round(arm.stop_seconds[0], 2),
    }


def measure(run: Run, options: argparse.Namespace) -> Row:
    """Play a run in a new folder. A process plays one at a time, since it counts all its children's writes."""
    with tempfile.TemporaryDirectory(prefix="milepost-", dir=options.folder) as folder:
        arm = Arm(run.arm, run.setup, run.scene.context, Path(folder).resolve())
        try:
            return asyncio.run(play(run, arm, options.verbose))
        finally:
            if options.logs:
                options.logs.mkdir(parents=True, exist_ok=True)
                for log in arm.folder.glob("*.log"):
                    shutil.copy(log, options.logs / f"{run.label}-{log.name}")


def mean(runs: Sequence[Row], key: str) -> float:
    return fmean(run[key] for run in runs)


def time_cells(runs: Sequence[Row], direct_runs: Sequence[Row]) -> Row:
    cells = dict.fromkeys(("first", "of_direct", "slowest", "excess"), "")
    runs = [run for run in runs if "first_mean_s" in run]
    if not runs:
        return cells
    cells["first"] = f"{mean(runs, 'first_mean_s'):.2f}"
    cells["slowest"] = f"{max(run['first_max_s'] for run in runs):.1f}"
    cells["excess"] = f"{mean(runs, 'excess_mean_s'):.2f}"
    # The few requests that survive on a failing direct connection are no measure of it.
    if direct_runs and not any(run["errors"] for run in direct_runs):
        first, excess = (mean(runs, key) / mean(direct_runs, key) for key in ("first_mean_s", "excess_mean_s"))
        cells["of_direct"] = f"{first:.2f}"
        cells["excess"] += f" ({excess:.2f}x)"
    return cells


def spared_cell(runs: Sequence[Row], direct_runs: Sequence[Row]) -> str:
    """Set the seconds that Milepost claims beside the measured difference, each as a mean over the seeds."""
    claiming = [run for run in runs if "claimed_s" in run]
    if not claiming:
        return ""
    direct_by_seed = {run["seed"]: run for run in direct_runs if not run["errors"]}
    compared = [run for run in claiming if run["seed"] in direct_by_seed and not run["errors"]]
    if not compared:
        return f"{mean(claiming, 'claimed_s'):.1f}, not measured"
    claimed = mean(compared, "claimed_s")
    measured = fmean(
        (direct_by_seed[run["seed"]]["first_mean_s"] - run["first_mean_s"]) * run["requests"] for run in compared
    )
    cell = f"{claimed:.1f}, {measured:.1f}"
    if measured >= MIN_COMPARED_SECONDS:
        cell += f" ({claimed / measured - 1:+.0%})"
    return cell


def table_row(runs: Sequence[Row], direct_runs: Sequence[Row]) -> Row:
    """Combine one arm's seeds: means of the means, and the worst of the peaks."""
    seeds = {run["seed"] for run in runs}
    errors = f"{sum(run['errors'] for run in runs)} of {sum(run['requests'] for run in runs)}"
    if untimed := sum(run["untimed_errors"] for run in runs):
        errors += f", and {untimed} untimed"
    written, kept = mean(runs, "written_gb"), mean(runs, "kept_gb")
    disk = f"{written:.2f} / {kept:.2f}"
    if kept >= MIN_KEPT_GB:
        disk += f" ({written / kept:.2f}x)"
    return {
        "scene": runs[0]["scene"],
        "arm": runs[0]["arm"],
        "seeds": len(runs),
        **time_cells(runs, [direct for direct in direct_runs if direct["seed"] in seeds]),
        "spared": spared_cell(runs, direct_runs),
        "errors": errors,
        "disk": disk,
        "memory": max(run["peak_memory_gb"] for run in runs),
        "stop": max(run["stop_s"] for run in runs),
    }


def table(results: Sequence[Row]) -> list[Row]:
    rows = []
    for of_scene in grouped(results, "scene").values():
        arms = grouped(of_scene, "arm")
        rows += [table_row(runs, arms.get("direct", [])) for runs in arms.values()]
    return rows


def planned_runs(options: argparse.Namespace) -> list[Run]:
    pace = Pace(options.prefill, options.step_ms)
    setup = Setup(options.model, pace, options.engine_flags, options.milepost_flags, options.source)
    changes = {name: value for name in (*LENGTHS, "pause") if (value := getattr(options, name)) is not None}
    runs = []
    for name, seed, arm in product(options.scenes, options.seeds, options.arms):
        scene = replace(SCENES[name].scaled(options.scale), **changes)
        is_team_that_fits = scene.agents > 1 and scene.agents * scene.tokens < scene.context
        if arm != "no-idle-slots" or is_team_that_fits:
            runs.append(Run(name, scene, arm, seed, setup))
    return runs


def parse_options() -> argparse.Namespace:
    arms = "arms:\n" + "\n".join(f"  {name:15}{meaning}" for name, meaning in ARMS.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=arms, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("scenes", nargs="*", metavar="SCENE", default=[*SCENES], help=f"default: {' '.join(SCENES)}")
    add(
        "--arms",
        nargs="+",
        choices=ARMS,
        metavar="ARM",
        help="default: direct, no-idle-slots (for a team that fits) and run",
    )
    add("--source", type=lambda text: Path(text).resolve(), metavar="DIR", help="the tree of the arm `earlier`")
    add("--seeds", nargs="+", type=int, default=[1])
    add("--model", choices=KINDS, default=Setup.model, metavar="KIND", help="thin-35b (default), thin-27b or thin-8b")
    add("--prefill", type=float, default=Pace.prefill, help="tokens a second, at the start of a prompt")
    add("--step-ms", type=float, default=Pace.step_ms, help="for each token of output")
    add("--scale", type=float, default=1.0, help="multiplies every length, so that a larger cache fits in memory")
    for name, meaning in LENGTHS.items():
        add(f"--{name.replace('_', '-')}", type=int, help=meaning)
    add("--pause", type=float, help="the median of the seconds between a reply and the next turn")
    add("--engine-flags", type=shlex.split, default=[], metavar="WORDS", help="as in --engine-flags='-np 2'")
    add("--milepost-flags", type=shlex.split, default=[], metavar="WORDS")
    add("--jobs", type=int, default=1, help="runs at once, if memory allows: they share the cores and the disk")
    add("--verbose", action="store_true", help="print a line for each request, on standard error")
    add("--folder", type=Path, metavar="DIR", help="where the stores go; it must be on a disk")
    add("--results", type=Path, metavar="FILE", help="add each run to this file, and leave out those that it has")
    add("--logs", type=Path, metavar="DIR", help="keep the servers' logs here")
    options = parser.parse_args()
    if unknown := set(options.scenes) - set(SCENES):
        parser.error(f"no such scene: {', '.join(sorted(unknown))}")
    if not options.arms:
        options.arms = ["direct", "no-idle-slots", "run"]
        if options.source:
            options.arms.append("earlier")
    if "earlier" in options.arms and not (options.source and (options.source / "proxy/milepost").is_dir()):
        parser.error("the arm `earlier` needs --source, with a checkout of Milepost")
    return options


def earlier_results(path: Path | None) -> dict[str, Row]:
    if path is None or not path.exists():
        return {}
    rows = map(json.loads, path.read_text().splitlines())
    return {row["key"]: row for row in rows}


def main() -> None:
    options = parse_options()
    model_path(options.model)  # made once, before the workers need it
    runs = planned_runs(options)
    results = earlier_results(options.results)
    pool = ProcessPoolExecutor(options.jobs)
    try:
        futures = [pool.submit(measure, run, options) for run in runs if run.key not in results]
        for future in as_completed(futures):
            row = future.result()
            results[row["key"]] = row
            print_json(row)
            if options.results:
                with options.results.open("a") as file:
                    print(json.dumps(row), file=file)
    finally:
        pool.shutdown(cancel_futures=True)
    print_table(table([results[run.key] for run in runs]), COLUMNS)


if __name__ == "__main__":
    main()
