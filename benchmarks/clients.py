"""Record two sessions of each real client, and replay them on llama-server with and without Milepost.

    python -m benchmarks.clients
    python -m benchmarks.clients codex --arms sps0 run --recordings /tmp/recordings --each-request

The clients are installed from npm on first use, and started by the commands that `milepost run` prints. The table gives
the tokens that the engine read, and Milepost's as a multiple of the better direct connection's. The gain is against the
plain one: as Milepost claims it, and as measured.
"""

import argparse
import asyncio
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.report import Row, print_json, print_table
from rig.clients.programs import CLIENTS
from rig.clients.record import record
from rig.clients.recording import Request, load, save
from rig.clients.replay import ARMS, ratios, replay
from rig.clients.script import full_sessions, short_sessions

RATIO_HEADINGS = {"milepost": "`serve` / best direct", "run": "`run` / best direct"}
GAIN_HEADINGS = {"milepost": "Gain of `serve`, claimed / measured", "run": "Gain of `run`, claimed / measured"}
DEFAULT_ARMS = ["direct", "sps0", "milepost", "run"]


def recording_of(name: str, options: argparse.Namespace) -> list[Request]:
    """Returns a client's recording from the folder of recordings, or else makes it."""
    client = CLIENTS[name]
    file_name = f"{name}-{client.package.version}{'-short' if options.short else ''}.jsonl"
    if options.recordings and (options.recordings / file_name).exists():
        return load(options.recordings / file_name)
    requests = asyncio.run(record(client, short_sessions() if options.short else full_sessions()))
    if options.recordings:
        save(requests, options.recordings / file_name)
    return requests


def run(name: str, arm: str, requests: list[Request], options: argparse.Namespace) -> Row:
    """Replays a client's recording in one arm, and returns the totals."""
    with ExitStack() as stack:
        if options.logs:
            options.logs.mkdir(parents=True, exist_ok=True)
            folder = tempfile.mkdtemp(prefix=f"{name}-{arm}-", dir=options.logs.absolute())
        else:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="milepost-"))
        served = asyncio.run(replay(requests, ARMS[arm], Path(folder)))
    if options.each_request:
        for request, cost in zip(requests, served, strict=True):
            print(f"{request.session:8} {request.kind:8} read {cost.read:6,} of {cost.prompt:6,}", file=sys.stderr)
    return {
        "client": name,
        "version": CLIENTS[name].package.version,
        "arm": arm,
        "requests": len(served),
        "prompt": sum(cost.prompt for cost in served),
        "read": sum(cost.read for cost in served),
        "claimed": sum(cost.claimed for cost in served),
        "seconds": round(sum(cost.seconds for cost in served), 1),
    }


def summary(name: str, runs: list[Row]) -> Row:
    """Returns a client's row of the table."""
    read = {result["arm"]: result["read"] for result in runs}
    client = {"client": f"{CLIENTS[name].title} {runs[0]['version']}", "requests": runs[0]["requests"]}
    for result in runs:
        if result["arm"] in GAIN_HEADINGS and "direct" in read:
            client[f"{result['arm']}_gain"] = f"{result['claimed']:,} / {read['direct'] - result['read']:,}"
    return client | read | {f"{arm}_ratio": ratio for arm, ratio in ratios(read).items()}


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clients", nargs="*", metavar="CLIENT", default=CLIENTS, help=f"default: {' '.join(CLIENTS)}")
    parser.add_argument("--arms", nargs="*", choices=ARMS, default=DEFAULT_ARMS, help="with none it only records")
    parser.add_argument("--recordings", type=Path, metavar="DIR", help="reuse the recordings here, and add any others")
    parser.add_argument("--short", action="store_true", help="use the short sessions that the tests use")
    parser.add_argument("--each-request", action="store_true", help="print what each request read, to standard error")
    parser.add_argument("--logs", type=Path, metavar="DIR", help="keep the servers' logs and files under this folder")
    options = parser.parse_args(arguments)
    for name in options.clients:
        if name not in CLIENTS:
            parser.error(f"unknown client {name!r}: choose from {', '.join(CLIENTS)}")
    return options


def main() -> None:
    options = parse_options()
    recordings = {name: recording_of(name, options) for name in options.clients}
    if not options.arms:
        return
    rows = []
    for name, requests in recordings.items():
        runs = []
        for arm in options.arms:
            runs.append(run(name, arm, requests, options))
            print_json(runs[-1])
        rows.append(summary(name, runs))

    columns = {"Client": "{client}", "Requests": "{requests}"}
    columns |= {ARMS[arm].title: f"{{{arm}:,}}" for arm in options.arms}
    columns |= {heading: f"{{{arm}_ratio:.2f}}" for arm, heading in RATIO_HEADINGS.items() if f"{arm}_ratio" in rows[0]}
    columns |= {heading: f"{{{arm}_gain}}" for arm, heading in GAIN_HEADINGS.items() if f"{arm}_gain" in rows[0]}
    print_table(rows, columns)


if __name__ == "__main__":
    main()
