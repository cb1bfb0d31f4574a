"""Kill `milepost run` at a step of its store's work, or damage what it has saved, and check the start after that.

Every trial begins with the same folder: three conversations that a clean stop left, in a budget that is nearly full.
Two of them then go on and one branches, so files are built, cut, saved, evicted and, at the stop, split into pieces.

The next start must answer as a cold engine does. Nothing may be left in RAM, no engine may outlive its Milepost, and
the folder must keep within the budget and have no stray file. After a kill, both conversations must still resume.
"""

import asyncio
import shutil
import signal
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass, field
from multiprocessing.process import BaseProcess
from pathlib import Path

import aiohttp
import psutil

from milepost.cli.model_folder import ModelFolder
from milepost.config import GIB
from rig import kill_points
from rig.agents import Message
from rig.dialogues import dialogue, extended
from rig.kill_points import KillPoint, Notes
from rig.make_models import model_path
from rig.run_server import RunServer, llama_command
from rig.same_answers import LEAST_NOISE, MARGIN, REFERENCE_FLAGS, Logprobs, answer_of, difference
from rig.servers import START_SECONDS, LlamaServer

WHOLE_BUDGET = 8 * GIB  # with less there are no tiers, so another model that seems to run takes nearly all of it
BUDGET_OVER_SAVED = 1.1
POLL = 0.02
CLEARING_TIMEOUT = 20.0
CONTEXT = ("-c", 8192)
RESUMED_TOKENS = 1200  # of the 1,300 that were saved

OLD, FIRST, SECOND = dialogue(300, 7000, 2, seed=1), dialogue(300, 1300, 2, seed=2), dialogue(300, 1300, 2, seed=3)
BRANCH = [*FIRST[:-1], SECOND[-1]]  # an edit of the last message, where there is a checkpoint
SCENE = [extended(FIRST, 100), extended(SECOND, 100), BRANCH]
NEXT_TURNS = [extended(chat, 100, seed=5) for chat in SCENE]


