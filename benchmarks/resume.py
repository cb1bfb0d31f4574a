"""Resume real coding agents on the next day or after a file has changed, with and without `--repair system-prompt`.

    python -m benchmarks.resume
    python -m benchmarks.resume opencode qwen-code --logs /tmp/logs

Each agent is run by its recipe in docs/clients.md, and is given a log to read. `milepost run` is then restarted, and
the agent resumes its session. For the next day, its time zone moves on by 24 hours. The engine is a paced llama-server
with the tiny hybrid model under Qwen3.5's own template, and the counts and the prompts are its own. The status is 1 if,
with the repair, OpenCode's or Qwen Code's prompt is less than 90% cached, or if any lacks the new date or changed file.
Some 700 tokens are prefilled in any case, which is a tenth of the other two's short prompts.
"""

import argparse
import asyncio
import tempfile
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import NamedTuple

import aiohttp

from benchmarks.report import Row, print_json, print_table
from benchmarks.restarts import PASTED, RESUMING
from rig.clients.projects import BUG, FIX, SHOP
from rig.clients.recipes import AGENTS, Workplace, recipe_server, take_prompts
from rig.run_server import RunServer

MIN_REUSE = 0.9
HELD_TO_MIN_REUSE = ("opencode", "qwen-code")
MIN_MAIN_TOKENS = 2000  # a resumed request has the log, and any for a title is shorter
ADMIN_KEY = "admin"
# POSIX counts westwards, so the second is always one day ahead of the first.
TODAY = "Etc/GMT+12"
TOMORROW = "Etc/GMT-12"
NEXT_DAY = "The next day"
FILE_CHANGED = "After a file changed"
COLUMNS = {
    "Client": "{client}",
    "Resumed": "{story}",
    "Cached, without the repair": "{plain[cached]:,} of {plain[prompt]:,}",
    "Cached, with it": "{repaired[cached]:,} of {repaired[prompt]:,}",
    "Share": "{reuse:.1%}",
    "In the engine's prompt": "`{repaired[news]}`",
}


class Story(NamedTuple):
    """What changes before an agent is resumed."""

    title: str
    date_format: str = "%Y-%m-%d"  # in which the agent writes the date


STORIES = {
    "opencode": Story(NEXT_DAY, "%a %b %d %Y"),
    "qwen-code": Story(FILE_CHANGED),
    "pi": Story(NEXT_DAY),
    "continue": Story(FILE_CHANGED),
}


async def resume(server: RunServer, workplace: Workplace, story: Story) -> Row:
    """Make a story's change, resume the agent, and return what the engine did with its main request."""
    time_zone = TODAY
    if story.title == NEXT_DAY:
        time_zone = TOMORROW
        news = datetime.now(timezone(timedelta(hours=12))).strftime(story.date_format)
    else:
        changed = workplace.project / SHOP.module(0)
        changed.write_text(changed.read_text().replace(BUG, FIX))
        news = f"M {SHOP.module(0)}"

    take_prompts(server)
    earlier_requests = len(await _requests(server))
    await workplace.take_turn(RESUMING.prompt, resume=True, time_zone=time_zone)
    requests = (await _requests(server))[earlier_requests:]
    main_request = next(request for request in requests if request["prompt_tokens"] >= MIN_MAIN_TOKENS)
    prompt = next(text for text in take_prompts(server) if PASTED in text and RESUMING.prompt in text)
    if news not in prompt:
        raise SystemExit(f"the engine's prompt from {workplace.agent.title} lacks {news!r}")
    return {"prompt": main_request["prompt_tokens"], "cached": main_request["actual_reuse"], "news": news}


async def measure(names: list[str], folder: Path, *flags: str) -> list[Row]:
    server = recipe_server(folder, "--admin-key", ADMIN_KEY, *flags)
    workplaces = [Workplace(AGENTS[name], server) for name in names]
    async with server:
        for workplace in workplaces:
            await workplace.take_turn(PASTED, time_zone=TODAY)
        await server.press_ctrl_c()
    async with server:
        rows = [await resume(server, place, STORIES[name]) for name, place in zip(names, workplaces, strict=True)]
        await server.press_ctrl_c()
    return rows


async def _requests(server: RunServer) -> list[Row]:
    """Return the requests that Milepost has served, the oldest first."""
    url = f"{server.url}/admin/requests?limit=1000"
    async with aiohttp.ClientSession() as http, http.get(url, headers={"x-api-key": ADMIN_KEY}) as response:
        response.raise_for_status()
        return list(reversed((await response.json())["items"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clients", nargs="*", metavar="CLIENT", help=f"default: {' '.join(STORIES)}")
    parser.add_argument("--logs", type=Path, metavar="DIR", help="keep the logs and the home folders under this folder")
    options = parser.parse_args()
    names = options.clients or list(STORIES)
    if unknown := set(names) - set(STORIES):
        parser.error(f"unknown client {unknown.pop()!r}: choose from {', '.join(STORIES)}")

    with tempfile.TemporaryDirectory(prefix="milepost-") as scratch:
        folder = Path(tempfile.mkdtemp(prefix="resume-", dir=options.logs or scratch)).resolve()
        all_repaired = asyncio.run(measure(names, folder / "repaired", "--repair", "system-prompt"))
        all_plain = asyncio.run(measure(names, folder / "plain"))
    rows: list[Row] = []
    for name, plain, repaired in zip(names, all_plain, all_repaired, strict=True):
        client = f"{AGENTS[name].title} {AGENTS[name].package.version}"
        reuse = repaired["cached"] / repaired["prompt"]
        rows.append(
            {"client": client, "story": STORIES[name].title, "plain": plain, "repaired": repaired, "reuse": reuse}
        )
        print_json(rows[-1])
    print_table(rows, COLUMNS)
    if any(row["reuse"] < MIN_REUSE for name, row in zip(names, rows, strict=True) if name in HELD_TO_MIN_REUSE):
        raise SystemExit(f"some clients reused less than {MIN_REUSE:.0%}")


if __name__ == "__main__":
    main()
