"""Read what a llama-server did from its log, written with `-lv 4` and under `tap.c`.

The log may hold several of the engine's lives, and Milepost's lines among them.
"""

import re
from dataclasses import replace

from rig.differential.record import Activity, Span, Task

STARTING = "initializing ..."
READY = "model loaded"
STAMPED = re.compile(r"(\d+)\.(\d\d)\.(\d{3})\.\d{3} [IWE] (.*)")  # minutes, seconds, ms and µs since its start
BATCH = re.compile(r"tap: batch from ([\d.]+) to ([\d.]+)")
LAUNCHED = re.compile(r"task (\d+) \| processing task")
PREFILLING = re.compile(r"task (\d+) \| new prompt, .* task\.n_tokens = (\d+)")
RELEASED = re.compile(r"task (\d+) \| stop processing: n_tokens = (\d+)")


def read_activity(log: str) -> Activity:
    tasks: list[Task] = []
    batches: list[Span] = []
    for life in log.split(STARTING):
        activity = _read_life(life)
        tasks += activity.tasks
        batches += activity.batches
    return Activity(tuple(tasks), tuple(batches))


def _read_life(log: str) -> Activity:
    lines = [
        (int(minutes) * 60 + float(f"{seconds}.{ms}"), text) for minutes, seconds, ms, text in STAMPED.findall(log)
    ]
    batches = []
    origins = []
    for stamp, text in lines:
        if found := BATCH.search(text):
            batches.append(Span(float(found[1]), float(found[2])))
            origins.append(batches[-1].ended - stamp)
    if not batches:
        return Activity()
    origin = max(origins)  # a line is stamped a little after the time that it gives
    return Activity(_read_tasks([(origin + stamp, text) for stamp, text in lines]), tuple(batches))


def _read_tasks(lines: list[tuple[float, str]]) -> tuple[Task, ...]:
    last_sign_of_life = max(moment for moment, _ in lines)
    tasks: dict[str, Task] = {}
    for moment, text in lines:
        if found := LAUNCHED.search(text):
            tasks[found[1]] = Task(Span(moment, last_sign_of_life), prompt_tokens=None)
        elif found := PREFILLING.search(text):
            tasks[found[1]] = replace(tasks[found[1]], prompt_tokens=int(found[2]))
        elif found := RELEASED.search(text):
            task = tasks[found[1]]
            tasks[found[1]] = replace(task, span=Span(task.span.began, moment), final_tokens=int(found[2]))
    return tuple(tasks.values())