def _flip(path: Path) -> None:
    data = bytearray(path.read_bytes())
    for index in range(len(data) // 2, len(data) * 3 // 4):
        data[index] ^= 0x55
    path.write_bytes(data)


def _cut_short(path: Path) -> None:
    path.write_bytes(path.read_bytes()[:-3])


def _of_size(paths: Iterable[Path], choose: Callable[[Iterable[int]], int]) -> list[Path]:
    sizes = {path: path.stat().st_size for path in paths}
    return [path for path, size in sizes.items() if size == choose(sizes.values())]


def _commonest(sizes: Iterable[int]) -> int:
    return Counter(sizes).most_common(1)[0][0]


DAMAGES: dict[str, Callable[[Path], None]] = {"flipped": _flip, "cut short": _cut_short, "missing": Path.unlink}
TARGETS: dict[str, Callable[[Path], list[Path]]] = {
    "whole blocks of rows": lambda folder: _of_size(folder.glob("pieces/*"), _commonest),
    "the other pieces": lambda folder: [*{*folder.glob("pieces/*")} - {*TARGETS["whole blocks of rows"](folder)}],
    "manifests": lambda folder: [*folder.glob("manifests/*")],
    "the marker": lambda folder: [*folder.glob("*-marker.bin")],
    "the catalogue": lambda folder: [folder / "catalogue.msgpack"],
}


@dataclass
class Outcome:
    """What came of one trial."""

    name: str
    struck: bool = False  # the kill came, or there was a file to damage
    answers: int = 0
    worst: float = 0.0  # difference from a cold engine's log-probabilities
    resumed: int = 0  # of the two conversations
    fullest: float = 0.0  # share of the budget
    faults: list[str] = field(default_factory=list)


@dataclass
class Life:
    """One process, from its start to its end."""

    status: int | None
    answers: list[tuple[Logprobs, int]]  # with the tokens that were cached
    notes: Notes


class Bench:
    """The trials of one model, which take turns in one folder."""

    def __init__(self, kind: str, folder: Path) -> None:
        self._kind = kind
        self._folder = folder
        self._models = folder / "cache" / "milepost" / "models"
        self._copy = folder / "copy"
        self._store = Path()  # the model's folder
        self._budget = WHOLE_BUDGET
        self._cold: dict[str, Logprobs] = {}
        self.steps = Counter[str]()  # of the scene, with how often each comes

    @classmethod
    @asynccontextmanager
    async def prepared(cls, kind: str, folder: Path) -> AsyncIterator["Bench"]:
        bench = cls(kind, folder)
        async with AsyncExitStack() as stack:
            await asyncio.gather(bench._ask_cold_engine(), bench._save_conversations())
            neighbour = stack.enter_context(closing(ModelFolder(bench._models, "neighbour")))
            with (neighbour.path / "milepost-0-0.bin").open("wb") as sparse:
                sparse.truncate(WHOLE_BUDGET - bench._budget)
            bench.steps = (await bench._live(SCENE)).notes.steps
            yield bench

    async def kill(self, point: KillPoint) -> Outcome:
        """A step that comes less often than it did before is tried again, at its first time."""
        self._reset()
        life = await self._live(SCENE, point)
        if life.status == 0 and point.time > 1:
            return await self.kill(KillPoint(point.step))
        outcome = Outcome(f"kill at time {point.time} of {point.step}", struck=life.status == -signal.SIGKILL)
        await self._check(life, SCENE, outcome)
        await self._check_next_start(outcome)
        if outcome.resumed < 2:
            outcome.faults.append("a conversation that was on disk is lost")
        return outcome

    async def damage(self, target: str, how: str) -> Outcome:
        self._reset()
        paths = TARGETS[target](self._store)
        for path in paths:
            DAMAGES[how](path)
        outcome = Outcome(f"{target}: {how}", struck=bool(paths))
        await self._check_next_start(outcome)
        return outcome

    async def _ask_cold_engine(self) -> None:
        async with (
            LlamaServer(self._kind, *REFERENCE_FLAGS, *CONTEXT, folder=self._folder) as engine,
            aiohttp.ClientSession() as http,
        ):
            for chat in (*SCENE, *NEXT_TURNS):
                self._cold[repr(chat)], _ = await answer_of(http, engine.url, chat, max_tokens=2, cache_prompt=False)

    async def _save_conversations(self) -> None:
        life = await self._live([OLD, FIRST, SECOND], measured=True)
        (self._store,) = self._models.iterdir()
        if life.status or not life.notes.ram_folders:
            raise RuntimeError(f"nothing was saved in tiers:\n{self._log()[-2000:]}")
        shutil.copytree(self._store, self._copy)
        self._budget = int(_bytes_in(self._store) * BUDGET_OVER_SAVED)

    def _reset(self) -> None:
        shutil.rmtree(self._store)
        shutil.copytree(self._copy, self._store)

    def _log(self) -> str:
        return (self._folder / "run.log").read_text(errors="replace")

    async def _live(
        self, chats: Sequence[list[Message]], point: KillPoint | None = None, *, measured: bool = False
    ) -> Life:
        """Start Milepost, send it some chats and stop it, for as long as it lives."""
        command = llama_command("-m", model_path(self._kind).absolute(), "-np", 1, *CONTEXT)
        server = RunServer(command, "--prompt-cache-budget", WHOLE_BUDGET, folder=self._folder)
        notes, answers = self._folder / "notes", []
        process = kill_points.start(server.command[1:], server.env, self._folder / "run.log", notes, point)
        try:
            async with asyncio.timeout(START_SECONDS), aiohttp.ClientSession() as http:
                await _until_serving(http, server.url, process)
                await _until(lambda: not measured or "bytes_per_token" in self._log())
                with suppress(aiohttp.ClientError):
                    for chat in chats:
                        answers.append(await answer_of(http, server.url, chat, max_tokens=2))  # noqa: PERF401
                process.terminate()
                await _until(lambda: not process.is_alive())
        finally:
            process.kill()
        return Life(process.exitcode, answers, Notes.read(notes))

    async def _check_next_start(self, outcome: Outcome) -> None:
        life = await self._live(NEXT_TURNS)
        await self._check(life, NEXT_TURNS, outcome)
        outcome.resumed = sum(cached >= RESUMED_TOKENS for _, cached in life.answers[:2])
        if life.status or len(life.answers) < len(NEXT_TURNS):
            outcome.faults.append(f"the next start gave {len(life.answers)} answers, and status {life.status}")
        if "Traceback" in self._log() or "GGML_ASSERT" in self._log():
            outcome.faults.append(f"the next start broke:\n{self._log()[-2000:]}")
        usual = {path.suffix for path in self._copy.rglob("*")}
        if strays := [path.name for path in self._store.rglob("*") if path.suffix not in usual]:
            outcome.faults.append(f"stray files: {strays}")

    async def _check(self, life: Life, chats: Sequence[list[Message]], outcome: Outcome) -> None:
        """Check what a process answered, and what it has left."""
        outcome.answers += len(life.answers)
        for chat, (answer, _) in zip(chats, life.answers, strict=False):
            error = difference(answer, self._cold[repr(chat)])
            outcome.worst = max(outcome.worst, error)
            if error > MARGIN * LEAST_NOISE:
                outcome.faults.append(f"an answer differs by {error:.3f}")
        for folder in life.notes.ram_folders:
            if not await _is_cleared_away(folder):
                outcome.faults.append(f"{folder} or its engine is left")
                shutil.rmtree(folder, ignore_errors=True)
        size = _bytes_in(self._store)
        outcome.fullest = max(outcome.fullest, size / self._budget)
        if size > self._budget:
            outcome.faults.append(f"the folder holds {size} bytes, in a budget of {self._budget}")


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():  # noqa: ASYNC110 - it is about another process
        await asyncio.sleep(POLL)


async def _until_serving(http: aiohttp.ClientSession, url: str, process: BaseProcess) -> None:
    while process.is_alive():
        with suppress(aiohttp.ClientError):
            async with http.get(f"{url}/health") as response:
                if response.ok:
                    return
        await asyncio.sleep(POLL)


async def _is_cleared_away(ram_folder: Path) -> bool:
    try:
        async with asyncio.timeout(CLEARING_TIMEOUT):
            await _until(lambda: not ram_folder.exists() and not _has_engine(ram_folder))
    except TimeoutError:
        return False
    return True


def _has_engine(ram_folder: Path) -> bool:
    for process in psutil.process_iter(["name"]):
        with suppress(psutil.Error):
            if process.info["name"] == "llama-server" and str(ram_folder) in process.cmdline():
                return True
    return False


def _bytes_in(store: Path) -> int:
    """Return the size of a model's folder, less its catalogue and the like. A file with two names counts once."""
    paths = [*store.glob("*/*"), *store.glob("milepost-*")]
    return sum({found.st_ino: found.st_size for found in map(Path.stat, paths)}.values())
