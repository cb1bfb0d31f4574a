"""Compare the store, routing alone and the best peer on the reference fleet, changing one thing at a time.

python -m benchmarks.conditions
"""

import asyncio
from typing import NamedTuple

from benchmarks.fleet import RUN, contest, over_seeds, parse_options
from benchmarks.report import Row, print_json, print_table

MB = 10**6
STORE = "milepost --steer store --checkpoint-dir {slots}"
COLUMNS = {
    "Condition": "{condition}",
    "Store": "{store}",
    "Routing alone": "{alone}",
    "SMG, tuned": "{peer}",
    "Peak folder, and written (MB)": "{disk}",
    "Errors": "{errors}",
}


class Condition(NamedTuple):
    """`flags` are those of `benchmarks.fleet`. The others are each column's router, and None leaves it out."""

    flags: str
    store: str | None = STORE
    alone: str | None = "milepost"
    peer: str | None = None
    engine_flags_for_store: tuple[str, ...] = ()


CONDITIONS = {
    "hybrid model": Condition("--seeds 1 2 3"),
    "sliding-window model": Condition(
        "--seeds 1 2 3 --models window", peer="smg-tuned", engine_flags_for_store=("--kv-unified",)
    ),
    "attention model": Condition("--seeds 1 2 3 --models attention", peer="smg-tuned"),
    "`--cache-ram 8192`, which never fills": Condition("--cache-ram 8192", store=None, peer="smg-tuned"),
    "llama-server's default `-np` and `--cache-ram`": Condition("--seeds 1 2 3 --default-flags --save-path"),
    "one engine with its default flags, under `milepost run`": Condition("--seeds 1 2 3", store=RUN, alone=None),
    "output comes back changed": Condition("--reword-replies", alone=None),
    "`--prompt-cache-budget 16MiB`": Condition("", store=f"{STORE} --prompt-cache-budget 16MiB", alone=None),
    "three replicas on one Redis": Condition("--replicas 3", alone=None),
    "two tenants": Condition("--tenants 2 --save-path"),
    "four tenants, and `--cache-ram 0`": Condition("--tenants 4 --save-path --cache-ram 0"),
}


def measure(name: str, condition: Condition) -> Row:
    row: Row = {"condition": name, "store": "", "alone": "", "peer": "", "disk": "", "errors": 0}
    for column, router in (("store", condition.store), ("alone", condition.alone), ("peer", condition.peer)):
        if router is None:
            continue
        options = parse_options(condition.flags.split())
        if column == "store":
            options.save_path = True
            options.engine_flags = [*options.engine_flags, *condition.engine_flags_for_store]
        (kind,), (tenants,) = options.models, options.tenants
        seeds = options.seeds[:1] if column == "peer" else options.seeds
        runs = [asyncio.run(contest(router, kind, seed, options, tenants)) for seed in seeds]
        for run in runs:
            print_json({"condition": name, **run})
        means = over_seeds(runs)
        row["errors"] += means["errors"]
        row[column] = means["over_floor"]
        if tenants:
            row[column] += f"; least reuse {means['least_reuse']:.1%}"
        if column == "store" and router != RUN:
            peak, written = (max(run[key] for run in runs) for key in ("peak_folder_bytes", "written_bytes"))
            row["disk"] = f"{peak / MB:.1f}, {written / MB:.0f}"
    return row


if __name__ == "__main__":
    print_table([measure(name, condition) for name, condition in CONDITIONS.items()], COLUMNS)
