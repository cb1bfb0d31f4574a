"""Print the admin API's answers for `milepost status`, in the order of the dashboard."""

from rich.console import Console
from rich.filesize import decimal

from milepost.cli.admin_client import Json
from milepost.cli.durations import duration, spared_sentence
from milepost.cli.tables import Row, print_table, short_id
from milepost.logs import escape

TRACK_WIDTH = 18  # characters in the drawing of the longest conversation


def show(console: Console, answers: Json) -> None:
    """Print a summary, and then each table that has any rows."""
    stats = answers["stats"]
    for line in _summary(stats):
        console.print(escape(line), soft_wrap=True)

    running = [_running_row(request) for request in answers["running"]["items"]]
    print_table(console, ("Running", "Client", "On", "For", "Tokens", "Now"), running)

    waiting = [_waiting_row(request) for request in answers["queue"]["items"]]
    print_table(console, ("Waiting", "For", "On", "Seconds"), waiting)

    findings = [_finding_row(finding) for finding in stats["findings"]]
    print_table(console, ("Finding", "Fix"), findings)

    failures = [_failure_row(failure) for failure in answers["failures"]["items"]]
    print_table(console, ("Recent failure", "Client", "Status", "Why"), failures)

    backends = [_backend_row(backend) for backend in answers["backends"]["items"]]
    print_table(console, ("Backend", "State", "Engine", "Models", "Running", "Tokens/s"), backends)

    chains = answers["chains"]["items"]
    longest = max([1, *(chain["tokens"] for chain in chains)])
    headings = ("Id, * pin", "Client", "| checkpoint, o file", "Tokens", "Saved", "Held by")
    print_table(console, headings, [_chain_row(chain, longest) for chain in chains])

    causes = [(cause.replace("_", " "), count) for cause, count in stats["misses"].items()]
    print_table(console, ("Cause", "Misses"), causes)

    misses = [(miss["id"], miss["explanation"]) for miss in answers["misses"]["items"]]
    print_table(console, ("Recent miss", "Why"), misses)


def _summary(stats: Json) -> list[str]:
    total = stats["total"]
    lines = [spared_sentence(total["seconds"], total["since"], stats["seconds_saved"])]
    if stats["outage"]:
        lines.append(stats["outage"])
    return [
        *lines,
        f"{stats['requests']:,} requests served, {stats['failed']:,} failed, "
        f"{stats['running']:,} running and {stats['waiting']:,} waiting.",
        f"{_percent(stats['reuse'])} of prompt tokens reused, which is about "
        f"{stats['tokens_saved']:,} tokens more than on a direct connection.",
        f"Version: {stats['version']}. Steering: {stats['steer']}. State: {stats['state']}. "
        f"Replicas: {stats['replicas']}. Prediction error: {_percent(stats['prediction_error'])}.",
    ]


def _running_row(request: Json) -> Row:
    now = request["phase"]
    if now == "preparing" and request["steps"]:
        now += f": {', '.join(request['steps'])}"
    if request["progress"] is not None:
        now += f", {request['progress']:.0%}"
    if request["seconds_left"] is not None:
        now += f", about {duration(request['seconds_left'])} left"
    tokens = ""
    if request["prompt_tokens"]:
        tokens = f"{request['prompt_tokens']:,}"
    client = request["client"] or ""
    return request["id"], client, request["backend"], duration(request["seconds"]), tokens, now


def _waiting_row(request: Json) -> Row:
    reason = request["reason"].replace("_", " ")
    return request["id"] or "", reason, request["backend"], f"{request['seconds']:.1f}"


def _finding_row(finding: Json) -> Row:
    subject = finding["backend"] or f"{finding['count']} times"
    if finding["client"]:
        subject = f"{finding['client']}, {subject}"
    return f"{subject}: {finding['title']}", finding["fix"]


def _failure_row(failure: Json) -> Row:
    return failure["id"], failure["client"] or "", failure["status"], failure["explanation"]


def _backend_row(backend: Json) -> Row:
    engine = backend["engine"] or ""
    models = ", ".join(backend["models"])
    rate = backend["prefill_rate"] or 0
    return backend["name"], backend["state"], engine, models, backend["in_flight"], f"{rate:,.0f}"


def _chain_row(chain: Json, longest: int) -> Row:
    name = short_id(chain["id"], pinned=chain["pinned"])
    saved = ""
    if chain["bytes"]:
        saved = decimal(chain["bytes"])
    tokens = chain["tokens"] or chain["prompt_tokens"]
    holders = " ".join(holder["backend"] for holder in chain["holders"])
    return name, chain["client"] or "", _track(chain, longest), f"{tokens:,}", saved, holders


def _track(chain: Json, longest: int) -> str:
    """Draw a chain as a line, to the scale of the `longest`, with its checkpoints and files."""
    if not chain["tokens"]:
        return "not cached"

    def column(position: int) -> int:
        within_chain: int = min(position, chain["tokens"])
        return within_chain * (TRACK_WIDTH - 1) // longest

    cells = ["-"] * (column(chain["tokens"]) + 1)
    for position in chain["checkpoints"]:
        cells[column(position)] = "|"
    for file in chain["saved"]:
        cells[column(file["position"])] = "o"
    return "".join(cells)


def _percent(share: float | None) -> str:
    if share is None:
        return "n/a"
    return f"{share:.1%}"
