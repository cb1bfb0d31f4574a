"""Check that steering changes no answer, over random turns, retries, branches, side requests, cancels and restarts.

    python -m benchmarks.same_answers [--models hybrid window attention] [--seeds 1 2 3] [--steps 120] [--fleets old]

Each reply's first-token log-probabilities are compared with those of an engine that reads the prompt cold.
`noise` is the largest such difference that the same engine shows with its own cache and no proxy.
"""

import argparse
import asyncio
import tempfile
from itertools import product
from pathlib import Path

from benchmarks.report import Row, grouped, print_json, print_table
from rig.make_models import ARCHITECTURES
from rig.same_answers import Verdict, tiers_trial, trial
from rig.servers import Argument

FLEETS = ("current", "old", "replicas", "tiers")


async def play(fleet: str, kind: str, seed: int, options: argparse.Namespace, folder: Path) -> Verdict:
    if fleet == "tiers":
        return await tiers_trial(kind, seed, options.steps, folder)
    flags: list[Argument] = [] if options.default_flags else ["-np", 2]
    replicas = 3 if fleet == "replicas" else 1
    return await trial(kind, seed, options.steps, folder, flags, replicas, old=fleet == "old")


def summary(runs: list[Row]) -> Row:
    """Add up one fleet's runs, and give each model's worst difference beside its noise."""
    row = {key: sum(run[key] for run in runs) for key in ("replies", "restarts", "errors")}
    for model, seeds in grouped(runs, "model").items():
        worst, noise = max(run["worst"] for run in seeds), max(run["noise"] for run in seeds)
        row[model] = f"{worst:.4f} ({noise:.4f})"
    return row | {"fleet": runs[0]["fleet"], "same": all(run["same"] for run in runs)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=ARCHITECTURES, default=[*ARCHITECTURES])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3], metavar="N")
    parser.add_argument("--steps", type=int, default=120, metavar="N")
    parser.add_argument("--default-flags", action="store_true", help="start the engines without -np 2")
    meanings = "today's llama.cpp, build 9222, three Mileposts on one Redis, or the tiers of `milepost run`"
    parser.add_argument("--fleets", nargs="+", choices=FLEETS, default=[*FLEETS], help=meanings)
    options = parser.parse_args()
    rows: list[Row] = []
    for fleet, kind, seed in product(options.fleets, options.models, options.seeds):
        with tempfile.TemporaryDirectory(prefix="milepost-") as folder:
            verdict = asyncio.run(play(fleet, kind, seed, options, Path(folder)))
        rows.append({"fleet": fleet, "model": kind, "seed": seed, **vars(verdict), "same": verdict.same})
        print_json(rows[-1])
    columns = {"Fleet": "{fleet}", "Answers": "{replies}", "Restarts": "{restarts}"}
    columns |= {model.capitalize(): f"{{{model}}}" for model in options.models}
    columns |= {"Same": "{same}", "Errors": "{errors}"}
    print_table([summary(runs) for runs in grouped(rows, "fleet").values()], columns)


if __name__ == "__main__":
    main()
